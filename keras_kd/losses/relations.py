"""Losses on how the examples of a batch lie relative to each other."""

from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.types import Tap, Tensor
from keras_kd.losses import maps
from keras_kd.losses.base import DistillationLoss, Weight

_ROUNDING = 1e-6  # Of a squared distance, as a share of the two squared norms.


@keras.saving.register_keras_serializable("keras_kd")
class Relational(DistillationLoss):
    """Huber losses on the examples' distances and on the angles between them.

    From Park et al. 2019, "Relational Knowledge Distillation". Each example's feature is
    flattened. Distances are divided by their mean, and angles are compared by their cosines.
    At the default alpha, `weight=25 / 9` gives the paper's balance with the labels. The angles take
    memory in proportion to the cube of the batch size, which is limited to 512.

    Args:
        teacher_layer: The teacher's tap, usually its last hidden vector.
        student_layer: The student's tap, of any shape.
        angle_weight: Of the angles, relative to the distances. 0 lifts the limit.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    losses = [kd.losses.Blend(), kd.losses.Relational("pooled", "pooled", weight="auto")]
    distiller = kd.Distiller(teacher, student, losses)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*DistillationLoss.settings, "angle_weight")
    compares_rows = True

    def __init__(
        self,
        teacher_layer: Tap = None,
        student_layer: Tap = None,
        angle_weight: schedules.Schedulable = 2.0,
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(teacher_layer, student_layer, weight=weight, name=name, **kwargs)
        self.angle_weight = schedules.check_weight("angle_weight", angle_weight)

    def check_batch_size(self, rows: int) -> None:
        if rows > 512 and self.angle_weight != 0:
            raise ValueError(
                f"Loss '{self.name}' compares every triple of examples, so a batch may have 512. "
                f"Use smaller batches, or `angle_weight=0`. Received: a batch of {rows}"
            )

    def call(
        self, student: Tensor, summary: Tensor, step: Tensor = 0, mask: Tensor | None = None
    ) -> Tensor:
        keep = _kept_rows(student, mask)
        count = ops.maximum(ops.sum(keep), 1.0)
        ours, theirs = (_distances(x, keep, count) for x in (student, summary))
        values = ops.sum(_huber(ours - theirs), axis=1) / count
        if self.angle_weight == 0:
            return values
        angles = ops.sum(_huber(_cosines(ours) - _cosines(theirs)), axis=(1, 2)) / count**2
        return values + schedules.value_at(self.angle_weight, step) * angles


@keras.saving.register_keras_serializable("keras_kd")
class SimilarityPreserving(DistillationLoss):
    """The mean squared difference of the models' batch x batch matrices of dot products.

    From Tung and Mori 2019, "Similarity-Preserving Knowledge Distillation". Each example's
    feature is flattened, and each row of a matrix is scaled to length 1. The paper taps the end
    of the last stage; at the default alpha, `weight=3000 / 9` gives its balance with the labels.

    Args:
        teacher_layer: The teacher's tap.
        student_layer: The student's tap, of any shape.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    losses = [kd.losses.Blend(), kd.losses.SimilarityPreserving("stage3", "stage3", weight="auto")]
    distiller = kd.Distiller(teacher, student, losses)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    compares_rows = True

    def call(self, student: Tensor, summary: Tensor, mask: Tensor | None = None) -> Tensor:
        keep = _kept_rows(student, mask)
        ours, theirs = (
            maps.unit_vectors(_products(_vectors(x) * keep), axis=1) for x in (student, summary)
        )
        return ops.sum(ops.square(ours - theirs), axis=1) / ops.maximum(ops.sum(keep), 1.0)


def _vectors(feature: Tensor) -> Tensor:
    return ops.reshape(feature, (ops.shape(feature)[0], -1))


def _kept_rows(feature: Tensor, mask: Tensor | None) -> Tensor:
    """(batch, 1): 1 for each row that has anything but padding, else 0."""
    keep = ops.ones_like(feature[..., 0]) if mask is None else ops.cast(mask, "float32")
    return ops.max(_vectors(keep), axis=1, keepdims=True)


def _products(vectors: Tensor) -> Tensor:
    return ops.matmul(vectors, ops.transpose(vectors))


def _distances(feature: Tensor, keep: Tensor, count: Tensor) -> Tensor:
    """(batch, batch), over their mean; exactly 0 for equal rows and for those not kept."""
    vectors = _vectors(feature) * keep
    vectors = (vectors - ops.sum(vectors, axis=0) / count) * keep  # Less is lost to rounding.
    squares = ops.sum(ops.square(vectors), axis=1, keepdims=True)
    norms = squares + ops.transpose(squares)
    squared = (norms - 2 * _products(vectors)) * _products(keep)
    apart = squared > _ROUNDING * norms + 1e-20
    distances = ops.where(apart, ops.sqrt(ops.where(apart, squared, 1.0)), 0.0)
    return ops.divide_no_nan(distances * count * (count - 1), ops.sum(distances))


def _cosines(distances: Tensor) -> Tensor:
    """[i, j, k] is that of the angle at i between j and k, by the law of cosines."""
    squared, inverse = ops.square(distances), ops.divide_no_nan(1.0, distances)
    products = (squared[:, :, None] + squared[:, None, :] - squared) / 2
    return products * inverse[:, :, None] * inverse[:, None, :]


def _huber(difference: Tensor) -> Tensor:
    inner = ops.clip(difference, -1.0, 1.0)
    return inner * (difference - inner / 2)
