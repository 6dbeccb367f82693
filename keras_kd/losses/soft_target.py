"""Hinton, Vinyals and Dean 2015, "Distilling the Knowledge in a Neural Network"."""

from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.checks import check_count
from keras_kd.common.types import Tap, Tensor, Tree
from keras_kd.losses.base import Weight
from keras_kd.losses.logits import LogitLoss, centred, kl_divergence


@keras.saving.register_keras_serializable("keras_kd")
class SoftTarget(LogitLoss):
    """`T^2 * KL(p || q)`, with p and q the teacher's and the student's softmax at temperature T.

    Args:
        temperature: T, a number or a Keras schedule.
        top_k: Keep only the teacher's k largest logits, and give its other classes no
            probability. This changes the loss; it lets very wide outputs fit in the cache.
        output, head, standardize, weight, name: See `LogitLoss`.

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
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            output=output, head=head, standardize=standardize, weight=weight, name=name, **kwargs
        )
        self.temperature = schedules.check_temperature(temperature)
        self.top_k = None if top_k is None else check_count("top_k", top_k)

    def summarize(self, teacher: Tensor) -> Tree:
        if self.top_k is None or self.top_k >= teacher.shape[-1]:
            return teacher
        logits, classes = ops.top_k(self.standardized(teacher), self.top_k)
        return {"logits": logits, "classes": classes}

    def call(
        self, student: Tensor, summary: Tree, step: Tensor = 0, head: str | None = None
    ) -> Tensor:
        if not isinstance(summary, dict):
            return super().call(student, summary, step, head)
        if (self.head or head) == "sigmoid":
            raise ValueError(
                f"`top_k` of '{self.name}' needs classes that share one softmax, but this output "
                "has independent sigmoid labels."
            )
        return self.compare(self.standardized(student), summary["logits"], step, summary["classes"])

    def compare(
        self, student: Tensor, teacher: Tensor, step: Tensor, classes: Tensor | None = None
    ) -> Tensor:
        temperature = schedules.value_at(self.temperature, step)
        log_p = ops.log_softmax(teacher / temperature)
        log_q = ops.log_softmax(student / temperature)
        if classes is not None:
            log_q = ops.take_along_axis(log_q, classes, axis=-1)
        return temperature**2 * kl_divergence(log_p, log_q)


@keras.saving.register_keras_serializable("keras_kd")
class LogitMatching(LogitLoss):
    """Half the mean squared difference of the centred logits: `SoftTarget`'s limit as T grows.

    Args:
        output, head, standardize, weight, name: See `LogitLoss`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student, kd.losses.LogitMatching())
    distiller.compile("adam")
    distiller.fit(x)
    ```
    """

    temperature = None  # Infinite.

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        return ops.mean(ops.square(centred(student - teacher)), axis=-1) / 2
