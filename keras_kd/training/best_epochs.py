"""Keep Keras's callbacks from comparing losses that different weights or temperatures made."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras.callbacks import Callback, EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

from keras_kd.common import schedules
from keras_kd.training.setup import Setup

_BEST_KEEPERS = (EarlyStopping, ModelCheckpoint, ReduceLROnPlateau)


class FormulaWatch:
    """Makes callbacks seek their best anew when the formula of the log that they monitor changes.

    A weight that warms up raises the loss, so the first epoch would otherwise stay the best.
    """

    def __init__(self) -> None:
        self._last: dict[str, Any] = {}  # Outlasts a `fit`, as a checkpoint's best does.

    def callback(self, setup: Setup, others: Sequence[Callback]) -> Callback:
        """The callback that must run before `others`."""
        keepers = [callback for callback in others if isinstance(callback, _BEST_KEEPERS)]
        at_begin: dict[str, list] = {}

        def on_epoch_end(epoch: int, logs: Mapping[str, float]) -> None:
            now = self._formulas(setup)
            # A training log spans the epoch, while a validation log is of its end.
            formulas: dict[str, Any] = {key: (at_begin[key], now[key]) for key in now}
            formulas |= {f"val_{key}": now[key] for key in now if f"val_{key}" in logs}
            changed = [key for key, x in formulas.items() if self._last.get(key, x) != x]
            self._last |= formulas
            for keeper in keepers:
                if keeper.monitor in changed:
                    keeper.best = math.inf  # Not `None`, which even NaN would beat.

        return keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: at_begin.update(self._formulas(setup)),
            on_epoch_end=on_epoch_end,
        )

    def _formulas(self, setup: Setup) -> dict[str, list]:
        """For `loss` and for each term, the present values of the settings that it depends on."""

        def now(setting: Any) -> Any:
            step = setup.optimizer.iterations
            return float(setting(step)) if schedules.is_schedule(setting) else setting

        losses = setup.losses
        terms = {
            loss.name: [now(getattr(loss, name)) for name in loss.settings if name != "weight"]
            for loss in losses
        }
        weights = [now(setup.alpha), *(now(loss.weight) for loss in losses)]
        return terms | {"loss": [terms, weights, setup.auto_weights.values]}
