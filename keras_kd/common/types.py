"""Names for the types that signatures share."""

from typing import Any, Literal, TypeAlias

import tensorflow as tf

Tensor: TypeAlias = Any
Tree: TypeAlias = Any  # A tensor, or any nesting of lists, tuples and dicts of tensors.
Strategy: TypeAlias = tf.distribute.Strategy
Trace: TypeAlias = tf.types.experimental.ConcreteFunction
Shape: TypeAlias = tuple[int | None, ...]
Logs: TypeAlias = dict[str, Tensor]

# A layer's path, or an output's name or position. `None` stands for the model's output.
Tap: TypeAlias = str | int | None
# What an output holds: one class out of several, independent labels, or plain values.
Task: TypeAlias = Literal["softmax", "sigmoid", "regression"]
