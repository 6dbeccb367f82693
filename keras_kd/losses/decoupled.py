"""Zhao et al. 2022, "Decoupled Knowledge Distillation"."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.types import Tap, Tensor
from keras_kd.losses.base import Weight
from keras_kd.losses.logits import IMPOSSIBLE, LogitLoss, kl_divergence, mean_over_labels


@keras.saving.register_keras_serializable("keras_kd")
class Decoupled(LogitLoss):
    """`T^2 * (a * KL(the target against the rest) + b * KL(among the other classes))`.

    Soft targets weigh the second part by the teacher's doubt, which hides it where the teacher
    is sure. The target is the label, if a `loss` is compiled for this output, and otherwise the
    teacher's top class. With two classes or sigmoid labels only the first part is left.

    Args:
        temperature: T.
        target_weight: a.
        non_target_weight: b. The paper uses 2 to 8, more for a surer teacher, with a warm-up.
            All three may be Keras schedules.
        output, head, standardize, classes, weight, name: See `LogitLoss`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student, kd.losses.Decoupled(non_target_weight=8.0))
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*LogitLoss.settings, "temperature", "target_weight", "non_target_weight")

    def __init__(
        self,
        temperature: schedules.Schedulable = 4.0,
        target_weight: schedules.Schedulable = 1.0,
        non_target_weight: schedules.Schedulable = 2.0,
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
        self.target_weight = schedules.check_weight("target_weight", target_weight)
        self.non_target_weight = schedules.check_weight("non_target_weight", non_target_weight)

    def call(
        self,
        student: Tensor,
        summary: Tensor,
        step: Tensor = 0,
        head: str | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        logits = self.class_logits(student, summary, head)
        labels = labels if logits[0].shape[-1] > 2 else None
        return mean_over_labels(self.compare(*logits, step, labels), student)

    def compare(
        self, student: Tensor, teacher: Tensor, step: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        temperature, a, b = (
            schedules.value_at(setting, step)
            for setting in (self.temperature, self.target_weight, self.non_target_weight)
        )
        classes, target = teacher.shape[-1], ops.argmax(teacher, axis=-1)
        if labels is not None:  # Those out of range stand for "ignore".
            target = ops.where((labels >= 0) & (labels < classes), labels, target)
        is_target = ops.equal(ops.expand_dims(target, -1), ops.arange(classes))
        p_binary, p_others = _split(teacher / temperature, is_target)
        q_binary, q_others = _split(student / temperature, is_target)
        parts = a * kl_divergence(p_binary, q_binary) + b * kl_divergence(p_others, q_others)
        return temperature**2 * parts


def _split(logits: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities of (the target, the rest), and those among the rest."""
    logits = ops.maximum(logits, IMPOSSIBLE)
    target = ops.sum(ops.where(is_target, logits, 0.0), axis=-1)
    others = ops.where(is_target, 2 * IMPOSSIBLE, logits)
    binary = ops.stack([target, ops.logsumexp(others, axis=-1)], axis=-1)
    return ops.log_softmax(binary), ops.log_softmax(others)
