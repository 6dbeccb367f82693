"""One of the models that are compared."""

from typing import NamedTuple

import numpy as np

from keras_kd.common.specs import spec_of
from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Tap, Task, Tensor, Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.probe import ModelProbe
from keras_kd.probing.records import TapValues
from keras_kd.probing.tasks import as_probabilities
from keras_kd.teachers.external import kinds
from keras_kd.teachers.external.hosted import supplying


class Answer(NamedTuple):
    scores: np.ndarray  # With the classes last.
    mask: np.ndarray | None
    raw: Tensor  # As the model gives it.


class Candidate:
    """A model, traced on the first batch `x`, and the `output` of it that is judged."""

    def __init__(
        self, name: str, given: kinds.AnyModel, pipeline: Pipeline, output: Tap, x: Tree
    ) -> None:
        self.given, self.pipeline, self._hosts = given, pipeline, kinds.hosts(given)
        kinds.meet(given, pipeline.visible(x))
        probe = ModelProbe.trace(f"model '{name}'", pipeline, [output], spec_of(x))
        judged = probe.table.main_output if output is None else probe.table.by_tap[output]
        if judged is None:
            names = probe.table.output_names
            raise ValueError(f"Model '{name}' has the outputs {names}. Choose one with `output=`.")
        with supplying(self._hosts, self._consult(x)):
            self._probe = probe.with_heads_from_values(x, [judged.key], trained=True)
        self.output = next(x for x in self._probe.table.by_tap.values() if x.key == judged.key)
        self._read = TraceCache(self._values)

    def answer(self, x: Tree, task: Task) -> Answer:
        """The logits, or for regression the values."""
        output = self.output if task == "regression" else as_probabilities(task, [self.output])[0]
        values = self._read((x, self._consult(x)))
        scores = output.feature(values) if task == "regression" else output.logits(values)
        raw, _, mask, *_ = values[output.key]
        return Answer(np.asarray(scores), None if mask is None else np.asarray(mask), raw)

    def _consult(self, x: Tree) -> Tree:
        return kinds.consult(self.given, self.pipeline.visible(x))

    def _values(self, arguments: Tree) -> TapValues:
        inputs = self.pipeline.inputs(arguments[0])
        if not self._hosts:
            return self._probe.traced(inputs)
        with supplying(self._hosts, arguments[1]):
            return self._probe.run(inputs, training=False).values
