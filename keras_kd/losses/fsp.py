"""Yim et al. 2017, "A Gift from Knowledge Distillation": the flow of solution procedure."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_kd.common.types import Shape, Tap, Tensor
from keras_kd.losses import maps
from keras_kd.losses.base import DistillationLoss, Weight


@keras.saving.register_keras_serializable("keras_kd")
class FSP(DistillationLoss):
    """The mean squared difference of the models' matrices `G = F1^T F2 / positions`.

    F1 and F2 are two maps of one model, usually the two ends of a stage; the larger is
    max-pooled. The paper sums G's m x n entries: `weight=m * n` gives its scale. Where the
    channel counts differ, the student's maps go through trained linear adapters.

    Args:
        teacher_layers: The teacher's two taps.
        student_layers: The student's two taps.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    flow = kd.losses.FSP(("stage1", "stage2"), ("stage1", "stage2"))
    distiller = kd.Distiller(teacher, student, flow)
    distiller.compile("adam")
    distiller.fit(x)  # The first stage needs no labels.
    student.compile("adam", loss)
    student.fit(x, y)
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
        for argument, pair in (
            ("teacher_layers", teacher_layers),
            ("student_layers", student_layers),
        ):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise ValueError(
                    f"`{argument}` must be a pair of taps. Received: {argument}={pair!r}"
                )
        super().__init__(teacher_layers, student_layers, weight=weight, name=name, **kwargs)

    def build(self, student_shape: Sequence[Shape], summary_shape: Shape) -> None:
        self.row_adapter = self._adapter("row_adapter", student_shape[0][-1], summary_shape[1])
        self.column_adapter = self._adapter(
            "column_adapter", student_shape[1][-1], summary_shape[2]
        )

    def summarize(self, teacher: Sequence[Tensor]) -> Tensor:
        return self._flow(*teacher)

    def call(
        self, student: Sequence[Tensor], summary: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        flow = self._flow(*student)
        # Adapting G equals adapting both maps with 1 x 1 convolutions, at a fraction of the cost.
        if self.row_adapter is not None:
            flow = ops.einsum("bmn,mk->bkn", flow, self.row_adapter)
        if self.column_adapter is not None:
            flow = ops.matmul(flow, self.column_adapter)
        maps.check_widths(self.name, summary.shape[1:], flow.shape[1:])
        error = ops.mean(ops.square(flow - summary), axis=(1, 2))
        # Both matrices were divided by all positions, padding included.
        return ops.divide_no_nan(error, maps.filled_share(mask) ** 2)

    def _adapter(self, name: str, width: int | None, target: int | None) -> keras.Variable | None:
        return None if width == target else self.add_weight(shape=(width, target), name=name)

    def _flow(self, first: Tensor, second: Tensor) -> Tensor:
        """(batch, ..., m) and (batch, ..., n) -> (batch, m, n)."""
        if len(first.shape) != len(second.shape):
            raise ValueError(
                f"Loss '{self.name}' needs two taps of the same rank from each model. "
                f"Received: {tuple(first.shape)} and {tuple(second.shape)}"
            )
        sizes = maps.smaller_sizes(first, second)
        first, second = (
            maps.flatten_positions(maps.max_pool_to(x, sizes)) for x in (first, second)
        )
        return maps.gram(first, second) / ops.cast(ops.shape(first)[1], "float32")
