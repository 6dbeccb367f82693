"""A Distiller's settings, as one typed record."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import tree

from keras_kd import distribute
from keras_kd.common.interception import all_layers
from keras_kd.common.private_api import Compiled
from keras_kd.common.schedules import Schedulable
from keras_kd.common.specs import any_batch_like, can_build_on
from keras_kd.common.types import Logs, Strategy, Tree
from keras_kd.losses import DistillationLoss
from keras_kd.objective.auto_weights import AutoWeights
from keras_kd.objective.pairing import pair_taps
from keras_kd.objective.terms import Term
from keras_kd.probing.gradient_reach import run_differentiably
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.probe import ModelProbe
from keras_kd.probing.taps import is_built
from keras_kd.probing.tokens import sharing_tokens
from keras_kd.teachers.base import Teacher, TeacherPass
from keras_kd.teachers.cache.store import TeacherCache
from keras_kd.training.data_memory import DataMemory


class Prepared(NamedTuple):
    """One replica's batch, as each model takes it."""

    batch: Tree  # The student's `(x, y, sample_weight)`, cut to what there is.
    teacher_x: Tree


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the Distiller was made and compiled with. Nothing below it sees the Distiller itself."""

    teacher: Teacher
    student: Pipeline
    losses: Sequence[DistillationLoss]
    alpha: Schedulable
    auto_weights: AutoWeights
    cache: TeacherCache
    data: DataMemory
    teacher_dtype: str | None
    compiled: Compiled
    optimizer: keras.Optimizer
    strategy: Strategy
    mode: distribute.Mode
    # These are functions, because weights and metrics may come only with the first batch.
    trainable_variables: Callable[[], list[keras.Variable]]
    random_states: Callable[[], list[keras.Variable]]
    logs: Callable[[], Logs]

    @property
    def models(self) -> dict[str, keras.Model]:
        return {"teacher": self.teacher.saved_model, "student": self.student.model}

    @property
    def layers(self) -> list[keras.Layer]:
        """The models, any preprocessing that is a layer, and the losses, in their stored order."""
        return [*self.teacher.layers, *self.student.layers, *self.losses]

    @property
    def settings(self) -> list:
        """What a plan builds in, and the user may set again. It is only good for comparing."""
        own = [self.teacher, self.student, self.alpha, self.cache, self.teacher_dtype, self.mode]
        names = "teacher_layer", "student_layer"
        return own + [(x, [getattr(x, name) for name in names + x.settings]) for x in self.losses]

    @property
    def lacks_weights(self) -> bool:
        return any(map(_lacks_weights, self.layers))

    def prepare(self, batch: Tree, training: bool) -> Prepared:
        """Applies the student's preprocessing, where that is not part of the step."""
        if not self.student.prepares(self.mode.xla):
            return Prepared(batch, batch[0])
        own = self.student.prepared(batch, training)
        return Prepared(own, sharing_tokens(self.teacher.pipeline, self.student, batch[0], own))

    def trace(self, x_spec: Tree, teacher_x_spec: Tree) -> tuple[TeacherPass, ModelProbe]:
        """Builds both models for batches like `x_spec`, and finds the losses' taps in them."""
        teacher_taps = tree.flatten([loss.teacher_layer for loss in self.losses])
        student_taps = tree.flatten([loss.student_layer for loss in self.losses])
        check_gradients = functools.partial(run_differentiably, self.student.model)
        return (
            self.teacher.trace(teacher_taps, teacher_x_spec, self.teacher_dtype),
            ModelProbe.trace("student", self.student, student_taps, x_spec, True, check_gradients),
        )

    def build(self, x_spec: Tree) -> list[Term]:
        """Makes the models' and the adapters' weights, which needs no data. Returns the terms."""
        with self.strategy.scope():
            teacher, student = self.trace(x_spec, x_spec)
            return [term.built() for term in pair_taps(self.losses, teacher.table, student.table)]

    def build_on(self, x: Tree) -> list[Term]:
        """`build`, from a real batch."""
        self.teacher.meet(x)
        return self.build(any_batch_like(x))

    def can_build_on(self, x_spec: Tree) -> bool:
        if self.teacher.needs_rows:
            return False
        every_size = not all(map(is_built, self.models.values()))
        return all(can_build_on(spec, every_size) for spec in tree.flatten(x_spec))

    def build_optimizer(self) -> None:
        if not self.optimizer.built:
            with self.strategy.scope():
                self.optimizer.build(self.trainable_variables())


def _lacks_weights(layer: keras.Layer) -> bool:
    if is_built(layer):
        return False
    return type(layer).build is not keras.Layer.build or bool(all_layers(layer))
