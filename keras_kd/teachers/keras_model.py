"""A teacher that answers through a Keras model: the user's own, or an external one's stand-in."""

import functools
from collections.abc import Callable, Collection, Iterable

import keras

from keras_kd.common.types import Tap, Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.teachers.base import Teacher, TeacherPass
from keras_kd.teachers.composite import separate_copy
from keras_kd.teachers.external import kinds
from keras_kd.teachers.external.base import External
from keras_kd.teachers.passes.hosted import HostedPass
from keras_kd.teachers.passes.in_graph import GraphPass, Shortcuts
from keras_kd.teachers.passes.int8 import FloatFirstPass


@keras.saving.register_keras_serializable("keras_kd")
class NoTeacher(keras.Model):
    """Stands in where a model trains on its labels alone."""

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        return []


class KerasTeacher(Teacher):
    """Runs the model with `training=False`."""

    def __init__(self, given: kinds.AnyModel, preprocessing: Callable | None) -> None:
        self._given, self._preprocessing = given, preprocessing

    @property
    def given(self) -> kinds.AnyModel:
        return self._given

    @functools.cached_property
    def saved_model(self) -> keras.Model:
        if not isinstance(self._given, External):
            return self._given
        empty = NoTeacher(name="external")
        empty.build(None)
        return empty

    @functools.cached_property
    def stored_keys(self) -> Collection[str]:
        return kinds.stored_keys(self._given)

    @property
    def needs_rows(self) -> bool:
        return isinstance(self._given, External) or bool(kinds.externals(self._given))

    @property
    def preprocessing(self) -> Callable | None:
        return self._preprocessing

    @property
    def preprocesses(self) -> bool:
        return Pipeline(self.saved_model, self._preprocessing).preprocesses

    @property
    def layers(self) -> list[keras.Layer]:
        return Pipeline(self.saved_model, self._preprocessing).layers

    def separate_copy(self) -> Teacher:
        return KerasTeacher(separate_copy(self._given), separate_copy(self._preprocessing))

    def meet(self, x: Tree) -> None:
        if kinds.externals(self._given):
            kinds.meet(self._given, self.pipeline.inputs(x))

    def trace(self, taps: Iterable[Tap], x_spec: Tree, dtype: str | None) -> TeacherPass:
        if dtype and (externals := kinds.externals(self._given)):
            raise ValueError(
                f"`teacher_dtype` is for Keras models, and {externals[0]} is none. Leave it out. "
                f"Received: teacher_dtype={dtype!r}"
            )
        kind = HostedPass if kinds.hosts(self._given) else GraphPass
        if dtype == "int8":  # LiteRT folds BatchNorm itself.
            return FloatFirstPass.trace(self.pipeline, list(taps), x_spec, Shortcuts(False, None))
        return kind.trace(self.pipeline, list(taps), x_spec, Shortcuts(fold=True, dtype=dtype))

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(kinds.model_of(self._given), self._preprocessing)
