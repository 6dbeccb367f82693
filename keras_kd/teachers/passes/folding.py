"""Fold each BatchNorm of an inference pass into the convolution or dense layer before it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from keras_kd.common.interception import class_of, intercept
from keras_kd.common.private_api import mask_of
from keras_kd.common.types import Tensor, Tree

# Exact classes only: a subclass may do anything with its kernel.
_LINEAR = (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Dense, layers.DepthwiseConv2D)


def fold_batch_norms(model_layers: Sequence[keras.Layer]) -> contextlib.AbstractContextManager:
    """Inside the block, BatchNorm reruns the layer that made its input, with a scaled kernel.

    The first run is then dead code, which TensorFlow removes from a graph. The kernel is scaled
    in the graph, from the live weights, so it stays right when the teacher changes.
    """
    made: dict[int, tuple[Tensor, keras.Layer, Callable]] = {}

    def fold(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        if not isinstance(layer, layers.BatchNormalization):
            output = call(*args, **kwargs)
            made[id(output)] = output, layer, functools.partial(call, *args, **kwargs)
            return output
        if args and id(args[0]) in made and not kwargs.get("training"):
            x, linear, rerun = made[id(args[0])]
            if layer.axis in (-1, x.shape.rank - 1) and mask_of(x) is None:
                return tf.cast(_folded(linear, layer, rerun), layer.compute_dtype)
        return call(*args, **kwargs)

    norms = [layer for layer in model_layers if class_of(layer) is layers.BatchNormalization]
    return intercept(norms and norms + list(filter(_is_plain_linear, model_layers)), fold)


def _is_plain_linear(layer: keras.Layer) -> bool:
    return (
        class_of(layer) in _LINEAR
        and layer.activation is keras.activations.linear
        and getattr(layer, "data_format", "channels_last") == "channels_last"
        and layer.variable_dtype == "float32"
        and len(layer.weights) == 1 + layer.use_bias  # Neither quantized nor with LoRA.
        and not layer.quantization_mode
    )


def _folded(linear: keras.Layer, norm: keras.Layer, rerun: Callable[[], Tensor]) -> Tensor:
    scale = tf.math.rsqrt(norm.moving_variance + norm.epsilon)
    if norm.scale:
        scale *= norm.gamma
    shift = (norm.beta if norm.center else 0.0) - norm.moving_mean * scale
    kernel = linear.weights[0]
    depthwise = isinstance(linear, layers.DepthwiseConv2D)
    weights = [(kernel, kernel * (tf.reshape(scale, kernel.shape[-2:]) if depthwise else scale))]
    if linear.use_bias:
        weights.append((linear.bias, linear.bias * scale + shift))
    with keras.StatelessScope(weights):
        output = rerun()
    return output if linear.use_bias else tf.nn.bias_add(output, tf.cast(shift, output.dtype))
