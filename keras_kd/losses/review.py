"""Chen et al. 2021, "Distilling Knowledge via Knowledge Review"."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_kd.common.types import Shape, Tap, Tensor
from keras_kd.losses import maps
from keras_kd.losses.base import DistillationLoss, Weight

_GRIDS = (4, 2, 1)


@keras.saving.register_keras_serializable("keras_kd")
class Review(DistillationLoss):
    """Fuses the student's stages from the deepest up, and compares each with the teacher's.

    A stage's term is the mean squared difference at full size and on each smaller grid of 4 x 4,
    2 x 2 and 1 x 1, each weighted half as much as the last. The stages' terms are summed. At the
    default alpha, the paper's balance with the labels runs from `weight=0.6 / 9` to
    `weight=5 / 9`, with a warm-up. Its convolutions are followed by BatchNorm; these have a bias
    instead, so that an example's term does not depend on the others.

    Args:
        teacher_layers: The teacher's image maps, from the first stage to the last.
        student_layers: As many of the student's.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    stages = ["stage1", "stage2", "stage3"]
    distiller = kd.Distiller(teacher, student, kd.losses.Review(stages, stages, weight="auto"))
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    def __init__(
        self,
        teacher_layers: Sequence[Tap],
        student_layers: Sequence[Tap],
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        lists = all(isinstance(x, list | tuple) for x in (teacher_layers, student_layers))
        if not lists or len(teacher_layers) != len(student_layers):
            raise ValueError(
                "`teacher_layers` and `student_layers` must be lists of as many taps. "
                f"Received: {teacher_layers!r} and {student_layers!r}"
            )
        super().__init__(teacher_layers, student_layers, weight=weight, name=name, **kwargs)

    def build(self, student_shape: Sequence[Shape], summary_shape: Sequence[Shape]) -> None:
        if any(len(shape) != 4 for shape in (*student_shape, *summary_shape)):
            raise ValueError(
                f"Loss '{self.name}' compares maps of shape (batch, height, width, channels). "
                f"Received: teacher {summary_shape}, student {student_shape}"
            )
        width = min(student_shape[-1][-1] or 512, 512)
        self.laterals = [_convolution(shape[-1], width, 1) for shape in student_shape]
        self.gates = [_convolution(2 * width, 2, 1) for _ in student_shape[1:]]
        self.projections = [_convolution(width, shape[-1], 3) for shape in summary_shape]

    def call(self, student: Sequence[Tensor], summary: Sequence[Tensor]) -> Tensor:
        total, deeper = 0.0, None
        for stage in reversed(range(len(student))):
            fused = self.laterals[stage](student[stage])
            if deeper is not None:
                deeper = ops.image.resize(deeper, maps.sizes_of(fused), data_format="channels_last")
                gate = ops.sigmoid(self.gates[stage](ops.concatenate([fused, deeper], axis=-1)))
                fused = fused * gate[..., :1] + deeper * gate[..., 1:]
            deeper = fused
            pooled, teacher = maps.pool_larger(fused, summary[stage])
            total += _pyramid_error(self.projections[stage](pooled) - teacher)
        return total


def _convolution(inputs: int | None, outputs: int | None, size: int) -> keras.Layer:
    layer = keras.layers.Conv2D(
        outputs, size, padding="same", data_format="channels_last", dtype="float32"
    )
    layer.build((None, None, None, inputs))
    return layer


def _pyramid_error(difference: Tensor) -> Tensor:
    height = ops.shape(difference)[1]
    error, weight, weights = ops.mean(ops.square(difference), axis=(1, 2, 3)), 1.0, 1.0
    for grid in _GRIDS:
        smaller = ops.cast(grid < height, "float32")
        weight *= 1 - smaller / 2
        pooled = maps.mean_pool_to(difference, (grid, grid))
        error += smaller * weight * ops.mean(ops.square(pooled), axis=(1, 2, 3))
        weights += smaller * weight
    return error / weights
