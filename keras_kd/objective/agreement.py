"""How often the student's top class is the teacher's."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_kd.common.types import Task, Tensor, Tree
from keras_kd.losses.logits import select_classes
from keras_kd.objective import reduction
from keras_kd.objective.counting import Counting
from keras_kd.objective.reduction import Sum
from keras_kd.probing.records import TapInfo, TapValues, masks_of


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Compares the decisions at two taps. Sigmoid labels count one by one."""

    teacher: TapInfo
    student: TapInfo
    task: Task | None
    classes: Sequence[int] | None  # Those of the teacher's that the student has.

    def target(self, values: TapValues) -> Tree:
        return {"classes": self.top_classes(values), "masks": masks_of(self.teacher, values)}

    def top_classes(self, values: TapValues) -> Tensor:
        return self._decisions(select_classes(self.teacher.logits(values), self.classes))

    def evaluate(self, values: TapValues, target: Tree, counting: Counting) -> Sum:
        same = self.at_positions(self.student.logits(values), target["classes"])
        return self.reduced(same, values, target, counting)

    def at_positions(self, logits: Tensor, top_classes: Tensor) -> Tensor:
        return tf.cast(tf.equal(self._decisions(logits), top_classes), tf.float32)

    def reduced(self, same: Tensor, values: TapValues, target: Tree, counting: Counting) -> Sum:
        masks = [
            *masks_of(self.student, values),
            *target["masks"],
            *counting.masks,
            counting.weights,
        ]
        return reduction.reduce(same, masks, None)

    def _decisions(self, logits: Tensor) -> Tensor:
        if logits.shape[-1] == 1:
            return tf.cast(logits[..., 0] > 0, tf.int32)
        if self.task == "sigmoid" and 1 not in (self.teacher.shape[-1], self.student.shape[-1]):
            return tf.cast(logits > 0, tf.int32)
        return tf.argmax(logits, axis=-1, output_type=tf.int32)
