"""One of the models that are compared."""

from typing import NamedTuple

import keras
import numpy as np

from keras_kd.common.specs import spec_of
from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Tap, Task, Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.probe import ModelProbe
from keras_kd.probing.tasks import as_probabilities


class Answer(NamedTuple):
    """With the classes last."""

    scores: np.ndarray
    mask: np.ndarray | None


class Candidate:
    """A model, traced on the first batch `x`, and the `output` of it that is judged."""

    def __init__(self, name: str, model: keras.Model, output: Tap, x: Tree) -> None:
        pipeline = Pipeline(model)
        probe = ModelProbe.trace(f"model '{name}'", pipeline, [output], spec_of(x))
        if output is None and len(names := probe.table.output_names) > 1:
            raise ValueError(f"Model '{name}' has the outputs {names}. Choose one with `output=`.")
        tap = 0 if output is None else output
        probe = probe.with_heads_from_values(x, [probe.table.by_tap[tap].key], trained=True)
        self.output = probe.table.by_tap[tap]
        self._read = TraceCache(lambda x: probe.traced(pipeline.inputs(x)))

    def answer(self, x: Tree, task: Task) -> Answer:
        """The logits, or for regression the values."""
        output = self.output if task == "regression" else as_probabilities(task, [self.output])[0]
        values = self._read(x)
        scores = output.feature(values) if task == "regression" else output.logits(values)
        mask = values[output.key].mask
        return Answer(np.asarray(scores), None if mask is None else np.asarray(mask))
