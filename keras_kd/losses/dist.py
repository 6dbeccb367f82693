"""Huang et al. 2022, "Knowledge Distillation from A Stronger Teacher"."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.types import Tap, Tensor
from keras_kd.losses import maps
from keras_kd.losses.base import Weight
from keras_kd.losses.logits import LogitLoss, centred, count_of, possible_classes


@keras.saving.register_keras_serializable("keras_kd")
class DIST(LogitLoss):
    """`T^2 * (b * (1 - r over the classes) + g * (1 - r over the batch))`.

    r is Pearson's correlation of the two models' probabilities at temperature T. The first part
    has one for each example or position. The second has one for each class, and their mean
    counts for every example. With two classes only the second part teaches anything.

    Args:
        temperature: T.
        inter_class_weight: b.
        intra_class_weight: g. All three may be Keras schedules.
        output, head, standardize, classes, weight, name: See `LogitLoss`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student, kd.losses.DIST())
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*LogitLoss.settings, "temperature", "inter_class_weight", "intra_class_weight")
    compares_rows = True

    def __init__(
        self,
        temperature: schedules.Schedulable = 4.0,
        inter_class_weight: schedules.Schedulable = 2.0,
        intra_class_weight: schedules.Schedulable = 2.0,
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
        self.inter_class_weight = schedules.check_weight("inter_class_weight", inter_class_weight)
        self.intra_class_weight = schedules.check_weight("intra_class_weight", intra_class_weight)

    def call(
        self,
        student: Tensor,
        summary: Tensor,
        step: Tensor = 0,
        head: str | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        temperature, b, g = (
            schedules.value_at(setting, step)
            for setting in (self.temperature, self.inter_class_weight, self.intra_class_weight)
        )
        logits = self.class_logits(student, summary, head)
        (q, p), kept = (ops.softmax(x / temperature) for x in logits), possible_classes(logits[1])
        if len(q.shape) > len(student.shape):  # Sigmoid labels take the place of the classes.
            q, p, kept = (
                x[..., 0, :] if student.shape[-1] == 1 else x[..., 1] for x in (q, p, kept)
            )
        inter = _cosine(centred(q, kept), centred(p, kept), axis=-1)
        rows = ops.ones_like(inter) if mask is None else ops.cast(mask, "float32")
        intra = _cosine(_centred_columns(q, rows), _centred_columns(p, rows), axis=0)
        columns = ops.any(ops.reshape(kept & (rows[..., None] > 0), (-1, q.shape[-1])), axis=0)
        return temperature**2 * (b * (1 - inter) + g * (1 - ops.sum(intra / count_of(columns))))


def _centred_columns(probabilities: Tensor, keep: Tensor) -> Tensor:
    """(..., classes) -> (rows, classes), with zeros in the rows that are not kept."""
    keep = ops.reshape(keep, (-1, 1))
    rows = ops.reshape(probabilities, (-1, probabilities.shape[-1]))
    return keep * (rows - ops.divide_no_nan(ops.sum(keep * rows, axis=0), ops.sum(keep)))


def _cosine(first: Tensor, second: Tensor, axis: int) -> Tensor:
    return ops.sum(maps.unit_vectors(first, axis) * maps.unit_vectors(second, axis), axis=axis)
