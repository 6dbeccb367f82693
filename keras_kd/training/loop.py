"""Run the compiled steps, and have the next ones' feeds read meanwhile."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common import stacks
from keras_kd.common.private_api import device_scope
from keras_kd.common.types import Logs, Tensor, Tree
from keras_kd.training.plan import Feed, TrainingPlan
from keras_kd.training.preparer import Preparer
from keras_kd.training.reader import Reader, Steps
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


class _Background(threading.local):
    """All loops of a thread share one, or each would keep the memory that its cache had freed."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)


_background = _Background()


class Loop:
    """Keras's `train_function` or `test_function`, with the teacher outside the step.

    The teacher's pass is a function of its own, so the cache can skip it, or run it on some rows
    only, in every mode: XLA and strategies included. The next feeds are made during the step.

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
        self._steps, self._own_step = steps, own_step
        strategy, self._preparer = setup().strategy, Preparer(setup, training)
        self._reader = Reader(strategy, self._preparer, transform, training, not own_step)
        # Workers talk to each other about every batch, in one order.
        self._in_lockstep = setup().mode.eager or distribute.has_workers(strategy)
        self._transforms = transform is not None
        self._plan: TrainingPlan | None = None
        self._seen_shapes: set[tuple] = set()
        self.begin_pass(Run())

    def begin_pass(self, run: Run) -> None:
        self._run, self._batches_read = run, 0
        self._ahead: list[Steps] | None = None

    def __call__(self, iterator: Iterator[Tree]) -> Logs:
        logs, at_once = None, 1 if self._in_lockstep or self._run.resample else self._steps
        for _ in range(self._steps // at_once):
            due, self._ahead = self._ahead or self._read(iterator, at_once), None
            if not due:
                break
            ahead = None
            if self._may_read_ahead(due):
                read = functools.partial(self._read, iterator, at_once)
                ahead = _background.thread.submit(_on_device, device_scope(), read)
            try:
                for steps in due:
                    logs = self._execute(*steps)
            finally:  # Even after an error, nothing may go on in the background.
                self._ahead = ahead.result() if ahead else None
        if logs is None:
            raise StopIteration
        return logs

    def _read(self, iterator: Iterator[Tree], count: int) -> list[Steps]:
        """None when the data has run out."""
        if first := not self._batches_read:
            self._preparer.begin_pass()
        if not (read := self._reader.dealt(iterator, count, self._run.resample)):
            return []
        plan = self._plan
        if first or plan is None:
            plan = self._start(next(stacks.unstacked(*read[0])).prepared[0])
        self._batches_read += sum(length for _, length in read)
        may_change = self._run.teacher_may_change
        return [steps for x in read for steps in self._reader.steps(plan, *x, may_change)]

    def _start(self, batch: Prepared) -> TrainingPlan:
        plan = self._plan_for(batch, self._training)
        if plan is not self._plan:
            step: Callable[[Feed], Logs] = plan.train_step if self._training else plan.test_step
            xla = True
            if self._own_step:
                plan.note_own_step(step.__name__)
                step, xla = _on_feed(self._own_step), plan.compiles_whole
            self._step, self._stack_of_steps = (plan.compiled(step, xla, x) for x in (False, True))
            self._plan, self._seen_shapes = plan, set()
        return plan

    def _execute(self, stack: Sequence[Feed], length: int) -> Logs:
        assert self._plan
        weights = self._plan.setup.auto_weights
        if length > 1 and not (self._training and weights.are_due_within(length)):
            weights.steps += length * self._training
            return self._stack_of_steps(stack)
        for feeds in stacks.unstacked(stack, length):
            if self._training:
                self._plan.before_update(feeds)
            logs = self._step(feeds)
        return logs

    def _may_read_ahead(self, due: list[Steps]) -> bool:
        run = self._run
        if self._in_lockstep or self._transforms or run.teacher_may_change or run.resample:
            return False
        # New shapes may need a trace, and two threads must not trace a shared layer at once.
        leaves = tree.flatten([feeds for feeds, _ in due])
        shapes = tuple(x.shape for x in leaves if x is not None)
        seen = shapes in self._seen_shapes
        self._seen_shapes.add(shapes)
        assert self._plan
        measures = self._training and self._plan.setup.auto_weights.are_due_within(self._steps)
        return seen and self._batches_read < run.steps and not measures


def _on_device[T](device: str | None, function: Callable[[], T]) -> T:
    with tf.device(device):
        return function()


def _on_feed(step: Callable[[Tree], Logs]) -> Callable[[Feed], Logs]:
    def call(feed: Feed) -> Logs:
        batch = ReplicaBatch(feed.batch)
        batch.counted = feed.counted
        return step(batch)

    return call
