"""A Keras teacher's pass as an int8 LiteRT model."""

import dataclasses
import hashlib
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.errors import relative_error
from keras_kd.common.specs import any_batch_like
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.heads import Head
from keras_kd.probing.records import TapValues
from keras_kd.probing.taps import declared_inputs
from keras_kd.runtimes.litert import LiteRT, to_int8
from keras_kd.teachers.base import TeacherPass
from keras_kd.teachers.cache.fingerprint import state_digest
from keras_kd.teachers.external.hosted import as_numpy
from keras_kd.teachers.passes.consulting import ConsultingPass
from keras_kd.teachers.passes.in_graph import GraphPass

_LARGEST_ERROR = 0.25


class FloatFirstPass(GraphPass):
    """The teacher as it is, until real rows come to calibrate it on."""

    def checked_on(self, x: Tree, scored: Collection[str]) -> TeacherPass:
        probe = self.probe.with_heads_from_values(x, scored, trained=True)
        inputs, weights = self.inputs(x), self._model.weights
        values = [tf.constant(weight.numpy()) for weight in weights]
        forms: list[Tree] = []

        def frozen(*leaves: Tensor) -> list[Tensor]:
            with keras.StatelessScope(list(zip(weights, values, strict=True))):
                answers = probe.run(tree.pack_sequence_as(inputs, leaves), training=False).values
            forms.append(tree.map_structure(lambda _: True, answers, none_is_leaf=False))
            return [x for x in tree.flatten(answers) if x is not None]

        LiteRT.require()
        try:
            content = to_int8(frozen, self._specs(inputs), tree.flatten(as_numpy(inputs)))
            runtime = LiteRT(Path(self._model.name), content)
        except Exception as error:  # The converter's errors have no common base.
            raise ValueError(
                f"LiteRT cannot run the teacher '{self._model.name}' in int8. Leave "
                "`teacher_dtype` out. Received: teacher_dtype='int8'"
            ) from error
        names = hashlib.sha256(content).hexdigest(), state_digest(weights)
        int8 = Int8Pass(probe, self.shortcuts, self.staleness, runtime, forms[0], *names, scored)
        int8.consult(inputs)
        return int8

    def _specs(self, inputs: Tree) -> list[tf.TensorSpec]:
        """Of any batch, with the sizes open that the model leaves open."""
        specs, declared = map(tree.flatten, (any_batch_like(inputs), declared_inputs(self._model)))
        if [len(x.shape) for x in declared if x is not None] != [len(x.shape) for x in specs]:
            return specs
        pairs = zip(declared, specs, strict=True)
        return [tf.TensorSpec((None, *own.shape[1:]), x.dtype) for own, x in pairs]


@dataclasses.dataclass(frozen=True)
class Int8Pass(ConsultingPass):
    """It is compared with the teacher on batches 1, 2, 4, 8 and so on."""

    runtime: LiteRT
    form: Tree  # Of its answers.
    content_digest: str
    weights_digest: bytes
    scored: Collection[str]
    batches: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    def identity(self) -> str:
        return self.content_digest

    def is_stale(self, thorough: bool) -> bool:
        changed = state_digest(self._model.weights) != self.weights_digest
        return changed or super().is_stale(thorough)

    def consult(self, inputs: Tree) -> Tree:
        outputs = map(tf.constant, tree.flatten(self.runtime(tree.flatten(as_numpy(inputs)))))
        flat = [given and next(outputs) for given in tree.flatten(self.form)]
        answers = tree.pack_sequence_as(self.form, flat)
        if next(self.batches).bit_count() == 1:
            self._check(answers, self.probe.traced(inputs))
        return answers

    def answers(self, inputs: Tree, consulted: Tree) -> TapValues:
        return consulted

    def _check(self, answers: TapValues, exact: TapValues) -> None:
        for tap in self.table.by_tap.values():
            squashed = tap.key in self.scored and tap.head in (Head.SOFTMAX, Head.SIGMOID)
            found, expected = (
                np.array((tap.logits if squashed else tap.feature)(x)) for x in (answers, exact)
            )
            kept = ... if exact[tap.key].mask is None else np.array(exact[tap.key].mask, bool)
            if not (error := relative_error(found[kept], expected[kept])) <= _LARGEST_ERROR:
                raise ValueError(
                    f"In int8, the teacher's '{tap.name}' strays by {error:.0%} of its spread, and "
                    f"{_LARGEST_ERROR:.0%} is allowed. The first batch calibrates it, so shuffle "
                    "the data, or leave `teacher_dtype` out. Received: teacher_dtype='int8'"
                )
