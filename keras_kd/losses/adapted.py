"""The base of the losses that compare two features channel by channel."""

import keras

from keras_kd.common.types import Shape, Tensor
from keras_kd.losses import maps
from keras_kd.losses.base import DistillationLoss


class AdaptedLoss(DistillationLoss):
    """Gives the two features one shape."""

    def build(self, student_shape: Shape, summary_shape: Shape) -> None:
        maps.check_ranks(self.name, summary_shape, student_shape)
        adapter = None
        if student_shape[-1] != summary_shape[-1]:
            adapter = keras.layers.Dense(summary_shape[-1], dtype="float32", name="adapter")
            adapter.build(student_shape)
        self.adapter = adapter

    def adapt(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Pools the larger map, and puts a student's of another width through the adapter."""
        student, teacher = maps.pool_larger(student, teacher)
        if self.adapter is not None:
            student = self.adapter(student)
        maps.check_widths(self.name, teacher.shape[-1:], student.shape[-1:])
        return student, teacher
