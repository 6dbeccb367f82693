"""Hinton, Vinyals and Dean 2015, "Distilling the Knowledge in a Neural Network"."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.checks import check_count
from keras_kd.common.types import Tap, Tensor, Tree
from keras_kd.losses.base import Weight
from keras_kd.losses.logits import (
    IMPOSSIBLE,
    LogitLoss,
    centred,
    count_of,
    kl_divergence,
    possible_classes,
)


@keras.saving.register_keras_serializable("keras_kd")
class SoftTarget(LogitLoss):
    """`T^2 * KL(p || q)`, with p and q the teacher's and the student's softmax at temperature T.

    Args:
        temperature: T, a number or a Keras schedule.
        top_k: Compare the teacher's k likeliest classes one by one, and all the others as one
            more class. With a constant temperature, very wide outputs then fit in the cache.
        output, head, standardize, classes, weight, name: See `LogitLoss`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student, kd.losses.SoftTarget(temperature=4.0))
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*LogitLoss.settings, "temperature", "top_k")

    def __init__(
        self,
        temperature: schedules.Schedulable = 4.0,
        *,
        top_k: int | None = None,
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
        log_q = _merged(self._log_softmax(student, temperature), top["classes"])
        return temperature**2 * kl_divergence(top["log_p"], log_q)

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        temperature = schedules.value_at(self.temperature, step)
        log_p, log_q = (ops.log_softmax(logits / temperature) for logits in (teacher, student))
        return temperature**2 * kl_divergence(log_p, log_q)

    def _merges(self, logits: Tensor) -> bool:
        """A rest of one class would give the whole loss again."""
        return self.top_k is not None and self.top_k < logits.shape[-1] - 1

    def _log_softmax(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return ops.log_softmax(self.standardized(logits, possible_classes(logits)) / temperature)

    def _top(self, teacher: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        _, classes = ops.top_k(teacher, self.top_k)
        log_p = _merged(self._log_softmax(teacher, temperature), classes)
        return {"log_p": log_p, "classes": classes}


def _merged(log_p: Tensor, classes: Tensor) -> Tensor:
    """The log-probabilities of `classes`, and last that of all the others together."""
    rows, columns = (ops.reshape(x, (-1, x.shape[-1])) for x in (log_p, classes))
    numbers = ops.arange(ops.shape(rows)[0], dtype=columns.dtype)[:, None] + ops.zeros_like(columns)
    places = ops.reshape(ops.stack([numbers, columns], axis=-1), (-1, 2))
    # Adding the others up is exact where one minus the top classes' sum would round to 0.
    others = ops.scatter_update(
        rows, places, ops.full(ops.shape(places)[:1], IMPOSSIBLE, "float32")
    )
    rest = ops.reshape(ops.logsumexp(others, axis=-1), (*ops.shape(log_p)[:-1], 1))
    return ops.concatenate([ops.take_along_axis(log_p, classes, axis=-1), rest], axis=-1)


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
