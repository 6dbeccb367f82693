"""The loss of a batch: the label loss, the terms and the regularisers, weighed and logged."""

from collections.abc import Sequence

import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.private_api import LabelMatch
from keras_kd.common.types import Tensor, Tree
from keras_kd.objective import labels, reduction
from keras_kd.objective.agreement import Agreement
from keras_kd.objective.auto_weights import AutoWeights, is_auto
from keras_kd.objective.labels import LabelLoss
from keras_kd.objective.reduction import Sum
from keras_kd.objective.terms import Term
from keras_kd.objective.tracker import LossTracker
from keras_kd.probing.records import TapInfo, TapValues


class Objective:
    """`alpha * label loss + (1 - alpha) * sum(weight * term) + regularisers`.

    It also logs each "auto" weight, and the agreement where the models score classes.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        label_losses: Sequence[LabelLoss],
        alpha: schedules.Schedulable,
        auto_weights: AutoWeights,
        agreement: Agreement | None,
    ) -> None:
        if not (label_losses or terms):
            raise ValueError("With no teacher, `compile()` needs a `loss`.")
        if alpha == 0 and all(is_auto(term.loss) for term in terms):
            raise ValueError(
                '`weight="auto"` needs a main loss to be measured against: a compiled `loss` with '
                "`student_loss_weight` above 0, or another distillation loss with a number as its "
                "`weight`."
            )
        self.terms, self.alpha, self.agreement = terms, alpha, agreement
        self._label_losses, self._auto_weights = label_losses, auto_weights
        self._auto = list(dict.fromkeys(term.loss for term in terms if is_auto(term.loss)))
        several = len(label_losses) > 1
        self.tracker = LossTracker(
            [
                {"student_loss": label.weight} | ({f"{label.name}_loss": 1} if several else {})
                for label in label_losses
            ]
            + [{term.loss.name: 1} for term in terms]
            + [{}]
            + [{f"{loss.name}_weight": 1} for loss in self._auto]
            + [{"agreement": 1}] * bool(agreement)
        )

    def targets(self, answers: TapValues) -> Tree:
        """All that a step needs from the teacher."""
        targets: dict[str, Tree] = {"terms": [term.target(answers) for term in self.terms]}
        if self.agreement:
            targets["top"] = self.agreement.target(answers)
        return targets

    def __call__(
        self,
        values: TapValues,
        targets: Tree,
        matches: Sequence[LabelMatch],
        regularisers: Sequence[Tensor],
        sample_weight: Tree,
        step: Tensor,
        counted: Tensor | None,
    ) -> Tensor:
        """Logs this replica's rows. Returns its parts of the global batch's loss, as a vector."""
        counted = 1.0 if counted is None else counted
        alpha = schedules.value_at(self.alpha, step)
        entries = [
            (alpha * match.weight, labels.evaluate(label.with_logits(match, values), counted))
            for label, match in zip(self._label_losses, matches, strict=True)
        ]
        for term, target in zip(self.terms, targets["terms"], strict=True):
            weights = _weights_for(term.taps[-1], sample_weight)
            classes = labels.classes_at(term.taps[-1], self._label_losses, matches)
            factor = (1 - alpha) * self._auto_weights.weight_of(term.loss, step)
            entries.append((factor, term.evaluate(values, target, weights, classes, step, counted)))
            regularisers = [*regularisers, *term.loss.losses]
        rows = tf.cast(tf.shape(next(iter(values.values())).values)[0], tf.float32)
        penalty = sum(tf.reduce_sum(tf.cast(x, tf.float32)) for x in regularisers)
        entries.append((1.0, Sum(penalty * rows, rows)))
        for loss in self._auto:
            entries.append((0.0, Sum(self._auto_weights.weight_of(loss, step) * rows, rows)))
        if self.agreement:
            weights = _weights_for(self.agreement.student, sample_weight)
            entries.append((0.0, self.agreement.evaluate(values, targets["top"], weights)))

        factors, sums = zip(*entries, strict=True)
        totals, counts = (counted * tf.stack(column) for column in zip(*sums, strict=True))
        loss_totals = totals * tf.stack(factors)
        self.tracker.update_state(totals, loss_totals, counts)
        return tf.math.divide_no_nan(loss_totals, tf.stop_gradient(distribute.total(counts)))

    def apart_from_auto(self, parts: Tensor) -> dict[str, Tensor]:
        """The parts summed for each "auto" loss, and as `"loss"` for the labels and other terms."""
        owners = ["loss"] * len(self._label_losses)
        owners += [term.loss.name if is_auto(term.loss) else "loss" for term in self.terms]
        return {
            name: sum(parts[i] for i, owner in enumerate(owners) if owner == name)
            for name in dict.fromkeys(owners)
        }


def _weights_for(tap: TapInfo, sample_weight: Tree) -> Tensor | None:
    """An output's own sample weights. Any other tap gets the mean of the outputs' weights."""
    given = [weights for weights in tree.flatten(sample_weight) if weights is not None]
    if (own := tap.own_part(sample_weight)) is not None or len(given) <= 1:
        return own
    return tf.reduce_mean([reduction.per_example(weights) for weights in given], axis=0)
