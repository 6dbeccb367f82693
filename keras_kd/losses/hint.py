"""Romero et al. 2015, "FitNets: Hints for Thin Deep Nets"."""

from typing import Any

import keras
from keras import ops

from keras_kd.common.checks import check_choice
from keras_kd.common.types import Tap, Tensor
from keras_kd.losses import maps
from keras_kd.losses.adapted import AdaptedLoss
from keras_kd.losses.base import Weight


@keras.saving.register_keras_serializable("keras_kd")
class Hint(AdaptedLoss):
    """The distance between the student's feature and the teacher's, at each position.

    Of two maps of unequal size the larger is average-pooled, and a student's of another width goes
    through a trained linear adapter. With no taps it compares the outputs, which suits
    regression and embeddings. At the default alpha, `weight=100 / 9` gives it the usual balance
    with the labels.

    Args:
        teacher_layer: The teacher's tap. `None` is its output.
        student_layer: The student's tap. `None` is its output.
        distance: `"mse"`, the mean squared difference, or `"cosine"`, 1 minus the similarity.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    losses = [kd.losses.Blend(), kd.losses.Hint("stage3", "stage3", weight="auto")]
    distiller = kd.Distiller(teacher, student, losses)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*AdaptedLoss.settings, "distance")

    def __init__(
        self,
        teacher_layer: Tap = None,
        student_layer: Tap = None,
        distance: str = "mse",
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(teacher_layer, student_layer, weight=weight, name=name, **kwargs)
        self.distance = check_choice("distance", distance, ("mse", "cosine"))

    def call(self, student: Tensor, summary: Tensor) -> Tensor:
        student, summary = self.adapt(student, summary)
        if self.distance == "cosine":
            return 1 - ops.sum(maps.unit_vectors(student, -1) * maps.unit_vectors(summary, -1), -1)
        return ops.mean(ops.square(student - summary), axis=-1)
