"""Names for the values that Keras leaves untyped."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
Tree: TypeAlias = Any  # A tensor, or any nesting of lists, tuples and dicts of tensors.
Shape: TypeAlias = tuple[int | None, ...]
