"""How often the student's top class is the teacher's."""

import dataclasses

import tensorflow as tf

from keras_kd.common.types import Task, Tensor, Tree
from keras_kd.objective import reduction
from keras_kd.objective.reduction import Sum
from keras_kd.probing.records import TapInfo, TapValues, masks_of


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Compares the decisions at two taps. Sigmoid labels count one by one."""

    teacher: TapInfo
    student: TapInfo
    task: Task | None

    def target(self, values: TapValues) -> Tree:
        return {
            "classes": self._decisions(self.teacher, values),
            "masks": masks_of(self.teacher, values),
        }

    def evaluate(self, values: TapValues, target: Tree, weights: Tensor | None) -> Sum:
        same = tf.equal(self._decisions(self.student, values), target["classes"])
        masks = [*masks_of(self.student, values), *target["masks"], weights]
        return reduction.reduce(tf.cast(same, tf.float32), masks, None)

    def _decisions(self, tap: TapInfo, values: TapValues) -> Tensor:
        logits = tap.logits(values)
        if logits.shape[-1] == 1:
            return tf.cast(logits[..., 0] > 0, tf.int32)
        if self.task == "sigmoid" and self.teacher.shape[-1] == self.student.shape[-1]:
            return tf.cast(logits > 0, tf.int32)
        return tf.argmax(logits, axis=-1, output_type=tf.int32)
