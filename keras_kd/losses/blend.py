"""The default for classes: soft targets, and the part of DIST that needs no other rows."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.types import Tap, Tensor
from keras_kd.losses.base import Weight
from keras_kd.losses.logits import LogitLoss, centred, count_of, kl_divergence, possible_classes

# Added to the variance of the probabilities, in units of their squared mean. Without it a new
# student, whose answers are nearly flat, would get an unbounded gradient.
_FLOOR = 0.1


@keras.saving.register_keras_serializable("keras_kd")
class Blend(LogitLoss):
    """`T * (KL(p || q) + b * (1 - r))`, with r the correlation of p and q over the classes.

    The first part is `SoftTarget`'s, and keeps the student's confidence near the teacher's. The
    second, from `DIST`, asks only for the same pattern, which a small student can follow better.
    It is computed as half the mean squared difference of p's and q's z-scores, with a floor under
    their variances. With two classes or sigmoid labels there is no pattern, and it is left out.

    The factor is T, not T^2, which keeps the gradient near the label loss's in size: a learning
    rate that suits the student alone suits this loss too.

    Args:
        temperature: T.
        correlation_weight: b. Both may be Keras schedules.
        output, head, standardize, classes, weight, name: See `LogitLoss`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student, kd.losses.Blend(temperature=2.0))
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*LogitLoss.settings, "temperature", "correlation_weight")

    def __init__(
        self,
        temperature: schedules.Schedulable = 4.0,
        correlation_weight: schedules.Schedulable = 2.0,
        *,
        output: Tap | tuple[Tap, Tap] = None,
        head: str | None = None,
        standardize: bool = False,
        classes: Sequence[int] | None = None,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            output=output,
            head=head,
            standardize=standardize,
            classes=classes,
            weight=weight,
            name=name,
            **kwargs,
        )
        self.temperature = schedules.check_temperature(temperature)
        self.correlation_weight = schedules.check_weight("correlation_weight", correlation_weight)

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        temperature = schedules.value_at(self.temperature, step)
        log_p, log_q = (ops.log_softmax(logits / temperature) for logits in (teacher, student))
        values = kl_divergence(log_p, log_q)
        if teacher.shape[-1] != 2:
            kept = possible_classes(teacher)
            count = count_of(kept)
            gaps = ops.square(_z_scores(log_p, kept, count) - _z_scores(log_q, kept, count))
            mismatch = ops.where(count > 2, ops.sum(gaps, -1, keepdims=True) / (2 * count), 0.0)
            values += schedules.value_at(self.correlation_weight, step) * mismatch[..., 0]
        return temperature * values


def _z_scores(log_p: Tensor, kept: Tensor, count: Tensor) -> Tensor:
    excess = centred(ops.exp(log_p) * count, kept)
    return excess * ops.rsqrt(ops.sum(ops.square(excess), axis=-1, keepdims=True) / count + _FLOOR)
