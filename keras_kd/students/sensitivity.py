"""How much a model's outputs feel an error in each output channel of each kernel."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.interception import intercept
from keras_kd.common.private_api import logits_of
from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.heads import Head, head_from_graph
from keras_kd.probing.tasks import task_of_loss
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.passes import Padding, as_floats, first_tensor
from keras_kd.students.readers import is_lookup

_TAPE_VALUES = 2**27  # How many activations one backward pass may hold.
_PASSES, _ROWS = 3, 256
_TEMPERATURE = 4.0  # That of the default loss.


class Sensitivity(NamedTuple):
    """The mean squared gradient of a random projection of the outputs, for each channel."""

    scattered: np.ndarray  # For an error that is independent at each position of a row.
    coherent: np.ndarray  # For one that is the same at all.


def sensitivities(
    graph: ChannelGraph, inputs: Tree, layers: Collection[keras.Layer]
) -> dict[keras.Layer, Sensitivity]:
    """Measured on a few rows. A layer that no gradient reaches is left out."""
    values = sum(x.shape.num_elements() or 0 for call in graph.calls for x in call.outputs)
    rows = max(1, min(_TAPE_VALUES // values, _ROWS, count_rows(inputs)))
    starts = range(0, min(count_rows(inputs), _ROWS, _PASSES * rows), rows)
    found, rng = collections.defaultdict(list), np.random.default_rng(0)
    for start in starts:
        part = take_rows(inputs, slice(start, start + rows))
        for layer, gradient in _gradients(graph, part, layers, rng).items():
            found[layer].append([(gradient**2).sum(axis=1).mean(0), (gradient.sum(1) ** 2).mean(0)])
    return {layer: Sensitivity(*np.mean(own, axis=0)) for layer, own in found.items()}


def _gradients(
    graph: ChannelGraph, inputs: Tree, layers: Collection[keras.Layer], rng: np.random.Generator
) -> dict[keras.Layer, np.ndarray]:
    """At each kernel's output, as (rows, positions, channels)."""
    outputs: dict[keras.Layer, Tensor] = {}
    padding = Padding(graph.model, inputs)

    def keep(layer: keras.Layer, x: Tensor) -> Tensor:
        tape.watch(outputs.setdefault(layer, x))
        return x

    def watch(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        padding.of(first_tensor((args, kwargs)))
        with _before_activation(layer, functools.partial(keep, layer)):
            result = call(*args, **kwargs)
        if not is_lookup(layer, kwargs):
            keep(layer, first_tensor(result))
        return result

    tape = tf.GradientTape(watch_accessed_variables=False)
    with keras.StatelessScope(), tape, intercept(layers, watch):
        results = list(filter(tf.is_tensor, tree.flatten(graph.model(inputs, training=False))))
    has_classes = task_of_loss(graph.model.loss) == "softmax"
    ends, directions = [], []
    for result, traced in zip(results, graph.outputs, strict=True):
        if result.dtype.is_floating:
            classes = has_classes or head_from_graph(traced) in (Head.SOFTMAX, Head.LOG_SOFTMAX)
            direction = _direction(end := _logits(result), classes, rng)
            if (mask := padding.of(result)) is not None:
                direction[~mask] = 0
            ends.append(end)
            directions.append(tf.cast(direction, end.dtype))
    gradients = tape.gradient(ends, list(outputs.values()), directions)
    return {
        layer: _by_channel(graph, layer, np.nan_to_num(as_floats(tf.convert_to_tensor(gradient))))
        for layer, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None
    }


@contextlib.contextmanager
def _before_activation(layer: keras.Layer, see: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Shows what the kernel made. After a ReLU or a GELU, most of an error in that is gone."""
    attributes, thread = vars(layer), threading.get_ident()
    if (activation := attributes.get("activation")) is None:
        yield
        return
    attributes["activation"] = lambda x: activation(
        see(x) if threading.get_ident() == thread else x
    )
    try:
        yield
    finally:
        attributes["activation"] = activation


def _logits(x: Tensor) -> Tensor:
    return x if logits_of(x) is None else logits_of(x)


def _direction(logits: Tensor, classes: bool, rng: np.random.Generator) -> np.ndarray:
    """Random, so that the squared change along it is on average the squared error, or the KL."""
    noise = rng.standard_normal(logits.shape, "float32")
    if not classes or logits.shape[-1] == 1:
        return noise
    p = as_floats(tf.nn.softmax(tf.cast(logits, tf.float32) / _TEMPERATURE))
    noise *= np.sqrt(p)
    return noise - p * noise.sum(axis=-1, keepdims=True)


def _by_channel(graph: ChannelGraph, layer: keras.Layer, gradient: np.ndarray) -> np.ndarray:
    if getattr(layer, "data_format", None) == "channels_first":
        gradient = np.moveaxis(gradient, 1, -1)
    channels = gradient.shape[-len(graph.rules[layer].readers[0].out_axes) :]
    return gradient.reshape(len(gradient), -1, int(np.prod(channels)))
