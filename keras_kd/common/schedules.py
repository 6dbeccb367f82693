"""Settings that take a number or a Keras schedule."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeGuard

from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_kd.common.types import Tensor

type Schedulable = float | LearningRateSchedule


def check(name: str, value: Any, allowed: str, accepts: Callable[[float], bool]) -> Schedulable:
    """Returns `value` as a float or a schedule, or raises an error that names the argument."""
    if is_schedule(value):
        number = float(value(0))
    else:
        number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (math.isfinite(number) and accepts(number)):
        raise ValueError(
            f"`{name}` must be a number {allowed}, or a Keras schedule of such numbers. "
            f"Received: {name}={value!r}"
        )
    return value if is_schedule(value) else number


def check_temperature(value: Any) -> Schedulable:
    return check("temperature", value, "above 0", lambda t: t > 0)


def check_alpha(value: Any) -> Schedulable:
    return check("student_loss_weight", value, "from 0 to 1", lambda alpha: 0 <= alpha <= 1)


def check_weight(name: str, value: Any, allowed: str = "of at least 0") -> Schedulable:
    return check(name, value, allowed, lambda w: w >= 0)


def is_schedule(value: Any) -> TypeGuard[LearningRateSchedule]:
    return isinstance(value, LearningRateSchedule)


def value_at(value: Schedulable, step: Tensor) -> Tensor:
    """The setting's value after `step` optimizer updates."""
    return ops.cast(value(step), "float32") if is_schedule(value) else value
