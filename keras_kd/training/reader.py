"""From the data's iterator to the feeds of the next steps. All but the teacher is on the host."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.batches import as_tensors
from keras_kd.common.host import on_host
from keras_kd.common.types import Strategy, Tensor, Tree
from keras_kd.training.plan import Feed, TrainingPlan
from keras_kd.training.preparer import Preparer
from keras_kd.training.setup import Prepared


class Steps(NamedTuple):
    """A feed for each local replica. For several steps, each is a stack of their feeds."""

    feeds: Sequence[Feed]
    length: int = 1

    def one_by_one(self) -> list[Sequence[Feed]]:
        if self.length == 1:
            return [self.feeds]
        return [_mapped(operator.itemgetter(i), self.feeds) for i in range(self.length)]


class Dealt(NamedTuple):
    """One batch, with an entry for each local replica."""

    given: Sequence[Tree]  # For a subclass's own step.
    prepared: Sequence[Prepared]
    counted: Sequence[Tensor | None]


class Reader:
    """Reads batches, and gets their targets.

    Args:
        strategy: To whose replicas they are dealt.
        preparer: The student's preprocessing.
        transform: A subclass's change to the local replicas' batches.
        training: Whether they are training data.
        with_targets: False for a subclass's step, which may change the batch or the teacher.
    """

    def __init__(
        self,
        strategy: Strategy,
        preparer: Preparer,
        transform: Callable[[Sequence[Tree]], Sequence[Tree]] | None,
        training: bool,
        with_targets: bool,
    ) -> None:
        self._strategy, self._preparer, self._transform = strategy, preparer, transform
        self._training, self._with_targets = training, with_targets

    def dealt(
        self, iterator: Iterator[Tree], count: int, first: bool, resample: Callable | None
    ) -> list[Dealt]:
        """The next batches, or as many as are left. `first` is true at the start of a pass."""
        with on_host():
            read = map(as_tensors, itertools.islice(iterator, count))
            parts = [distribute.split(self._strategy, batch) for batch in read]
        found: list[Dealt] = []
        for batches, counted in parts:
            batches = self._transform(batches) if self._transform else batches
            batches = list(map(resample, batches)) if resample else batches
            found.append(Dealt(batches, self._preparer(batches, first and not found), counted))
        return found

    def steps(
        self, plan: TrainingPlan, batches: list[Dealt], teacher_may_change: bool
    ) -> list[Steps]:
        """Batches of one shape that follow each other come as one stack."""
        found: list[Steps] = []
        for run in _runs(batches):
            recalls = len(run) > 1 and self._with_targets and not teacher_may_change
            if recalls and (recalled := self._recalled(plan, run)):
                found.append(recalled)
                continue
            feeds = [self._feeds(plan, batch, teacher_may_change) for batch in run]
            found += [Steps(_stacked(x) if len(x) > 1 else x[0], len(x)) for x in _runs(feeds)]
        return found

    def _feeds(self, plan: TrainingPlan, batch: Dealt, teacher_may_change: bool) -> list[Feed]:
        if not self._with_targets:
            return [Feed(x, None, own) for x, own in zip(batch.given, batch.counted, strict=True)]
        targets = plan.targets(batch.prepared, self._training, teacher_may_change)
        return _fed(batch.prepared, targets, batch.counted)

    def _recalled(self, plan: TrainingPlan, run: list[Dealt]) -> Steps | None:
        """A warm cache answers for all these batches at once, which spares Python's time."""
        prepared, counted = _stacked([(batch.prepared, batch.counted) for batch in run])
        rows = _mapped(lambda x: tf.reshape(x, (len(run) * x.shape[1], *x.shape[2:])), prepared)
        if (targets := plan.recalled_targets(rows, self._training)) is None:
            return None
        targets = _mapped(lambda x: tf.reshape(x, (len(run), -1, *x.shape[1:])), targets)
        return Steps(_fed(prepared, targets, counted), len(run))


def _fed(prepared: Sequence[Prepared], targets: Sequence[Tree], counted: Sequence) -> list[Feed]:
    return list(map(Feed, [x.batch for x in prepared], targets, counted))


def _runs[T](items: list[T]) -> list[list[T]]:
    """The items, in runs that can be stacked."""

    def form(item: T) -> object:
        leaves = [x for x in tree.flatten(item) if x is not None]
        dense = all(isinstance(x, tf.Tensor) for x in leaves)
        return [x.shape.as_list() for x in leaves] if dense else object()

    return [items] if len(items) == 1 else [list(run) for _, run in itertools.groupby(items, form)]


def _stacked(items: Sequence[Tree]) -> Tree:
    stacks: dict[tuple, Tensor] = {}  # The teacher's `x` is mostly the student's too.

    def stack(*leaves: Tensor) -> Tensor:
        if (key := tuple(map(id, leaves))) not in stacks:
            stacks[key] = tf.stack(leaves)
        return stacks[key]

    with on_host():
        return tree.map_structure(stack, *items, none_is_leaf=False)


def _mapped(function: Callable[[Tensor], Tensor], values: Tree) -> Tree:
    with on_host():
        return tree.map_structure(function, values, none_is_leaf=False)
