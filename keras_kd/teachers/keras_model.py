"""The teacher's forward pass, which leaves the teacher as it was."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.types import Tree
from keras_kd.probing.probe import Reader, Readings
from keras_kd.teachers.cache import rows
from keras_kd.teachers.folding import fold_batch_norms

_SELF_UPDATING = (keras.layers.BatchNormalization, keras.layers.SpectralNormalization)


@keras.saving.register_keras_serializable("keras_kd")
class NoTeacher(keras.Model):
    """Stands in where a model trains on its labels alone."""

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        return []


class FrozenPass:
    """Reads the teacher with `training=False`. `traced` is shared by all that call it.

    Args:
        reader: The teacher.
        dtype: A 16-bit type to compute in, or `None` for the teacher's own.
    """

    def __init__(self, reader: Reader, dtype: str | None) -> None:
        self.reader, self._dtype = reader, dtype
        self._use_folding(True)

    @property
    def tolerance(self) -> float:
        """How far two passes may differ by rounding, as a share of the largest value."""
        dtypes = {self._dtype, *(layer.compute_dtype for layer in all_layers(self.reader.model))}
        return 3e-2 if dtypes & {"bfloat16", "float16"} else 1e-4

    def run(self, inputs: Tree) -> Readings:
        # Folding only pays in a graph, where the first run of each convolution is dropped.
        return self._read(inputs, self._folds and not tf.executing_eagerly(), self._dtype)

    def verify(self, x: Tree) -> None:
        """Compares each shortcut with the teacher as it is, on real rows."""
        layers = all_layers(self.reader.model)
        if not (self._dtype or any(isinstance(x, keras.layers.BatchNormalization) for x in layers)):
            return

        def values(fold: bool, dtype: str | None) -> Tree:
            with keras.StatelessScope():
                inputs = rows.first(self.reader.inputs(x))
                return [reading.values for reading in self._read(inputs, fold, dtype).values()]

        try:
            original = values(fold=False, dtype=None)
        except rows.BATCH_ERRORS:  # It runs on whole batches only, which are costly to run eagerly.
            self._use_folding(False)
            return
        tolerance = 0.25 if self._dtype else self.tolerance
        if rows.answers_match(original, values(True, self._dtype), tolerance):
            return
        self._use_folding(False)
        if self._dtype and not rows.answers_match(original, values(False, self._dtype), tolerance):
            raise ValueError(
                "The teacher's answers overflow or change by over a quarter in this precision. "
                f"Leave `teacher_dtype` out. Received: teacher_dtype='{self._dtype}'"
            )

    def _use_folding(self, folds: bool) -> None:
        self._folds = folds
        self.traced = tf.function(self.run, autograph=False)

    def _read(self, inputs: Tree, fold: bool, dtype: str | None) -> Readings:
        layers = all_layers(self.reader.model)
        norms = [layer for layer in layers if isinstance(layer, _SELF_UPDATING)]
        with (
            _computing_in(dtype, layers),
            fold_batch_norms(layers if fold else []),
            intercept(norms, _keep_statistics),
        ):
            return self.reader.read(inputs, training=False)[1]


@contextlib.contextmanager
def _computing_in(dtype: str | None, layers: Sequence[keras.Layer]) -> Iterator[None]:
    changed = [x for x in layers if dtype and x.dtype_policy.name == "float32"]
    policies = [layer.dtype_policy for layer in changed]
    try:
        for layer in changed:
            layer.dtype_policy = f"mixed_{dtype}"
        yield
    finally:
        for layer, policy in zip(changed, policies, strict=True):
            layer.dtype_policy = policy


def _keep_statistics(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
    # A model can wire `training=True` into a layer, as a GAN's generator often does.
    with keras.StatelessScope():
        return call(*args, **kwargs)
