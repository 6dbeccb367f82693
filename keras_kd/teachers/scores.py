"""Any classifier's output as logits, for the models that are built on other models."""

import dataclasses

import keras
import tensorflow as tf

from keras_kd.common.private_api import attach_mask
from keras_kd.common.specs import spec_of
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing import heads
from keras_kd.probing.heads import Head
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.probe import ModelPass, ModelProbe
from keras_kd.probing.records import TapInfo, TapTable
from keras_kd.probing.tasks import compiled_task
from keras_kd.teachers.external.kinds import meet


class Scores(keras.Layer):
    """Calls a model with one output, and gives its `"values"` and its `"logits"`.

    Both are in float32 with the classes last, whatever the model ends in. The class's name and
    its attribute `model` are paths in stored files.
    """

    def __init__(self, model: keras.Model, name: str) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"`{name}` must be a `keras.Model`. Received: {model!r}")
        super().__init__(name=name, dtype="float32", autocast=False)
        self.model = model
        self._table: TapTable | None = None

    @property
    def info(self) -> TapInfo:
        """What the first call showed of the model's output."""
        if not (output := self._table and self._table.main_output):
            names = self._table.output_names if self._table else []
            raise ValueError(
                f"`{self.name}` must have one output. Cut it down with `keras.Model(inputs, "
                f"output)`. Received: {names}"
            )
        # The model may have been compiled since.
        return dataclasses.replace(output, compiled_task=compiled_task(self.model, output))

    @property
    def metrics(self) -> list[keras.Metric]:
        """Keras would log what the model was compiled with as the outer model's own metrics."""
        return []

    def compute_mask(self, inputs: Tree, previous_mask: Tree) -> None:
        """`call` attaches the mask of the model's output."""

    def call(self, inputs: Tree, training: bool = False) -> dict[str, Tensor]:
        pipeline = Pipeline(self.model)
        if self._table is None and tf.executing_eagerly():  # Only a graph shows the head.
            meet(self.model, inputs)
            self._table = ModelProbe.trace(self.name, pipeline, [], spec_of(inputs)).table
        result = ModelPass(self.model, pipeline.inputs(inputs, training), [], training, self._table)
        self._table = self._table or result.describe(self.name)
        info = self.info
        values, unknown = info.feature(result.values), info.head is Head.UNKNOWN
        logits = heads.invert_distributions(values) if unknown else info.logits(result.values)
        for scores in values, logits:
            attach_mask(scores, result.values[info.key].mask)
        return {"values": values, "logits": logits}
