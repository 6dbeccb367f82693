"""Tell logits from softmax and sigmoid outputs, and give logits for each."""

import enum

import numpy as np
import tensorflow as tf
from keras import ops

from keras_kd.common.private_api import logits_of, result_inside
from keras_kd.common.types import Tensor

# These keep every value and its place in memory, so logits can be carried across them.
_ORDER_KEEPING_OPS = {"Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"}
_AFFINE_OPS = {"AddV2", "BatchMatMulV2", "BiasAdd", "Conv2D", "Conv3D", "Einsum", "MatMul"}
_SMALLEST = float(np.finfo(np.float32).tiny)
_HALF_PRECISION = 2e-2  # How far from 1 the sum of 16-bit probabilities may be.
_ROUNDING = 5e-2  # The same, for probabilities that were rounded to a few digits.
_LARGEST_SUM = 1.25  # No rounding brings a softmax's above it.


class Head(enum.Enum):
    """What an output ends in."""

    LINEAR = "linear"  # Logits, or values such as a regression's.
    LOG_SOFTMAX = "log softmax"  # Logits.
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    UNKNOWN = "unknown"  # The graph does not tell; the values may.
    # Values within [0, 1]. They are probabilities where the task has classes.
    ROUNDED = "rounded softmax"  # Each row adds up to about 1.
    CUT = "cut softmax"  # No row adds up to much more than 1.
    UNIT_RANGE = "unit range"


def head_from_graph(tensor: Tensor) -> Head:
    """Recognises the head by the operation that made a traced tensor."""
    source = _source(tensor)
    op, head = source.op, Head.UNKNOWN
    if op.type in ("Softmax", "LogSoftmax", "Sigmoid"):
        head = {"Softmax": Head.SOFTMAX, "LogSoftmax": Head.LOG_SOFTMAX}.get(op.type, Head.SIGMOID)
    elif op.type in _AFFINE_OPS and any(_source(x).op.type == "ReadVariableOp" for x in op.inputs):
        head = Head.LINEAR
    elif op.type in ("PartitionedCall", "StatefulPartitionedCall"):  # As of a SavedModel.
        head = head_from_graph(result_inside(source))
    elif op.type == "ConcatV2" and (parts := set(map(head_from_graph, op.inputs[:-1]))) in (
        {Head.LINEAR},
        {Head.SIGMOID},
    ):
        (head,) = parts
    reshaped = source.shape[-1:] != tensor.shape[-1:]
    return Head.UNKNOWN if reshaped and head in (Head.SOFTMAX, Head.LOG_SOFTMAX) else head


def head_from_values(tensor: Tensor, channel_axis: int | None) -> tuple[Head, int | None]:
    """Recognises a hand-written head by its values. Returns it, and the axis of its classes."""
    values = tf.cast(tensor, tf.float32)
    tolerance = 1e-4 if tensor.dtype.size >= 4 else _HALF_PRECISION
    for axis in reversed(range(1, values.ndim)):
        if _is_softmax(values, axis, tolerance):
            return Head.SOFTMAX, axis
    if channel_axis is not None and _is_softmax(values, channel_axis, _ROUNDING):
        return Head.ROUNDED, channel_axis
    rows = values[..., None] if channel_axis is None else ops.moveaxis(values, channel_axis, -1)
    rows = rows[tf.reduce_all(tf.abs(rows) < 1e8, axis=-1)]  # Not padding that was filled in.
    if not (len(rows) and tf.reduce_all(_in_range(rows, -1))):
        return Head.LINEAR, channel_axis
    cut = rows.shape[-1] > 1 and tf.reduce_max(tf.reduce_sum(rows, -1)) <= _LARGEST_SUM
    return Head.CUT if cut else Head.UNIT_RANGE, channel_axis


def exact_logits(tensor: Tensor) -> Tensor | None:
    """The input of the softmax or sigmoid behind `tensor`, where the pass still has it."""
    if logits_of(tensor) is not None or not tf.is_symbolic_tensor(tensor):
        return logits_of(tensor)
    source = _source(tensor)
    logits = source.op.inputs[0] if source.op.type in ("Softmax", "Sigmoid") else logits_of(source)
    if logits is None:
        return None
    return tf.ensure_shape(tf.reshape(logits, tf.shape(tensor)), tensor.shape)


def invert(probabilities: Tensor, head: Head) -> Tensor:
    """Logits that give these float32 probabilities. Exact zeros and ones stay finite."""
    logits = tf.math.log(tf.maximum(probabilities, _SMALLEST))
    if head is Head.SOFTMAX:
        return logits
    return logits - tf.math.log(tf.maximum(1 - probabilities, _SMALLEST))


def nan_unless_probabilities(values: Tensor, head: Head, axis: int | None) -> Tensor:
    """`values`, with NaN in the rows that `head` cannot have made."""
    fits = _in_range(values, axis) if axis else _in_range(values[..., None], -1)[..., 0]
    if head is Head.SOFTMAX:
        fits &= tf.reduce_sum(values, axis, keepdims=True) <= _LARGEST_SUM
    return tf.where(fits, values, np.nan)


def invert_distributions(scores: Tensor) -> Tensor:
    """Logits for float32 scores of an unknown head: a row that sums to 1 is taken for a softmax."""
    distributions = _sum_to_one(scores, -1, _HALF_PRECISION) & _in_range(scores, -1)
    return tf.where(distributions, invert(scores, Head.SOFTMAX), scores)


def _is_softmax(values: Tensor, axis: int, tolerance: float) -> bool:
    """Padding may hold zeros or anything else, so a quarter of the filled rows is enough."""
    filled = tf.reduce_any(tf.math.is_finite(values) & (values != 0), axis, keepdims=True)
    sums = _sum_to_one(values, axis, tolerance)[filled & _in_range(values, axis)]
    enough = len(sums) >= max(1, int(tf.math.count_nonzero(filled)) / 4)
    return values.shape[axis] > 1 and enough and bool(tf.reduce_all(sums))


def _sum_to_one(values: Tensor, axis: int, tolerance: float) -> Tensor:
    return tf.abs(tf.reduce_sum(values, axis, keepdims=True) - 1) < tolerance


def _in_range(values: Tensor, axis: int) -> Tensor:
    return tf.reduce_all((values >= 0) & (values <= 1 + _HALF_PRECISION), axis, keepdims=True)


def _source(tensor: Tensor) -> Tensor:
    while tensor.op.type in _ORDER_KEEPING_OPS:
        tensor = tensor.op.inputs[0]
    return tensor
