"""The loss of a batch: the label loss, the terms and the regularisers, weighed and logged."""

from collections.abc import Mapping, Sequence

import tensorflow as tf
from keras import tree

from keras_kd import distribute, labels, schedules, weighting
from keras_kd.agreement import Agreement
from keras_kd.internals import LabelMatch
from keras_kd.labels import LabelLoss
from keras_kd.ledger import Ledger
from keras_kd.reader import Port
from keras_kd.terms import Readings, Term
from keras_kd.types import Tensor, Tree
from keras_kd.weighting import Sum


class Objective:
    """`alpha * label loss + (1 - alpha) * sum(weight * term) + regularisers`.

    It also logs the agreement, where the models have outputs that score classes.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        label_losses: Sequence[LabelLoss],
        alpha: schedules.Schedulable,
        agreement: Agreement | None,
    ) -> None:
        self.terms, self.alpha, self.agreement = terms, alpha, agreement
        several = len(label_losses) > 1
        self.ledger = Ledger(
            [
                {"student_loss": label.weight} | ({f"{label.name}_loss": 1} if several else {})
                for label in label_losses
            ]
            + [{term.loss.name: 1} for term in terms]
            + [{}]
            + [{"agreement": 1}] * bool(agreement)
        )

    def targets(self, teacher_readings: Readings) -> Tree:
        """All that a step needs from the teacher."""
        targets: dict[str, Tree] = {"terms": [term.target(teacher_readings) for term in self.terms]}
        if self.agreement:
            targets["top"] = self.agreement.target(teacher_readings)
        return targets

    def __call__(
        self,
        readings: Readings,
        targets: Tree,
        matches: Sequence[LabelMatch],
        regularisers: Sequence[Tensor],
        sample_weight: Tree,
        step: Tensor,
        share: Tensor | None,
    ) -> Tensor:
        """Logs this replica's rows, and returns its part of the global batch's loss."""
        share = 1.0 if share is None else share
        alpha = schedules.value_at(self.alpha, step)
        entries = [(alpha * match.weight, labels.evaluate(match, share)) for match in matches]
        for term, target in zip(self.terms, targets["terms"], strict=True):
            weights = _weights_for(term.ports[-1], sample_weight)
            factor = (1 - alpha) * schedules.value_at(term.loss.weight, step)
            entries.append((factor, term.evaluate(readings, target, weights, step)))
            regularisers = [*regularisers, *term.loss.losses]
        rows = tf.cast(tf.shape(next(iter(readings.values())).values)[0], tf.float32)
        penalty = sum(tf.reduce_sum(tf.cast(x, tf.float32)) for x in regularisers)
        entries.append((1.0, Sum(penalty * rows, rows)))
        if self.agreement:
            weights = _weights_for(self.agreement.student, sample_weight)
            entries.append((0.0, self.agreement.evaluate(readings, targets["top"], weights)))

        factors, sums = zip(*entries, strict=True)
        totals, counts = (share * tf.stack(column) for column in zip(*sums, strict=True))
        loss_totals = totals * tf.stack(factors)
        self.ledger.update_state(totals, loss_totals, counts)
        counts = tf.stop_gradient(distribute.total(counts))
        return tf.reduce_sum(tf.math.divide_no_nan(loss_totals, counts))


def _weights_for(port: Port, sample_weight: Tree) -> Tensor | None:
    """An output's own sample weights. Any other tap gets the mean of the outputs' weights."""
    if port.output_index is not None:
        if isinstance(sample_weight, Mapping) and port.name in sample_weight:
            return sample_weight[port.name]
        if isinstance(sample_weight, Sequence) and port.output_index < len(sample_weight):
            return tree.flatten(sample_weight)[port.output_index]
    given = [weights for weights in tree.flatten(sample_weight) if weights is not None]
    if len(given) <= 1:
        return next(iter(given), None)
    return tf.reduce_mean([weighting.per_example(weights) for weights in given], axis=0)
