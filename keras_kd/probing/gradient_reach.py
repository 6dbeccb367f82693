"""Find out, by tracing, where the gradients of the student's taps go."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.types import Tree
from keras_kd.probing.probe import ModelPass, ModelProbe
from keras_kd.probing.records import TapInfo
from keras_kd.probing.taps import TapError


def run_differentiably(model: keras.Model, run: Callable[[], ModelPass]) -> ModelPass:
    """Runs a pass, and raises if a tap lies where the tape is paused, as it is in `remat`."""
    source, markers = tf.zeros(()), {}

    def mark(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        outputs = call(*args, **kwargs)
        marker = tf.identity(source)
        markers.update({id(output): (output, marker) for output in tree.flatten(outputs)})
        return outputs

    tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
    with tape, intercept(all_layers(model), mark):
        tape.watch(source)
        result = run()
    outputs = set(map(id, tree.flatten(result.outputs)))
    for tap, tensor in result.tensors.items():
        _, marker = markers.get(id(tensor), (None, source))
        if id(tensor) not in outputs and tape.gradient(marker, source) is None:
            raise TapError(
                f"The student's tap '{tap}' is inside a block that recomputes its gradients, so a "
                "loss on it would train nothing. Tap the block itself."
            )
    return result


def weights_beyond(probe: ModelProbe, taps: Sequence[TapInfo]) -> list[keras.Variable]:
    """The weights and statistics of the layers that have no effect on `taps`."""
    trainable = probe.pipeline.model.trainable_weights
    unreached: set[int] = set()

    def differentiate(inputs: Tree) -> None:
        with distribute.as_only_replica():
            with tf.GradientTape() as tape:
                values = probe.run(inputs, training=True).values
            gradients = tape.gradient([values[tap.key].values for tap in taps], trainable)
        unreached.update(id(w) for w, g in zip(trainable, gradients, strict=True) if g is None)

    tf.function(differentiate, autograph=False).get_concrete_function(probe.input_spec)
    statistics = [
        weight
        for layer in all_layers(probe.pipeline.model)
        if layer.trainable_weights and all(id(w) in unreached for w in layer.trainable_weights)
        for weight in layer.non_trainable_weights
    ]
    return [weight for weight in trainable if id(weight) in unreached] + statistics
