"""A Keras model as the teacher. Its pass leaves it as it was."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_kd.common.interception import all_layers, intercept, with_policy
from keras_kd.common.specs import any_batch_like, spec_of
from keras_kd.common.types import Tap, Trace, Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.probe import ModelPass, ModelProbe
from keras_kd.probing.records import TapTable, TapValues
from keras_kd.teachers import trials
from keras_kd.teachers.base import Fingerprinter, Teacher, TeacherPass, UnsafeToCache
from keras_kd.teachers.cache.fingerprint import GraphFingerprint
from keras_kd.teachers.composite import separate_copy
from keras_kd.teachers.folding import fold_batch_norms
from keras_kd.teachers.staleness import StalenessCheck

_SELF_UPDATING = (keras.layers.BatchNormalization, keras.layers.SpectralNormalization)


@keras.saving.register_keras_serializable("keras_kd")
class NoTeacher(keras.Model):
    """Stands in where a model trains on its labels alone."""

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        return []


class KerasTeacher(Teacher):
    """Runs the model with `training=False`."""

    def __init__(self, model: keras.Model, preprocessing: Callable | None) -> None:
        self._pipeline = Pipeline(model, preprocessing)

    @property
    def model(self) -> keras.Model:
        return self._pipeline.model

    @property
    def preprocessing(self) -> Callable | None:
        return self._pipeline.preprocessing

    @property
    def preprocesses(self) -> bool:
        return self._pipeline.preprocesses

    @property
    def layers(self) -> list[keras.Layer]:
        return self._pipeline.layers

    def separate_copy(self) -> Teacher:
        return KerasTeacher(separate_copy(self.model), separate_copy(self.preprocessing))

    def trace(self, taps: Iterable[Tap], x_spec: Tree, dtype: str | None) -> TeacherPass:
        return _traced(self._pipeline, list(taps), x_spec, _Shortcuts(fold=True, dtype=dtype))


@dataclasses.dataclass(frozen=True)
class _Shortcuts:
    """What makes a pass faster than the model's own."""

    fold: bool
    dtype: str | None

    def run(self, model: keras.Model, run: Callable[[], ModelPass]) -> ModelPass:
        layers = all_layers(model)
        norms = [layer for layer in layers if isinstance(layer, _SELF_UPDATING)]
        with (
            _computing_in(self.dtype, layers),
            fold_batch_norms(layers if self.fold else []),
            intercept(norms, _keep_statistics),
        ):
            return run()


@dataclasses.dataclass(frozen=True)
class _KerasPass(TeacherPass):
    probe: ModelProbe
    shortcuts: _Shortcuts
    staleness: StalenessCheck

    @property
    def table(self) -> TapTable:
        return self.probe.table

    @property
    def preprocesses(self) -> bool:
        return self.probe.pipeline.preprocesses

    @property
    def supports_xla(self) -> bool:
        return all(layer.supports_jit for layer in [self._model, *all_layers(self._model)])

    def checked_on(self, x: Tree, scored: Collection[str]) -> TeacherPass:
        checked, safe = self, self._safe_shortcuts(x)
        if safe != self.shortcuts:
            checked = _traced(self.probe.pipeline, self.probe.wanted, spec_of(x), safe)
        probe = checked.probe.with_heads_from_values(x, scored, trained=True)
        return dataclasses.replace(checked, probe=probe)

    def is_stale(self, thorough: bool) -> bool:
        return self.staleness(thorough)

    def inputs(self, x: Tree) -> Tree:
        return self.probe.pipeline.inputs(x)

    def answers(self, inputs: Tree) -> TapValues:
        if tf.executing_eagerly():  # Folding only pays in a graph, which drops dead code.
            return self._run(inputs, dataclasses.replace(self.shortcuts, fold=False))
        return self.probe.traced(inputs)

    def fingerprinter(self, summarize: Callable[[TapValues], Tree], inputs: Tree) -> Fingerprinter:
        # This graph's operations name the subfolder of the caches that users have stored.
        function = tf.function(lambda x: summarize(self._run(x, self.shortcuts)), autograph=False)
        try:
            traced = function.get_concrete_function(any_batch_like(inputs))
        except trials.BATCH_ERRORS as error:
            raise UnsafeToCache("the teacher needs a fixed batch size") from error
        fingerprinter = _TracedFingerprinter(traced, GraphFingerprint(traced), self._rounding)
        trials.check_rows_independent(traced, inputs, self._rounding)
        return fingerprinter

    @property
    def _model(self) -> keras.Model:
        return self.probe.pipeline.model

    @property
    def _rounding(self) -> float:
        """How far two passes may differ, as a share of the largest value."""
        dtypes = {self.shortcuts.dtype, *(x.compute_dtype for x in all_layers(self._model))}
        return 3e-2 if dtypes & {"bfloat16", "float16"} else 1e-4

    def _run(self, inputs: Tree, shortcuts: _Shortcuts) -> TapValues:
        return shortcuts.run(self._model, lambda: self.probe.run(inputs, training=False)).values

    def _safe_shortcuts(self, x: Tree) -> _Shortcuts:
        """Those with which the teacher gives its own answers on a few rows of `x`."""
        dtype, layers = self.shortcuts.dtype, all_layers(self._model)
        if not (dtype or any(isinstance(x, keras.layers.BatchNormalization) for x in layers)):
            return self.shortcuts

        def answers(shortcuts: _Shortcuts) -> Tree:
            with keras.StatelessScope():
                values = self._run(trials.first_rows(self.inputs(x)), shortcuts)
            return [value.values for value in values.values()]

        unfolded = _Shortcuts(fold=False, dtype=dtype)
        try:
            original = answers(_Shortcuts(fold=False, dtype=None))
        except trials.BATCH_ERRORS:  # It takes whole batches only, which are costly to run eagerly.
            return unfolded
        tolerance = 0.25 if dtype else self._rounding
        if trials.answers_match(original, answers(self.shortcuts), tolerance):
            return self.shortcuts
        if dtype and not trials.answers_match(original, answers(unfolded), tolerance):
            raise ValueError(
                "The teacher's answers overflow or change by over a quarter in this precision. "
                f"Leave `teacher_dtype` out. Received: teacher_dtype='{dtype}'"
            )
        return unfolded


@dataclasses.dataclass(frozen=True)
class _TracedFingerprinter(Fingerprinter):
    targets: Trace
    fingerprint: GraphFingerprint
    rounding: float

    @property
    def nbytes(self) -> int:
        return self.fingerprint.nbytes

    def __call__(self, often: bool) -> str:
        return self.fingerprint(often)

    def check_rows(self, inputs: Tree, targets: Tree) -> None:
        trials.check_last_row(self.targets, inputs, targets, self.rounding)


def _traced(
    pipeline: Pipeline, taps: Collection[Tap], x_spec: Tree, shortcuts: _Shortcuts
) -> _KerasPass:
    def trace() -> tuple[ModelProbe, Trace]:
        wrapper = functools.partial(shortcuts.run, pipeline.model)
        probe = ModelProbe.trace("teacher", pipeline, taps, x_spec, wrapper=wrapper)
        return probe, pipeline.traced_inputs(x_spec)

    probe, preprocessing = trace()
    return _KerasPass(probe, shortcuts, StalenessCheck(probe, preprocessing, retrace=trace))


def _computing_in(
    dtype: str | None, layers: Sequence[keras.Layer]
) -> contextlib.AbstractContextManager:
    if dtype is None:
        return contextlib.nullcontext()
    plain = [layer for layer in layers if layer.dtype_policy.name == "float32"]
    return with_policy(plain, keras.DTypePolicy(f"mixed_{dtype}"))


def _keep_statistics(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
    # A model can wire `training=True` into a layer, as a GAN's generator often does.
    with keras.StatelessScope():
        return call(*args, **kwargs)
