"""Zagoruyko and Komodakis 2017, "Paying More Attention to Attention"."""

import keras
from keras import ops

from keras_kd.common.types import Tensor, Tree
from keras_kd.losses import maps
from keras_kd.losses.summarized import SummarizedMapLoss


@keras.saving.register_keras_serializable("keras_kd")
class AttentionTransfer(SummarizedMapLoss):
    """The mean squared difference of the models' attention maps, for each example.

    An attention map is the mean of the squared channels, scaled to length 1. The larger of the
    two features is average-pooled first. The paper taps the end of every stage; at the default
    alpha, `weight=1000 / 9` gives its balance with the labels.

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

    def digest(self, teacher: Tensor) -> Tensor:
        return _energy(teacher)

    def call(self, student: Tensor, summary: Tree, mask: Tensor | None = None) -> Tensor:
        student, energy = self.at_one_size(student, summary)
        energies = _energy(student), energy
        ours, theirs = (maps.unit_vectors(maps.flatten_positions(x), axis=1) for x in energies)
        error = ops.mean(ops.square(ours - theirs), axis=(1, 2))
        return ops.divide_no_nan(error, maps.filled_share(mask))


def _energy(feature: Tensor) -> Tensor:
    return ops.mean(ops.square(feature), axis=-1, keepdims=True)
