"""The teacher's forward pass, which leaves the teacher as it was."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_kd.freezing import unchanged
from keras_kd.interception import all_layers, intercept
from keras_kd.reader import Reader
from keras_kd.terms import Readings
from keras_kd.types import Tree


@keras.saving.register_keras_serializable("keras_kd")
class NoTeacher(keras.Model):
    """Stands in where a model trains on its labels alone."""

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        return []


class FrozenPass:
    """Reads the teacher with `training=False`. It is traced once, whoever calls it."""

    def __init__(self, reader: Reader, dtype: str | None) -> None:
        self.reader = reader
        self.is_coarse = False
        self.traced = tf.function(self.run, autograph=False, reduce_retracing=True)

    def run(self, inputs: Tree) -> Readings:
        layers = all_layers(self.reader.model)
        norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
        with intercept(norms, _keep_statistics):
            return self.reader.read(inputs, training=False)[1]


def _keep_statistics(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
    # A model can wire `training=True` into a layer, as a GAN's generator often does.
    with unchanged(layer.non_trainable_weights if kwargs.get("training") else []):
        return call(*args, **kwargs)
