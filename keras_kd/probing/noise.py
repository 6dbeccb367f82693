"""Show what a model's last operations do, whatever its weights are."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.private_api import sublayers
from keras_kd.common.types import Tensor, Tree

_SPREAD = 4.0  # Of each layer's output: far outside [0, 1], and far from overflow in `exp`.


@contextlib.contextmanager
def random_activations(model: keras.Model) -> Iterator[None]:
    """Inside the block, each layer with a kernel gets a random one, and random input.

    An output that still lies within [0, 1] does so by construction. Nothing in the model changes.
    """

    def on_noise(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        return call(*tree.map_structure(_noise_like, args), **kwargs)

    kernels = [
        (kernel, _SPREAD / math.sqrt(math.prod(kernel.shape[:-1])) * _noise_like(kernel.value))
        for kernel in _kernels(model)
    ]
    layers = [layer for layer in all_layers(model) if not sublayers(layer) and _kernels(layer)]
    with keras.StatelessScope(kernels), intercept(layers, on_noise):
        yield


def _kernels(layer: keras.Layer) -> list[keras.Variable]:
    return [weight for weight in layer.weights if weight.ndim > 1 and "float" in weight.dtype]


def _noise_like(x: Tensor) -> Tensor:
    if not (isinstance(x, tf.Tensor | tf.Variable) and x.dtype.is_floating):
        return x
    return tf.random.stateless_normal(tf.shape(x), (0, math.prod(x.shape)), dtype=x.dtype)
