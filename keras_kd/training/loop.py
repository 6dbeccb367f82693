"""Feed the steps: fetch a batch, get its targets, run the compiled step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.batches import as_tensors
from keras_kd.common.types import Tensor, Tree


class Batch(tuple):
    """`(x, y, sample_weight)`, cut to what was given, with what was worked out for it before."""

    targets: Tree = None
    share: Tensor | None = None


class Feeder(Protocol):
    """What a `Loop` asks of the Distiller."""

    def prepare(self, batch: Tree, training: bool) -> None:
        """Called with the first batch, before any step."""

    def fetch_targets(self, batches: Sequence[Tree], training: bool) -> Sequence[Tree]:
        """The targets for each local replica's batch."""

    def before_update(self, arguments: Sequence[Tree]) -> None:
        """Called before each training step, with what `with_batch` takes for each replica."""

    def may_work_ahead(self, steps_done: int) -> bool:
        """Whether it is safe to get the next step's batch and targets during this one."""


class Loop:
    """Keras's `train_function` or `test_function`, with the teacher outside the step.

    The teacher's pass is a function of its own, so the cache can skip it, or run it on some rows
    only, in every mode: XLA and strategies included.

    Args:
        model: The Distiller, which is also the `Feeder`.
        step: Its `train_step` or `test_step`.
        training: Which of the two it is.
    """

    def __init__(self, model: keras.Model, step: Callable, training: bool) -> None:
        self._feeder: Feeder = model
        self._steps, self._strategy = model.steps_per_execution, model.distribute_strategy
        self._training, self._prepared = training, False
        mode = distribute.Mode(model.run_eagerly, model.jit_compile)
        self._step = distribute.step_function(model, functools.partial(with_batch, step), mode)
        # A step does not keep a CPU busy, so the next one's data and targets come almost free.
        on_cpu = not tf.config.list_logical_devices("GPU")
        self._overlaps = on_cpu and not mode.eager and self._strategy.num_replicas_in_sync == 1
        self._thread = ThreadPoolExecutor(1)
        self._last_shapes: list[tf.TensorShape] = []
        self.end_pass()

    def end_pass(self) -> None:
        self._done = 0
        self._ahead: Sequence[Tree] | None = None

    def __call__(self, iterator: Iterator[Tree]) -> dict[str, Tensor]:
        logs = None
        for _ in range(self._steps):
            arguments, self._ahead = self._ahead or self._arguments(iterator), None
            if not arguments:
                break
            self._done += 1
            if self._training:
                self._feeder.before_update(arguments)
            if self._overlaps and self._feeder.may_work_ahead(self._done) and self._warm(arguments):
                ahead = self._thread.submit(self._arguments, iterator)
                try:
                    logs = self._step(arguments)
                finally:  # Even after an error, nothing may go on in the background.
                    self._ahead = ahead.result()
            else:
                logs = self._step(arguments)
        if logs is None:
            raise StopIteration
        return logs

    def _arguments(self, iterator: Iterator[Tree]) -> Sequence[Tree]:
        """The next step's argument for each local replica; none when the data has run out."""
        batch = next(iterator, None)
        if batch is None:
            return []
        batches, shares = distribute.split(self._strategy, as_tensors(batch))
        if not self._prepared:
            self._feeder.prepare(batches[0], self._training)
            self._prepared = True
        targets = self._feeder.fetch_targets(batches, self._training)
        return list(zip(batches, targets, shares, strict=True))

    def _warm(self, arguments: Sequence[Tree]) -> bool:
        """Whether the step needs no trace. Two threads must not trace a shared layer at once."""
        shapes = [x.shape for x in tree.flatten(arguments) if x is not None]
        last, self._last_shapes = self._last_shapes, shapes
        return last == shapes


def with_batch(step: Callable, arguments: tuple) -> dict[str, Tensor]:
    """Calls `step` on the `Batch` that one replica's data, targets and share make."""
    batch = Batch(arguments[0])
    batch.targets, batch.share = arguments[1:]
    return step(batch)
