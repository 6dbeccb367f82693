"""The means that make up one batch's loss and logs, each as a total and a count."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_kd.common.private_api import LabelMatch
from keras_kd.common.types import Tensor, Tree
from keras_kd.objective import labels
from keras_kd.objective.agreement import Agreement
from keras_kd.objective.counting import BatchCounting
from keras_kd.objective.labels import LabelLoss
from keras_kd.objective.reduction import Sum
from keras_kd.objective.terms import Term
from keras_kd.objective.wide_head import Line
from keras_kd.probing.records import TapValues


class Gradient(NamedTuple):
    """Which gradient of the loss will be taken. A wide head has to know beforehand."""

    scale: Tensor  # That of the loss, without which a gradient in 16 bits would vanish.
    of_each_part: bool = False  # Not only of their sum. This is no step, and counts in no metric.


@dataclasses.dataclass
class Means:
    """The plain computation, on one replica's rows. `counted` is 0 where they are copies."""

    values: TapValues
    targets: Tree
    counting: BatchCounting
    label_losses: Sequence[LabelLoss]
    matches: Sequence[LabelMatch]
    counted: Tensor

    def label(self, label_loss: LabelLoss, match: LabelMatch) -> Sum | Line:
        return label_loss.evaluate(match, self.values, self.counting.padding, self.counted)

    def term(
        self, number: int, term: Term, step: Tensor, differentiable: bool = True
    ) -> Sum | Line:
        tap, target = term.taps[-1], self.targets["terms"][number]
        classes = labels.classes_at(tap, self.label_losses, self.matches)
        mean = term.evaluate(
            self.values, target, self.counting.at(tap), classes, self.counted, step
        )
        return mean if differentiable else Sum(tf.stop_gradient(mean.total), mean.count)

    def agreement(self, agreement: Agreement) -> Sum | Line:
        where = self.counting.at(agreement.student)
        return agreement.evaluate(self.values, self.targets["top"], where)

    def weighed(
        self, means: Sequence, scales: Tensor, step: Tensor, gradient: Gradient | None
    ) -> tuple[Tensor, Tensor]:
        """The totals, and their parts of the loss, which are those times the `scales`."""
        totals = tf.stack([mean.total for mean in means])
        return totals, tf.math.multiply_no_nan(totals, scales)
