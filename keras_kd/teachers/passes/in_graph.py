"""A Keras model's pass in a graph. It leaves the model as it was."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from keras_kd.common.interception import all_layers, intercept, with_policy
from keras_kd.common.private_api import variant
from keras_kd.common.specs import any_batch_like, spec_of
from keras_kd.common.types import Tap, Trace, Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.probe import ModelPass, ModelProbe
from keras_kd.probing.records import TapTable, TapValues
from keras_kd.teachers import trials
from keras_kd.teachers.base import Fingerprinter, TeacherPass, UnsafeToCache
from keras_kd.teachers.cache.fingerprint import GraphFingerprint
from keras_kd.teachers.external.stored import StoredModel
from keras_kd.teachers.passes.folding import fold_batch_norms
from keras_kd.teachers.passes.staleness import StalenessCheck

_SELF_UPDATING = (keras.layers.BatchNormalization, keras.layers.SpectralNormalization)


@dataclasses.dataclass(frozen=True)
class Shortcuts:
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
class GraphPass(TeacherPass):
    probe: ModelProbe
    shortcuts: Shortcuts
    staleness: StalenessCheck

    @classmethod
    def trace(
        cls, pipeline: Pipeline, taps: Collection[Tap], x_spec: Tree, shortcuts: Shortcuts
    ) -> Self:
        def trace() -> tuple[ModelProbe, Trace]:
            wrapper = functools.partial(shortcuts.run, pipeline.model)
            probe = ModelProbe.trace("teacher", pipeline, taps, x_spec, wrapper=wrapper)
            return probe, pipeline.traced_inputs(x_spec)

        probe, preprocessing = trace()
        return cls(probe, shortcuts, StalenessCheck(probe, preprocessing, retrace=trace))

    @property
    def table(self) -> TapTable:
        return self.probe.table

    @property
    def preprocesses(self) -> bool:
        return self.probe.pipeline.preprocesses

    @property
    def supports_xla(self) -> bool:
        layers = all_layers(self._model)
        compiled = [x for x in layers if isinstance(x, keras.Model) and x.compiled]
        # As it would run alone. Asking an uncompiled model would settle its "auto" for good.
        alone = all(variant(model).jit_compile for model in [self._model, *compiled])
        return alone and all(layer.supports_jit for layer in layers)

    def checked_on(self, x: Tree, scored: Collection[str]) -> TeacherPass:
        checked, safe = self, self._safe_shortcuts(x)
        if safe != self.shortcuts:
            checked = self.trace(self.probe.pipeline, self.probe.wanted, spec_of(x), safe)
        probe = checked.probe.with_heads_from_values(x, scored, trained=True)
        return dataclasses.replace(checked, probe=probe)

    def is_stale(self, thorough: bool) -> bool:
        return self.staleness(thorough)

    def inputs(self, x: Tree) -> Tree:
        return self.probe.pipeline.inputs(x)

    def answers(self, inputs: Tree, consulted: Tree) -> TapValues:
        if tf.executing_eagerly():  # Folding only pays in a graph, which drops dead code.
            return self._run(inputs, dataclasses.replace(self.shortcuts, fold=False))
        return self.probe.traced(inputs)

    def in_its_precision(self, run: Callable[[], Tree]) -> Tree:
        with _computing_in(self.shortcuts.dtype, all_layers(self._model)):
            return run()

    def fingerprinter(self, summarize: Callable[[TapValues], Tree], inputs: Tree) -> Fingerprinter:
        if isinstance(self._model, StoredModel):
            raise UnsafeToCache("the teacher's answers are in the batch")
        # This graph's operations name the subfolder of the caches that users have stored.
        function = tf.function(lambda x: summarize(self._run(x, self.shortcuts)), autograph=False)
        try:
            traced = function.get_concrete_function(any_batch_like(inputs))
        except trials.BATCH_ERRORS as error:
            raise UnsafeToCache("the teacher needs a fixed batch size") from error
        fingerprint = GraphFingerprint(traced)
        trials.check_rows_independent(traced, inputs, self.rounding)
        return _TracedFingerprinter(traced, fingerprint, self.staleness, self.rounding)

    @property
    def _model(self) -> keras.Model:
        return self.probe.pipeline.model

    @property
    def rounding(self) -> float:
        """How far two passes may differ, as a share of the largest value."""
        dtypes = {self.shortcuts.dtype, *(x.compute_dtype for x in all_layers(self._model))}
        return 3e-2 if dtypes & {"bfloat16", "float16"} else trials.TF32_ROUNDING

    def _run(self, inputs: Tree, shortcuts: Shortcuts) -> TapValues:
        return shortcuts.run(self._model, lambda: self.probe.run(inputs, training=False)).values

    def _safe_shortcuts(self, x: Tree) -> Shortcuts:
        """Those with which the teacher gives its own answers on a few rows of `x`."""
        dtype, layers = self.shortcuts.dtype, all_layers(self._model)
        if not (dtype or any(isinstance(x, keras.layers.BatchNormalization) for x in layers)):
            return self.shortcuts

        def answers(shortcuts: Shortcuts) -> Tree:
            with keras.StatelessScope():
                values = self._run(trials.first_rows(self.inputs(x)), shortcuts)
            return [value.values for value in values.values()]

        unfolded = Shortcuts(fold=False, dtype=dtype)
        try:
            original = answers(Shortcuts(fold=False, dtype=None))
        except trials.BATCH_ERRORS:  # It takes whole batches only, which are costly to run eagerly.
            return unfolded
        tolerance = 0.25 if dtype else self.rounding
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
    staleness: StalenessCheck
    rounding: float

    @property
    def nbytes(self) -> int:
        return self.fingerprint.nbytes

    def __call__(self, often: bool) -> str:
        return self.fingerprint(often)

    def still_applies(self) -> bool:
        return not self.staleness(thorough=False)

    def check_rows(self, inputs: Tree, targets: Tree) -> None:
        trials.check_last_row(self.targets, inputs, targets, self.rounding)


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
