"""What the Distiller needs to know about the user's callbacks, and to tell them."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from keras import Model, tree
from keras.callbacks import Callback, CallbackList

_BATCH_HOOKS = [f"on_{x}batch_{y}" for x in ("", "train_", "test_") for y in ("begin", "end")]


def listed(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, CallbackList):
        return callbacks.callbacks
    return tree.flatten(callbacks) if callbacks else []


def in_place_of(given: Any, callbacks: list[Callback], model: Model) -> Any:
    """`callbacks` in the form of `given`. Keras takes a `CallbackList` as it is, unprepared."""
    if not isinstance(given, CallbackList):
        return callbacks
    twin = copy.copy(given)
    twin.callbacks = callbacks
    twin.set_model(model)
    return twin


def any_run_between_steps(callbacks: Sequence[Callback]) -> bool:
    """Whether there is a batch hook that Keras did not write, which could change the teacher."""
    hooks = [getattr(callback, name) for callback in callbacks for name in _BATCH_HOOKS]
    return not all(getattr(hook, "__module__", "").startswith("keras.") for hook in hooks)


def set_monitor_modes(callbacks: Sequence[Callback], terms: Collection[str]) -> None:
    """Keras can guess only for `loss` and compiled metrics whether more is better."""
    modes = dict.fromkeys(["student_loss", *terms], "min") | {"agreement": "max"}
    for callback in callbacks:
        if getattr(callback, "mode", None) == "auto":
            key = str(getattr(callback, "monitor", "")).removeprefix("val_")
            callback.mode = modes.get(key, "auto")
