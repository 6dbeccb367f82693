"""Feed the steps: fetch a batch, get its targets, run the compiled step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.batches import as_tensors
from keras_kd.common.types import Logs, Tensor, Tree
from keras_kd.training.plan import Feed, TrainingPlan
from keras_kd.training.preparer import Preparer
from keras_kd.training.setup import Prepared, Setup


class Run(NamedTuple):
    """What holds during one `fit` or `evaluate`. The defaults are for `train_on_batch`."""

    teacher_may_change: bool = True  # Between two steps.
    steps: float = 1  # In a pass, at most.
    kind: Literal["fit", "evaluate", "one step"] = "one step"
    validates: bool = False
    may_resume: bool = False
    resample: Callable[[Tree], Tree] | None = None  # From prompts to a batch, just before its step.


class ReplicaBatch(tuple):
    """The batch that a subclass's step gets. It carries `Feed.counted` through to `super()`."""

    counted: Tensor | None = None


class _Reader(threading.local):
    """All loops of a thread share one, or each would keep the memory that its cache had freed."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)


_reader = _Reader()


class Loop:
    """Keras's `train_function` or `test_function`, with the teacher outside the step.

    The teacher's pass is a function of its own, so the cache can skip it, or run it on some rows
    only, in every mode: XLA and strategies included.

    Args:
        setup: Gives the Distiller's, as it is now.
        plan_for: From the first batch of a pass and `training` to the plan.
        training: Whether the steps update the student.
        steps: For each call: Keras's `steps_per_execution`.
        own_step: A subclass's step. It may change the batch or the teacher, so it gets no targets.
        transform: A subclass's change to the local replicas' batches.
    """

    def __init__(
        self,
        setup: Callable[[], Setup],
        plan_for: Callable[[Prepared, bool], TrainingPlan],
        training: bool,
        steps: int,
        own_step: Callable[[Tree], Logs] | None,
        transform: Callable[[Sequence[Tree]], Sequence[Tree]] | None,
    ) -> None:
        self._plan_for, self._training = plan_for, training
        self._strategy = strategy = setup().strategy
        self._preparer = Preparer(setup)
        self._steps, self._own_step, self._transform = steps, own_step, transform
        self._plan: TrainingPlan | None = None
        # A step does not keep a CPU busy, so the next one's data and targets come almost free.
        on_cpu = not tf.config.list_logical_devices("GPU")
        self._reads_ahead = on_cpu and strategy.num_replicas_in_sync == 1 and not transform
        self._last_shapes: list[tf.TensorShape] = []
        self.begin_pass(Run())

    def begin_pass(self, run: Run) -> None:
        self._run, self._done = run, 0
        self._ahead: Sequence[Feed] | None = None

    def __call__(self, iterator: Iterator[Tree]) -> Logs:
        logs = None
        for _ in range(self._steps):
            feeds, self._ahead = self._ahead or self._next_feeds(iterator), None
            if not feeds or self._plan is None:
                break
            self._done += 1
            if self._training:
                self._plan.before_update(feeds)
            if self._may_read_ahead(self._plan, feeds):
                ahead = _reader.thread.submit(self._next_feeds, iterator)
                try:
                    logs = self._step(feeds)
                finally:  # Even after an error, nothing may go on in the background.
                    self._ahead = ahead.result()
            else:
                logs = self._step(feeds)
        if logs is None:
            raise StopIteration
        return logs

    def _next_feeds(self, iterator: Iterator[Tree]) -> Sequence[Feed]:
        """One for each local replica; none when the data has run out."""
        batch = next(iterator, None)
        if batch is None:
            return []
        batches, counted = distribute.split(self._strategy, as_tensors(batch))
        if self._transform:
            batches = list(map(as_tensors, self._transform(batches)))
        if self._run.resample:
            batches = list(map(self._run.resample, batches))
        prepared = self._preparer(batches, first=not self._done)
        plan = self._plan if self._plan and self._done else self._start(prepared[0])
        if self._own_step:
            return list(map(Feed, batches, [None] * len(batches), counted))
        targets = plan.targets(prepared, self._training, self._run.teacher_may_change)
        return list(map(Feed, [x.batch for x in prepared], targets, counted))

    def _start(self, batch: Prepared) -> TrainingPlan:
        plan = self._plan_for(batch, self._training)
        if plan is not self._plan:
            step = plan.train_step if self._training else plan.test_step
            if self._own_step:
                plan.note_own_step(step.__name__)
            self._step = plan.compiled(_on_feed(self._own_step) if self._own_step else step)
            self._plan, self._last_shapes = plan, []
        return plan

    def _may_read_ahead(self, plan: TrainingPlan, feeds: Sequence[Feed]) -> bool:
        if plan.setup.mode.eager or self._run.teacher_may_change or not self._reads_ahead:
            return False
        if self._done >= self._run.steps or self._run.resample:
            return False
        # New shapes may need a trace, and two threads must not trace a shared layer at once.
        shapes = [x.shape for x in tree.flatten(feeds) if x is not None]
        last, self._last_shapes = self._last_shapes, shapes
        return last == shapes


def _on_feed(step: Callable[[Tree], Logs]) -> Callable[[Feed], Logs]:
    def call(feed: Feed) -> Logs:
        batch = ReplicaBatch(feed.batch)
        batch.counted = feed.counted
        return step(batch)

    return call
