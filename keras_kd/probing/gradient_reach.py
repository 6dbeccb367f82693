"""Find out, by tracing, where the gradients of the student's taps go."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.types import Tree
from keras_kd.probing.probe import Port, Reader
from keras_kd.probing.taps import TapError


def read_differentiably(reader: Reader, inputs: Tree) -> None:
    """A training pass that raises if a tap lies where the tape is paused, as it is in `remat`."""
    source, markers = tf.zeros(()), {}

    def mark(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        outputs = call(*args, **kwargs)
        marker = tf.identity(source)
        markers.update({id(output): (output, marker) for output in tree.flatten(outputs)})
        return outputs

    tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
    with tape, intercept(all_layers(reader.model), mark):
        tape.watch(source)
        _, readings = reader.read(inputs, training=True)
    for port in reader.ports.values():
        _, marker = markers.get(id(readings[port.key].values), (None, source))
        if port.output_index is None and tape.gradient(marker, source) is None:
            raise TapError(
                f"The student's tap '{port.name}' is inside a block that recomputes its "
                "gradients, so a loss on it would train nothing. Tap the block itself."
            )


def weights_beyond(reader: Reader, ports: Sequence[Port], spec: Tree) -> list[keras.Variable]:
    """The weights and statistics of the layers that have no effect on `ports`."""
    trainable = reader.model.trainable_weights
    unreached: set[int] = set()

    def probe(inputs: Tree) -> None:
        with tf.GradientTape() as tape:
            _, readings = reader.read(inputs, training=True)
        gradients = tape.gradient([readings[port.key].values for port in ports], trainable)
        unreached.update(id(w) for w, g in zip(trainable, gradients, strict=True) if g is None)

    tf.function(probe, autograph=False).get_concrete_function(spec)
    statistics = [
        weight
        for layer in all_layers(reader.model)
        if layer.trainable_weights and all(id(w) in unreached for w in layer.trainable_weights)
        for weight in layer.non_trainable_weights
    ]
    return [weight for weight in trainable if id(weight) in unreached] + statistics
