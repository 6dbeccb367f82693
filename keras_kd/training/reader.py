"""From the data's iterator to the feeds of the next steps. All but the teacher is on the host."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_kd import distribute
from keras_kd.common import stacks
from keras_kd.common.batches import as_tensors
from keras_kd.common.host import on_host
from keras_kd.common.types import Strategy, Tensor, Tree
from keras_kd.training.plan import Feed, TrainingPlan
from keras_kd.training.preparer import Preparer
from keras_kd.training.setup import Prepared

# A feed for each local replica, and the number of steps. For several, each feed is a stack.
type Steps = tuple[Sequence[Feed], int]


class Dealt(NamedTuple):
    """One batch or a stack of them, with an entry for each local replica."""

    given: Sequence[Tree]  # For a subclass's own step.
    prepared: Sequence[Prepared]
    counted: Sequence[Tensor | None]

    def fed(self, targets: Sequence[Tree]) -> list[Feed]:
        return list(map(Feed, [x.batch for x in self.prepared], targets, self.counted))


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
        self._stacks = stacks.StackReader()

    def dealt(
        self, iterator: Iterator[Tree], count: int, resample: Callable | None
    ) -> list[tuple[Dealt, int]]:
        """The next batches, or as many as are left, as `stacks.stacked` gives them."""
        as_they_are = not (self._transform or self._preparer.is_needed)
        alone = self._strategy.num_replicas_in_sync == 1
        if count > 1 and as_they_are and alone and self._stacks.takes(iterator):
            read = ((as_tensors(stack), length) for stack, length in self._stacks(iterator, count))
            return [(Dealt([x], self._preparer([x]), [None]), length) for x, length in read]
        with on_host():
            batches = map(as_tensors, itertools.islice(iterator, count))
            parts = [distribute.split(self._strategy, batch) for batch in batches]
        found = []
        for given, counted in parts:
            given = self._transform(given) if self._transform else given
            given = list(map(resample, given)) if resample else given
            found.append(Dealt(given, self._preparer(given), counted))
        return stacks.stacked(found)

    def steps(
        self, plan: TrainingPlan, stack: Dealt, length: int, teacher_may_change: bool
    ) -> Sequence[Steps]:
        if not self._with_targets:
            return [(list(map(Feed, stack.given, itertools.repeat(None), stack.counted)), length)]
        if length > 1 and not teacher_may_change:
            # A warm cache answers for all these batches at once, which spares Python's time.
            targets = plan.recalled_targets(stacks.as_rows(stack.prepared), self._training)
            if targets is not None:
                return [(stack.fed(stacks.as_stack(targets, length)), length)]
        feeds = [
            batch.fed(plan.targets(batch.prepared, self._training, teacher_may_change))
            for batch in stacks.unstacked(stack, length)
        ]
        return stacks.stacked(feeds)
