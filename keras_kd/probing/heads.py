"""Tell logits from softmax and sigmoid outputs, and give logits for each."""

import enum

import numpy as np
import tensorflow as tf

from keras_kd.common.private_api import logits_of
from keras_kd.common.types import Tensor

# These keep every value and its place in memory, so logits can be carried across them.
_ORDER_KEEPING_OPS = {"Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"}
_AFFINE_OPS = {"AddV2", "BatchMatMulV2", "BiasAdd", "Conv2D", "Conv3D", "Einsum", "MatMul"}
_SMALLEST = float(np.finfo(np.float32).tiny)
_ROUGH = 2e-2  # How far from 1 the sum of 16-bit probabilities may be.


class Head(enum.Enum):
    """What a tensor holds."""

    LINEAR = "linear"  # Logits, or values such as a regression's.
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    UNIT_RANGE = "unit range"  # Seen within [0, 1]: a sigmoid if the task says so.
    UNKNOWN = "unknown"  # The graph does not tell; the values may.


def head_from_graph(tensor: Tensor) -> Head:
    """Recognises the head by the operation that made a traced tensor."""
    op = _source(tensor).op
    if op.type == "Softmax" and op.outputs[0].shape[-1:] == tensor.shape[-1:]:
        return Head.SOFTMAX
    if op.type == "Sigmoid":
        return Head.SIGMOID
    if op.type in _AFFINE_OPS and any(_source(x).op.type == "ReadVariableOp" for x in op.inputs):
        return Head.LINEAR
    return Head.UNKNOWN


def head_from_values(tensor: Tensor) -> tuple[Head, int | None]:
    """Recognises a hand-written head by its values. Returns it, and a softmax's axis."""
    values = tf.cast(tensor, tf.float32)
    tolerance = 1e-4 if tensor.dtype.size >= 4 else _ROUGH
    if not tf.reduce_all((values >= 0) & (values <= 1 + tolerance)):
        return Head.LINEAR, None
    for axis in reversed(range(1, values.ndim)):
        filled = tf.reduce_any(values > 0, axis, keepdims=True)  # A masked softmax leaves zeros.
        distributions = _are_distributions(values, axis, tolerance)[filled]
        if values.shape[axis] > 1 and len(distributions) and tf.reduce_all(distributions):
            return Head.SOFTMAX, axis
    return Head.UNIT_RANGE, None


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


def invert_distributions(scores: Tensor) -> Tensor:
    """Logits for float32 scores of an unknown head: a row that sums to 1 is taken for a softmax."""
    return tf.where(_are_distributions(scores, -1, _ROUGH), invert(scores, Head.SOFTMAX), scores)


def _are_distributions(values: Tensor, axis: int, tolerance: float) -> Tensor:
    sums_to_one = tf.abs(tf.reduce_sum(values, axis=axis, keepdims=True) - 1) < tolerance
    return sums_to_one & tf.reduce_all(values >= 0, axis=axis, keepdims=True)


def _source(tensor: Tensor) -> Tensor:
    while tensor.op.type in _ORDER_KEEPING_OPS:
        tensor = tensor.op.inputs[0]
    return tensor
