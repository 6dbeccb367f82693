"""Names for the types that signatures share."""

from typing import Any, Literal

import tensorflow as tf

type Tensor = Any
type Tree = Any  # A tensor, or any nesting of lists, tuples and dicts of tensors.
type Strategy = tf.distribute.Strategy
type Trace = tf.types.experimental.ConcreteFunction
type Shape = tuple[int | None, ...]
type Logs = dict[str, Tensor]

# A layer's path, or an output's name or position. `None` stands for the model's output.
type Tap = str | int | None
# What an output holds: one class out of several, independent labels, or plain values.
type Task = Literal["softmax", "sigmoid", "regression"]
