"""Feed the steps: fetch a batch, get its targets, run the compiled step."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.types import Tensor, Tree


class Batch(tuple):
    """`(x, y, sample_weight)`, cut to what was given, with what was worked out for it before."""

    targets: Tree = None
    share: Tensor | None = None


class Loop:
    """Keras's `train_function` or `test_function`, with the teacher outside the step.

    The teacher's pass is a function of its own, so the cache can skip it, or run it on some rows
    only, in every mode: XLA and strategies included.

    Args:
        model: The Distiller.
        step: Its `train_step` or `test_step`.
        prepare: Called with the first batch, before any step.
        fetch: Gives the targets for each local replica's batch.
        training: Passed on to those two.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Callable,
        prepare: Callable[[Tree, bool], None],
        fetch: Callable[[Sequence[Tree], bool], Sequence[Tree]],
        training: bool,
    ) -> None:
        self._steps, self._strategy = model.steps_per_execution, model.distribute_strategy
        self._prepare, self._fetch, self._training = prepare, fetch, training
        mode = distribute.Mode(model.run_eagerly, model.jit_compile)
        self._step = distribute.step_function(model, functools.partial(_unpacked, step), mode)
        self._prepared = False

    def __call__(self, iterator: Iterator[Tree]) -> dict[str, Tensor]:
        logs = None
        for batch in itertools.islice(iterator, self._steps):
            batches, shares = distribute.split(self._strategy, as_tensors(batch))
            if not self._prepared:
                self._prepare(batches[0], self._training)
                self._prepared = True
            targets = self._fetch(batches, self._training)
            logs = self._step(list(zip(batches, targets, shares, strict=True)))
        if logs is None:
            raise StopIteration
        return logs


def as_tensors(batch: Tree) -> tuple:
    """A batch from any data source as a tuple of tensors."""
    parts = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
    if all(isinstance(part, tf.Tensor) for part in parts):
        return parts
    return tree.map_structure(_as_tensor, parts)


def _as_tensor(value: Any) -> Any:
    if value is None or isinstance(value, tf.experimental.Optional):
        return None  # Keras passes an absent optional input as an empty `Optional`.
    if tf.is_tensor(value) or isinstance(value, tf.distribute.DistributedValues):
        return value
    return keras.ops.convert_to_tensor(value)


def _unpacked(step: Callable, arguments: tuple) -> dict[str, Tensor]:
    batch = Batch(arguments[0])
    batch.targets, batch.share = arguments[1:]
    return step(batch)
