"""What the Distiller needs to know about the user's callbacks, and to tell them."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import keras
from keras import tree
from keras.callbacks import Callback, CallbackList

from keras_kd import distribute
from keras_kd.training.best_epochs import FormulaWatch
from keras_kd.training.setup import Setup

_BATCH_HOOKS = [f"on_{x}batch_{y}" for x in ("", "train_", "test_") for y in ("begin", "end")]
_STOCK_HOOKS = {
    getattr(kind, name)
    for kind in vars(keras.callbacks).values()
    if isinstance(kind, type) and issubclass(kind, Callback)
    for name in _BATCH_HOOKS
}


def for_fit(given: Any, setup: Setup, watch: FormulaWatch, model: keras.Model) -> Any:
    """The callbacks as this worker's `fit` should get them, in the form in which they came."""
    callbacks = _listed(given)
    _set_monitor_modes(callbacks, [loss.name for loss in setup.losses])
    own = distribute.worker_callbacks(setup.strategy, callbacks)
    callbacks = [watch.callback(setup, callbacks), *own]
    if not isinstance(given, CallbackList):
        return callbacks
    twin = copy.copy(given)  # Keras takes a `CallbackList` as it is, and does not set its model.
    twin.callbacks = callbacks
    twin.set_model(model)
    return twin


def any_run_between_steps(given: Any) -> bool:
    """Whether there is a batch hook that Keras did not write, which could change the teacher."""
    hooks = [getattr(callback, name) for callback in _listed(given) for name in _BATCH_HOOKS]
    return not all(getattr(hook, "__func__", None) in _STOCK_HOOKS for hook in hooks)


def _listed(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, CallbackList):
        return callbacks.callbacks
    return tree.flatten(callbacks) if callbacks else []


def _set_monitor_modes(callbacks: Sequence[Callback], terms: Collection[str]) -> None:
    """Keras can guess only for `loss` and compiled metrics whether more is better."""
    modes = dict.fromkeys(["student_loss", *terms], "min") | {"agreement": "max"}
    for callback in callbacks:
        if getattr(callback, "mode", None) == "auto":
            key = str(getattr(callback, "monitor", "")).removeprefix("val_")
            callback.mode = modes.get(key, "auto")
