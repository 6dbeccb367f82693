"""Let Keras's callbacks find the best epoch while weights and temperatures change.

A weight that warms up raises the loss, and one that decays lowers it, whatever the student does.
So two epochs are compared by their unweighted parts, weighed as the later one weighs them.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras.callbacks import Callback, EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

from keras_kd.common import schedules
from keras_kd.common.private_api import judging
from keras_kd.losses import DistillationLoss
from keras_kd.training.plan import TrainingPlan

_KEEPERS = (EarlyStopping, ModelCheckpoint, ReduceLROnPlateau)
_REGULARISERS = "loss"


class Score(NamedTuple):
    """One epoch's value of a log."""

    monitor: str
    value: float
    parts: Mapping[str, float]  # Unweighted, by a key that spells out each one's formula.
    factors: Mapping[str, float]  # With which they add up to the log.

    def best_as_of(self, later: Score, scheduled: bool) -> float:
        """The value to which `later.value` must be compared."""
        if self.factors == later.factors and not scheduled:
            return self.value
        shared = self.parts.keys() & later.parts.keys()
        if shared <= {_REGULARISERS}:
            return math.inf  # They measure other things, as two stages of training do.
        gaps = (later.factors[key] * (self.parts[key] - later.parts[key]) for key in shared)
        return later.value + sum(gaps)


# What stands behind each callback's `best`. It outlasts a `fit`, as a checkpoint's `best` does.
best_scores: weakref.WeakKeyDictionary[Callback, Score] = weakref.WeakKeyDictionary()


class EpochJudge(Callback):
    """Decides for the `others` whether an epoch is better than their best. It must run first."""

    def __init__(self, plan: Callable[[], TrainingPlan | None], others: Sequence[Callback]) -> None:
        super().__init__()
        self._plan = plan
        self._keepers = list(dict.fromkeys(x for x in others if isinstance(x, _KEEPERS)))
        self._parts: dict[str, dict[str, float]] = {}  # By the prefix of the logs.

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for keeper in self._keepers:
                stack.enter_context(judging(keeper, functools.partial(self._improves, keeper)))
            yield

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self._parts = {}

    def on_test_begin(self, logs: dict | None = None) -> None:
        self._keep_parts("")

    def on_test_end(self, logs: dict | None = None) -> None:
        self._keep_parts("val_")

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._keep_parts("")

    def _keep_parts(self, prefix: str) -> None:
        plan = self._plan()
        if plan and self._keepers and prefix not in self._parts:
            self._parts[prefix] = plan.objective.tracker.parts()

    def _improves(self, keeper: Any, test: Callable, value: Any, reference: Any) -> bool:
        plan = self._plan()
        if np.isnan(value):  # Keras takes any first value for the best, and nothing beats NaN.
            return False
        if plan is None or reference is not keeper.best:  # As for `EarlyStopping`'s baseline.
            return test(value, reference)
        now, best = self._score(plan, keeper.monitor, float(value)), best_scores.get(keeper)
        if (
            best
            and now.parts
            and reference is not None
            and best[:2] == (now.monitor, float(reference))
        ):
            reference = best.best_as_of(now, _has_schedules(plan))
        if improves := test(value, reference):
            best_scores[keeper] = now
        return improves

    def _score(self, plan: TrainingPlan, monitor: str, value: float) -> Score:
        name, objective = monitor.removeprefix("val_"), plan.objective
        parts = self._parts.get(monitor.removesuffix(name)) or objective.tracker.parts()
        keys = {loss.name: _formula(loss) for loss in objective.losses}
        factors = {name: 1.0} if name in keys else {}
        if name == "loss":
            factors = objective.factors(plan.setup.optimizer.iterations)
        names = [name for name in factors if name in parts]
        return Score(
            monitor,
            value,
            {keys.get(name, name): parts[name] for name in names},
            {keys.get(name, name): float(factors[name]) for name in names},
        )


def _formula(loss: DistillationLoss) -> str:
    """The tracker's parts take a scheduled setting at its first step."""
    settings = {name: getattr(loss, name) for name in loss.settings if name != "weight"}
    at_first = [float(x(0)) if schedules.is_schedule(x) else x for x in settings.values()]
    return repr([loss.teacher_layer, loss.student_layer, *at_first])


def _has_schedules(plan: TrainingPlan) -> bool:
    """Whether the log of an epoch may be other than its parts times the factors at its end."""
    losses = plan.objective.losses
    weights = [plan.setup.alpha, *(loss.weight for loss in losses)]
    varying = any(schedules.is_schedule(weight) or weight == "auto" for weight in weights)
    return varying or any(loss.has_scheduled_formula for loss in losses)
