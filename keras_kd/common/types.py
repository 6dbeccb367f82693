"""Names for the types that signatures share."""

from typing import Any, TypeAlias

import tensorflow as tf

Tensor: TypeAlias = Any
Tree: TypeAlias = Any  # A tensor, or any nesting of lists, tuples and dicts of tensors.
Strategy: TypeAlias = tf.distribute.Strategy
Shape: TypeAlias = tuple[int | None, ...]
