"""How often the student's top class is the teacher's."""

import dataclasses

import tensorflow as tf

from keras_kd.common.types import Tensor, Tree
from keras_kd.objective import reduction as weighting
from keras_kd.objective.reduction import Sum
from keras_kd.probing.probe import Port, Readings, masks_of


@dataclasses.dataclass
class Agreement:
    """Compares the decisions at two ports. Sigmoid labels count one by one."""

    teacher: Port
    student: Port
    multi_label: bool

    def target(self, readings: Readings) -> Tree:
        return {
            "classes": self._decisions(self.teacher, readings),
            "masks": masks_of(self.teacher, readings),
        }

    def evaluate(self, readings: Readings, target: Tree, weights: Tensor | None) -> Sum:
        same = tf.equal(self._decisions(self.student, readings), target["classes"])
        masks = [*masks_of(self.student, readings), *target["masks"], weights]
        return weighting.reduce(tf.cast(same, tf.float32), masks, None)

    def _decisions(self, port: Port, readings: Readings) -> Tensor:
        logits = port.logits(readings[port.key])
        if logits.shape[-1] == 1:
            return tf.cast(logits[..., 0] > 0, tf.int32)
        if self.multi_label:
            return tf.cast(logits > 0, tf.int32)
        return tf.argmax(logits, axis=-1, output_type=tf.int32)
