"""The loss of a batch: the label loss, the terms and the regularisers, weighed and logged."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.private_api import LabelMatch
from keras_kd.common.types import Tensor, Tree
from keras_kd.objective.agreement import Agreement
from keras_kd.objective.auto_weights import AutoWeights, is_auto
from keras_kd.objective.counting import BatchCounting
from keras_kd.objective.labels import LabelLoss
from keras_kd.objective.means import Gradient, Means
from keras_kd.objective.reduction import Sum
from keras_kd.objective.terms import Term
from keras_kd.objective.tracker import Entry, LossTracker
from keras_kd.objective.wide_head import TOP, Line, WideHead
from keras_kd.objective.wide_means import WideMeans
from keras_kd.probing.records import TapValues


class Objective:
    """`alpha * label loss + (1 - alpha) * sum(weight * term) + regularisers`.

    It also logs each "auto" weight, and the agreement where the models score classes.

    Args:
        terms: The distillation losses, with their taps.
        label_losses: The compiled losses.
        own_loss: Whether the student's `compute_loss` is the label loss in their place.
        alpha: The label loss's weight.
        auto_weights: The terms' weights.
        agreement: Where the models score classes.
        wide: Where they score so many that those are computed in chunks.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        label_losses: Sequence[LabelLoss],
        own_loss: bool,
        alpha: schedules.Schedulable,
        auto_weights: AutoWeights,
        agreement: Agreement | None,
        wide: WideHead | None,
    ) -> None:
        if not (label_losses or own_loss or terms):
            raise ValueError("With no teacher, `compile()` needs a `loss`.")
        if alpha == 0 and all(is_auto(term.loss) for term in terms):
            raise ValueError(
                '`weight="auto"` needs a main loss to be measured against: a compiled `loss` with '
                "`student_loss_weight` above 0, or another distillation loss with a number as its "
                "`weight`."
            )
        self.terms, self.label_losses, self.agreement = terms, label_losses, agreement
        self.own_loss, self._alpha, self._auto_weights = own_loss, alpha, auto_weights
        self.wide = wide
        self.features_only = features_only(alpha, terms)
        self.losses = list(dict.fromkeys(term.loss for term in terms))
        self._auto = list(filter(is_auto, self.losses))
        self._scheduled = [term for term in terms if term.loss.has_scheduled_formula]
        self._label_entries = [Entry({"student_loss": 1}, {"student_loss": 1})]
        if not own_loss:
            self._label_entries = [_label_entry(x, len(label_losses) > 1) for x in label_losses]
        self.tracker = LossTracker(
            [
                *self._label_entries,
                *(
                    Entry(
                        {x.loss.name: 1}, {} if x.loss.has_scheduled_formula else {x.loss.name: 1}
                    )
                    for x in terms
                ),
                Entry({}, {"loss": 1}),  # The regularisers, under a key that no term can have.
                *(Entry({}, {term.loss.name: 1}) for term in self._scheduled),
                *(Entry({f"{loss.name}_weight": 1}, {}) for loss in self._auto),
                *[Entry({"agreement": 1}, {})] * bool(agreement),
            ]
        )

    def targets(self, answers: TapValues) -> Tree:
        """All that a step needs from the teacher."""
        targets: dict[str, Tree] = {"terms": [term.target(answers) for term in self.terms]}
        if self.agreement:
            targets["top"] = self.agreement.target(answers)
        for number, summary in self.wide.targets(answers).items() if self.wide else ():
            if number == TOP:
                targets["top"]["classes"] = summary
            else:
                targets["terms"][number]["summary"] = summary
        return targets

    def top_classes(self, targets: Tree) -> Tensor:
        """The teacher's, for the agreement."""
        return self.wide.top_classes(targets) if self.wide else targets["top"]["classes"]

    def factors(self, step: Tensor) -> dict[str, Tensor]:
        """What each of the tracker's `parts` is multiplied by in the loss."""
        alpha, weight_of = schedules.value_at(self._alpha, step), self._auto_weights.weight_of
        terms = {loss.name: (1 - alpha) * weight_of(loss, step) for loss in self.losses}
        return terms | {"student_loss": alpha, "loss": 1.0}

    def __call__(
        self,
        values: TapValues,
        targets: Tree,
        counting: BatchCounting,
        matches: Sequence[LabelMatch],
        own_loss: Tensor | None,
        regularisers: Sequence[Tensor],
        step: Tensor,
        counted: Tensor | None,
        gradient: Gradient | None,
    ) -> Tensor:
        """Logs this replica's rows. Returns its parts of the global batch's loss, as a vector."""
        counted, factors = 1.0 if counted is None else counted, self.factors(step)
        rows = tf.cast(next(iter(values.values())).rows, tf.float32)
        batch = Means(values, targets, counting, self.label_losses, matches, counted)
        if self.wide:
            batch = WideMeans(
                values, targets, counting, self.label_losses, matches, counted, self.wide
            )
        entries: list[tuple[Tensor, Sum | Line]] = []
        if own_loss is not None:
            entries.append((factors["student_loss"], Sum(own_loss * rows, rows)))
        else:
            for label_loss, match in zip(self.label_losses, matches, strict=True):
                entries.append(
                    (factors["student_loss"] * match.weight, batch.label(label_loss, match))
                )

        logged = []
        for number, term in enumerate(self.terms):
            entries.append((factors[term.loss.name], batch.term(number, term, step)))
            regularisers = [*regularisers, *(term.twin or term.loss).losses]
            if term.loss.has_scheduled_formula:  # So that epochs can be compared.
                logged.append(batch.term(number, term, step=0, differentiable=False))
        penalty = sum(tf.reduce_sum(tf.cast(x, tf.float32)) for x in regularisers)
        entries.append((1.0, Sum(penalty * rows, rows)))

        logged += [Sum(self._auto_weights.weight_of(x, step) * rows, rows) for x in self._auto]
        logged += [batch.agreement(self.agreement)] if self.agreement else []

        weights, means = zip(*entries, *((0.0, mean) for mean in logged), strict=True)
        weights, counts = tf.stack(weights), counted * tf.stack([mean.count for mean in means])
        all_counts = tf.stop_gradient(distribute.total(counts))
        scales = tf.math.divide_no_nan(counted * weights, all_counts)
        totals, parts = batch.weighed(means, scales, step, gradient)
        self.tracker.update_state(counted * totals, counted * totals * weights, counts)
        return parts

    def apart_from_auto(self, parts: Tensor) -> Mapping[str, Tensor]:
        """The parts summed for each "auto" loss, and as `"loss"` for the labels and other terms."""
        owners = ["loss"] * len(self._label_entries)
        owners += [term.loss.name if is_auto(term.loss) else "loss" for term in self.terms]
        return {
            name: sum(parts[i] for i, owner in enumerate(owners) if owner == name)
            for name in dict.fromkeys(owners)
        }


def features_only(alpha: schedules.Schedulable, terms: Sequence[Term]) -> bool:
    """Whether nothing trains the student's outputs, as in FSP's first stage."""
    return alpha == 0 and not any(term.reads_scores for term in terms)


def _label_entry(label_loss: LabelLoss, one_of_several: bool) -> Entry:
    weighted = {"student_loss": label_loss.weight}
    return Entry(weighted | ({f"{label_loss.name}_loss": 1} if one_of_several else {}), weighted)
