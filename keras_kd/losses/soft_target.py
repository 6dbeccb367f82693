"""Hinton, Vinyals and Dean 2015, "Distilling the Knowledge in a Neural Network"."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.checks import check_choice, check_count
from keras_kd.common.types import Tap, Tensor, Tree
from keras_kd.losses.base import Weight
from keras_kd.losses.logits import (
    IMPOSSIBLE,
    LogitLoss,
    centred,
    count_of,
    kl_divergence,
    possible_classes,
    softmax_divergence,
)

_RULED_OUT, _UNLIKELY = -400.0, -50.0  # Log-probabilities.


@keras.saving.register_keras_serializable("keras_kd")
class SoftTarget(LogitLoss):
    """`T^2 * KL(p || q)`, with p and q the teacher's and the student's softmax at temperature T.

    Args:
        temperature: T, a number or a Keras schedule.
        top_k: Compare the teacher's k likeliest classes one by one, and all the others as one
            more class. With a constant temperature, very wide outputs then fit in the cache.
        divergence: `"forward"` as above; `"reverse"` for `KL(q || p)`, with which a small student
            keeps to the teacher's likeliest answers; or `"js"` for the mean of both models' KL
            to `(p + q) / 2` (Agarwal et al. 2024, "On-Policy Distillation of Language Models").
        output, head, standardize, classes, weight, name: See `LogitLoss`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student, kd.losses.SoftTarget(temperature=4.0))
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*LogitLoss.settings, "temperature", "top_k", "divergence")

    def __init__(
        self,
        temperature: schedules.Schedulable = 4.0,
        *,
        top_k: int | None = None,
        divergence: str = "forward",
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
        self.top_k = None if top_k is None else check_count("top_k", top_k)
        self.divergence = check_choice("divergence", divergence, ("forward", "reverse", "js"))

    def summarize(self, teacher: Tensor) -> Tree:
        teacher = super().summarize(teacher)
        # The probability of the other classes depends on the temperature.
        if self._merges(teacher) and not schedules.is_schedule(self.temperature):
            return self._top(teacher, self.temperature)
        return teacher

    def call(
        self, student: Tensor, summary: Tree, step: Tensor = 0, head: str | None = None
    ) -> Tensor:
        if not self._merges(student):
            return super().call(student, summary, step, head)
        if (self.head or head) == "sigmoid":
            raise ValueError(
                f"`top_k` of '{self.name}' needs classes that share one softmax, but this output "
                "has independent sigmoid labels."
            )
        temperature = schedules.value_at(self.temperature, step)
        top = summary if isinstance(summary, dict) else self._top(summary, temperature)
        log_q = _merged(self._scaled(student, temperature), top["classes"])
        return temperature**2 * self._between(top["log_p"], log_q)

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        temperature = schedules.value_at(self.temperature, step)
        return temperature**2 * self._between(teacher / temperature, student / temperature)

    def _between(self, teacher: Tensor, student: Tensor) -> Tensor:
        if self.divergence == "forward":
            return softmax_divergence(teacher, student)
        log_p, log_q = ops.log_softmax(teacher), ops.log_softmax(student)
        if self.divergence == "reverse":
            # What the student gives a class that the teacher rules out would count infinitely.
            return kl_divergence(log_q, ops.where(log_p < _RULED_OUT, _UNLIKELY, log_p))
        log_p, log_q = (ops.maximum(x, _RULED_OUT) for x in (log_p, log_q))
        log_m = ops.logaddexp(log_p, log_q) - math.log(2)
        return (kl_divergence(log_p, log_m) + kl_divergence(log_q, log_m)) / 2

    def _merges(self, logits: Tensor) -> bool:
        """A rest of one class would give the whole loss again."""
        return self.top_k is not None and self.top_k < logits.shape[-1] - 1

    def _scaled(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return self.standardized(logits, possible_classes(logits)) / temperature

    def _top(self, teacher: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        _, classes = ops.top_k(teacher, self.top_k)
        log_p = _merged(self._scaled(teacher, temperature), classes)
        return {"log_p": log_p, "classes": classes}


def _merged(logits: Tensor, classes: Tensor) -> Tensor:
    """The log-probabilities of `classes`, and last that of all the others together."""
    rows, columns = (ops.reshape(x, (-1, x.shape[-1])) for x in (logits, classes))
    numbers = ops.arange(ops.shape(rows)[0], dtype=columns.dtype)[:, None] + ops.zeros_like(columns)
    places = ops.reshape(ops.stack([numbers, columns], axis=-1), (-1, 2))
    # Adding the others up is exact where one minus the top classes' sum would round to 0.
    ruled_out = ops.full(ops.shape(places)[:1], IMPOSSIBLE, "float32")
    others = ops.scatter_update(rows, places, ruled_out)
    rest = ops.reshape(ops.logsumexp(others, axis=-1), (*ops.shape(logits)[:-1], 1))
    top = ops.take_along_axis(logits, classes, axis=-1)
    return ops.log_softmax(ops.concatenate([top, rest], axis=-1))


@keras.saving.register_keras_serializable("keras_kd")
class LogitMatching(LogitLoss):
    """Half the mean squared difference of the centred logits: `SoftTarget`'s limit as T grows.

    Args:
        output, head, standardize, classes, weight, name: See `LogitLoss`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student, kd.losses.LogitMatching())
    distiller.compile("adam")
    distiller.fit(x)
    ```
    """

    temperature = None  # Infinite.

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        kept = possible_classes(teacher)
        gaps = centred(student, kept) - centred(teacher, kept)
        return ops.sum(ops.square(gaps) / count_of(kept), axis=-1) / 2
