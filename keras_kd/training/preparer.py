"""Run the student's preprocessing before the step: on the host, and outside XLA."""

import functools
from collections.abc import Callable, Sequence

import keras

from keras_kd.common.host import for_each_on_host
from keras_kd.common.types import Tree
from keras_kd.probing.edits import Snapshot
from keras_kd.training.setup import Prepared, Setup


class Preparer:
    """`Setup.prepare` for each local replica. It is traced anew once its layers are edited."""

    def __init__(self, setup: Callable[[], Setup], training: bool) -> None:
        self._setup, self._training = setup, training
        self._parts: list = []
        self._snapshot = Snapshot([])
        self._prepare: Callable | None = None

    @property
    def is_needed(self) -> bool:
        return self._prepare is not None

    def __call__(self, batches: Sequence[Tree]) -> Sequence[Prepared]:
        return self._prepare(batches) if self._prepare else [Prepared(x, x[0]) for x in batches]

    def begin_pass(self) -> None:
        setup = self._setup()
        student = setup.student
        if not student.prepares(setup.mode.xla):
            self._prepare, self._parts = None, []
            return
        parts = [student.preprocessing, student.preprocessor, setup.teacher.pipeline.preprocessor]
        if parts != self._parts or self._snapshot.differs():
            self._parts = parts
            self._snapshot = Snapshot(x for x in parts if isinstance(x, keras.Layer))
            prepare = functools.partial(setup.prepare, training=self._training)
            # Eagerly, KerasHub's layers would give Python's lists.
            self._prepare = for_each_on_host(prepare, eager=False)
