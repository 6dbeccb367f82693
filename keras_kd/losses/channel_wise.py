"""Shu et al. 2021, "Channel-wise Knowledge Distillation for Dense Prediction"."""

from typing import Any

import keras
from keras import ops

from keras_kd.common import schedules
from keras_kd.common.types import Tap, Tensor
from keras_kd.losses import maps
from keras_kd.losses.adapted import AdaptedLoss
from keras_kd.losses.base import Weight
from keras_kd.losses.logits import IMPOSSIBLE, kl_divergence


@keras.saving.register_keras_serializable("keras_kd")
class ChannelWise(AdaptedLoss):
    """`T^2 * KL` of each channel's softmax over the positions, averaged over the channels.

    It is made for segmentation and detection. The maps are pooled and adapted as in `Hint`.

    Args:
        teacher_layer: The teacher's tap, with at least one axis of positions. `None` is its output.
        student_layer: The student's tap.
        temperature: T, a number or a Keras schedule.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    losses = [kd.losses.Blend(), kd.losses.ChannelWise("stage2", "stage2", weight="auto")]
    distiller = kd.Distiller(teacher, student, losses)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*AdaptedLoss.settings, "temperature")

    def __init__(
        self,
        teacher_layer: Tap = None,
        student_layer: Tap = None,
        temperature: schedules.Schedulable = 4.0,
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(teacher_layer, student_layer, weight=weight, name=name, **kwargs)
        self.temperature = schedules.check_temperature(temperature)

    def call(
        self, student: Tensor, summary: Tensor, step: Tensor = 0, mask: Tensor | None = None
    ) -> Tensor:
        maps.check_positions(self.name, summary.shape)
        temperature = schedules.value_at(self.temperature, step)
        student, summary = self.adapt(student, summary)

        def log_distributions(feature: Tensor) -> Tensor:
            if mask is not None:
                kept = maps.resample_weights(mask, summary[..., 0])[..., None]
                feature = ops.where(kept > 0, feature, IMPOSSIBLE)
            return ops.log_softmax(
                ops.swapaxes(maps.flatten_positions(feature), 1, 2) / temperature
            )

        log_p, log_q = log_distributions(summary), log_distributions(student)
        return temperature**2 * ops.mean(kl_divergence(log_p, log_q), axis=-1)
