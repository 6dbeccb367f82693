"""Run a KerasHub student's preprocessor before the step, and outside XLA, as its own `fit` does."""

from collections.abc import Callable, Sequence

from keras_kd import distribute
from keras_kd.common.types import Tree
from keras_kd.probing.edits import Snapshot
from keras_kd.training.setup import Prepared, Setup


class Preparer:
    """`Setup.prepare` for each local replica. It is traced anew once a preprocessor is edited."""

    def __init__(self, setup: Callable[[], Setup]) -> None:
        self._setup = setup
        self._preprocessors: list = []
        self._snapshot = Snapshot([])
        self._prepare: Callable | None = None

    def __call__(self, batches: Sequence[Tree], first: bool) -> Sequence[Prepared]:
        """`first` is true for the first batch of a pass."""
        if first:
            self._refresh(self._setup())
        return self._prepare(batches) if self._prepare else [Prepared(x, x[0]) for x in batches]

    def _refresh(self, setup: Setup) -> None:
        if setup.student.preprocessor is None:
            self._prepare, self._preprocessors = None, []
            return
        preprocessors = [setup.student.preprocessor, setup.teacher.pipeline.preprocessor]
        if preprocessors != self._preprocessors or self._snapshot.differs():
            self._preprocessors, self._snapshot = (
                preprocessors,
                Snapshot(filter(None, preprocessors)),
            )
            # Always in a graph: eagerly, KerasHub's layers give Python's lists.
            mode = distribute.Mode(eager=False, xla=False)
            self._prepare = distribute.on_replicas(setup.strategy, setup.prepare, mode)
