"""Zagoruyko and Komodakis 2017, "Paying More Attention to Attention"."""

import keras
from keras import ops

from keras_kd.common.types import Tensor
from keras_kd.losses import maps
from keras_kd.losses.base import DistillationLoss


@keras.saving.register_keras_serializable("keras_kd")
class AttentionTransfer(DistillationLoss):
    """The mean squared difference of the models' attention maps, for each example.

    An attention map is the mean of the squared channels, scaled to length 1. The student's is
    resized to the teacher's. The paper's weight is 1000, at the end of every stage.

    Args:
        teacher_layer: The teacher's tap, with at least one axis of positions.
        student_layer: The student's tap.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    losses = [kd.losses.Blend(), kd.losses.AttentionTransfer("stage2", "stage2", weight="auto")]
    distiller = kd.Distiller(teacher, student, losses)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    def summarize(self, teacher: Tensor) -> Tensor:
        maps.check_positions(self.name, teacher.shape)
        return _energy(teacher)

    def call(self, student: Tensor, summary: Tensor, mask: Tensor | None = None) -> Tensor:
        maps.check_ranks(self.name, summary.shape, student.shape)
        energies = maps.resize(_energy(student), maps.sizes_of(summary)), summary
        ours, theirs = (maps.unit_vectors(maps.flatten_positions(x), axis=1) for x in energies)
        error = ops.mean(ops.square(ours - theirs), axis=(1, 2))
        return ops.divide_no_nan(error, maps.filled_share(mask))


def _energy(feature: Tensor) -> Tensor:
    return ops.mean(ops.square(feature), axis=-1, keepdims=True)
