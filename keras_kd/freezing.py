"""Keep still the weights that a pass would move but that should not change."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from keras_kd.interception import all_layers
from keras_kd.reader import Port, Reader
from keras_kd.types import Tree


@contextlib.contextmanager
def unchanged(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Gives the variables their old values back after the block."""
    before = [tf.identity(variable.value) for variable in variables]
    yield
    for variable, value in zip(variables, before, strict=True):
        variable.assign(value)


def weights_beyond(reader: Reader, ports: Sequence[Port], spec: Tree) -> list[keras.Variable]:
    """The weights and statistics of the layers that have no effect on `ports`."""
    trainable = reader.model.trainable_weights
    unreached = set()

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
