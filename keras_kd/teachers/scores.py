"""Any classifier's output as logits, for the models that are built on other models."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_kd.common.private_api import attach_mask
from keras_kd.common.types import Tensor, Tree
from keras_kd.objective import labels
from keras_kd.probing import heads
from keras_kd.probing.heads import Head
from keras_kd.probing.probe import Port, Reader

TASKS = ("softmax", "sigmoid", "regression")


class Scores(keras.Layer):
    """Calls a model with one output, and gives its `"values"` and its `"logits"`.

    Both are in float32 with the classes last, whatever the model ends in.
    """

    def __init__(self, model: keras.Model, name: str) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"`{name}` must be a `keras.Model`. Received: {model!r}")
        super().__init__(name=name, dtype="float32", autocast=False)
        self.model = model
        self._reader = Reader(name, model, None, [])

    @property
    def port(self) -> Port:
        """What is known of the output after the first call."""
        if len(self._reader.outputs) != 1:
            raise ValueError(
                f"`{self.name}` must have one output. Cut it down with `keras.Model(inputs, "
                f"output)`. Received: {[port.name for port in self._reader.outputs]}"
            )
        return self._reader.outputs[0]

    @property
    def metrics(self) -> list[keras.Metric]:
        """Keras would log what the model was compiled with as the outer model's own metrics."""
        return []

    def compute_mask(self, inputs: Tree, previous_mask: Tree) -> None:
        """`call` attaches the mask of the model's output."""

    def call(self, inputs: Tree, training: bool = False) -> dict[str, Tensor]:
        inputs = self._reader.inputs(inputs, training)
        if tf.executing_eagerly() and not self._reader.ports:  # Only a graph shows the head.
            trace = tf.function(lambda x: self._reader.read(x, False), autograph=False)
            trace.get_concrete_function(inputs)
        _, readings = self._reader.read(inputs, training)
        port = self.port
        reading = readings[port.key]
        values, unknown = port.feature(reading), port.head is Head.UNKNOWN
        logits = heads.invert_distributions(values) if unknown else port.logits(reading)
        for scores in values, logits:
            attach_mask(scores, reading.mask)
        return {"values": values, "logits": logits}


def stated_task(models: Sequence[keras.Model], ports: Sequence[Port]) -> str | None:
    """The one of `TASKS` that the models' heads, or else their compiled losses, stand for."""
    stated = {port.head.value for port in ports}.intersection(TASKS)
    stated = stated or set(filter(None, map(labels.compiled_task, models)))
    if len(stated) > 1:
        raise ValueError(
            f"The models' heads or compiled losses stand for different tasks, {sorted(stated)}. "
            "Say which one holds with `task=`."
        )
    return next(iter(stated), None)
