"""What the Distiller needs to know about the user's callbacks, and to tell them."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
from keras import tree
from keras.callbacks import Callback, CallbackList

from keras_kd import distribute
from keras_kd.losses.default import NextTokens, RawOutputs
from keras_kd.training.best_epochs import EpochJudge
from keras_kd.training.plan import TrainingPlan
from keras_kd.training.setup import Setup

_BATCH_HOOKS = [f"on_{x}batch_{y}" for x in ("", "train_", "test_") for y in ("begin", "end")]
_STOCK_HOOKS = {
    getattr(kind, name)
    for kind in vars(keras.callbacks).values()
    if isinstance(kind, type) and issubclass(kind, Callback)
    for name in _BATCH_HOOKS
}


@contextlib.contextmanager
def for_fit(
    given: Any, setup: Setup, plan: Callable[[], TrainingPlan | None], model: keras.Model
) -> Iterator[Any]:
    """Yields the callbacks as this worker's `fit` should get them, in the form that they had."""
    callbacks = _listed(given)
    _set_monitor_modes(callbacks, [loss.name for loss in setup.losses])
    judge = EpochJudge(plan, callbacks)
    prepared = [judge, *distribute.worker_callbacks(setup.strategy, callbacks)]
    if isinstance(given, CallbackList):  # Keras takes that as it is, and does not set its model.
        twin = copy.copy(given)
        twin.callbacks, prepared = prepared, twin
        twin.set_model(model)
    with judge.in_charge():
        yield prepared


def any_run_between_steps(given: Any) -> bool:
    """Whether there is a batch hook that Keras did not write, which could change the teacher."""
    hooks = [getattr(callback, name) for callback in _listed(given) for name in _BATCH_HOOKS]
    return not all(getattr(hook, "__func__", None) in _STOCK_HOOKS for hook in hooks)


def any_restores(given: Any) -> bool:
    return any(isinstance(x, keras.callbacks.BackupAndRestore) for x in _listed(given))


def _listed(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, CallbackList):
        return callbacks.callbacks
    return tree.flatten(callbacks) if callbacks else []


def _set_monitor_modes(callbacks: Sequence[Callback], terms: Collection[str]) -> None:
    """Keras can guess only for `loss` and compiled metrics whether more is better."""
    modes = dict.fromkeys(["student_loss", RawOutputs.NAME, NextTokens.NAME, *terms], "min") | {
        "agreement": "max"
    }
    for callback in callbacks:
        if getattr(callback, "mode", None) == "auto":
            key = str(getattr(callback, "monitor", "")).removeprefix("val_")
            callback.mode = modes.get(key, "auto")
