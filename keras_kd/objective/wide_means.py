"""Which parts of the objective go through a wide head in chunks, and what each needs of a batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras import metrics, tree

from keras_kd.common.classes import class_numbers
from keras_kd.common.private_api import Compiled, LabelMatch
from keras_kd.common.types import Tensor, Tree
from keras_kd.losses import LogitLoss
from keras_kd.losses.logits import exponentials
from keras_kd.objective import labels, reduction
from keras_kd.objective.agreement import Agreement
from keras_kd.objective.labels import LabelLoss
from keras_kd.objective.means import Gradient, Means
from keras_kd.objective.reduction import Sum
from keras_kd.objective.terms import Term
from keras_kd.objective.wide_head import TOP, Chunk, Line, WideHead
from keras_kd.probing.records import TapTable, masks_of

# Means of a value for each position, whose label is a class number.
_METRICS = {
    metrics.SparseCategoricalAccuracy,
    metrics.SparseCategoricalCrossentropy,
    metrics.SparseTopKCategoricalAccuracy,
}


def find_wide_head(
    terms: Sequence[Term],
    label_losses: Sequence[LabelLoss],
    agreement: Agreement | None,
    student: TapTable,
    compiled: Compiled,
    y: Tree,
    run_teacher: Callable,
) -> WideHead | None:
    """For the first scores over classes that either model makes with a wide projection."""
    if agreement and agreement.task == "softmax":
        teacher, own = agreement.teacher, agreement.student
    elif outputs := [x.output for x in label_losses if x.output and _takes_class_numbers(x)]:
        teacher, own, agreement = None, outputs[0], None
    else:
        return None
    if not (own.projection or (teacher and teacher.projection)) or own.channel_axis != -1:
        return None
    chosen = {i: x for i, x in enumerate(terms) if x.taps == [teacher, own] and _is_by_position(x)}
    update = None
    inner = [x for metric in compiled.metrics for x in getattr(metric, "metrics", None) or [metric]]
    simple = own.projection and student.outputs == [student.by_tap[0]] and own.is_output
    if simple and inner and set(map(type, inner)) <= _METRICS and len(tree.flatten(y)) == 1:

        def update(labels: Tensor, scores: Tensor, weights: Tensor) -> None:
            outputs = tree.pack_sequence_as(student.output_specs, [scores])
            compiled.update_metrics(tree.pack_sequence_as(form, [labels]), outputs, weights)

        form = tree.map_structure(lambda _: 0, y)
    return WideHead(own, teacher, chosen, agreement, run_teacher, update)


def _takes_class_numbers(label_loss: LabelLoss) -> bool:
    function = getattr(label_loss.loss, "fn", None)
    return function is keras.losses.sparse_categorical_crossentropy and label_loss.axis == -1


def _is_by_position(term: Term) -> bool:
    on_logits = isinstance(term.loss, LogitLoss) and term.task == "softmax"
    return on_logits and not (term.pools or term.loss.compares_rows or term.loss.weights)


@dataclasses.dataclass
class WideMeans(Means):
    """Gives a `Line` for each mean that the `head` can compute, and computes them together."""

    head: WideHead

    def __post_init__(self) -> None:
        self._source = self.head.source(self.values)
        self._where = self.counting.at(self.head.student)
        self._masks = masks_of(self.head.student, self.values)

    def label(self, label_loss: LabelLoss, match: LabelMatch) -> Sum | Line:
        if not (label_loss.is_on(self.head.student) and _takes_class_numbers(label_loss)):
            return super().label(label_loss, match)
        masks = [*self._masks, *self._where.masks]
        reduce = functools.partial(labels.summed, match=match, masks=masks, counted=self.counted)
        line = Line.of(_cross_entropy, reduce, self._source)
        classes, count = class_numbers(match.y_true, rank=2), self.head.student.shape[-1] or 1
        known = tf.reduce_all(((classes >= 0) & (classes < count)) | tf.equal(line.shares, 0))
        message = f"Each label must be a class number from 0 to {count - 1}, or the `ignore_class`."
        with tf.control_dependencies([tf.debugging.Assert(known, [message])]):
            return line._replace(shares=tf.identity(line.shares))

    def term(
        self, number: int, term: Term, step: Tensor, differentiable: bool = True
    ) -> Sum | Line:
        if number not in self.head.terms:
            return super().term(number, term, step, differentiable)

        def values(chunk: Chunk) -> Tensor:
            logits = chunk.logits if differentiable else tf.stop_gradient(chunk.logits)
            own = chunk.step if differentiable else step
            return term.at_positions(logits, chunk.targets[number], chunk.kept, chunk.labels, own)

        masks, weights = self._masks_of(number), self._where.weights
        return Line.of(values, lambda x: reduction.reduce(x, masks, weights), self._source)

    def agreement(self, agreement: Agreement) -> Sum | Line:
        if self.head.agreement is None:
            return super().agreement(agreement)
        return Line.of(
            lambda chunk: agreement.at_positions(chunk.logits, chunk.targets[TOP]),
            lambda same: agreement.reduced(same, self.values, self.targets["top"], self._where),
            self._source,
        )

    def weighed(
        self, means: Sequence, scales: Tensor, step: Tensor, gradient: Gradient | None
    ) -> tuple[Tensor, Tensor]:
        lines = {i: mean for i, mean in enumerate(means) if isinstance(mean, Line)}
        apart = bool(gradient and gradient.of_each_part)
        columns, sums, slopes = self._columns(not apart), list(means), [tf.zeros(())] * len(means)
        for group in [[i] for i in lines] if apart else [list(lines)]:
            factors = gradient and gradient.scale * tf.gather(scales, group)
            own = [lines[i] for i in group]
            totals, slope = self.head.totals(own, factors, self._source, columns, step)
            for place, i in enumerate(group):
                sums[i] = Sum(totals[place], lines[i].count)
            slopes[group[0]] = slope / gradient.scale if gradient else slope
        totals, parts = super().weighed(sums, scales, step, gradient)
        return totals, parts + tf.stack(slopes)

    def _masks_of(self, number: int) -> list[Tensor | None]:
        return [*self._masks, *self.targets["terms"][number]["masks"], *self._where.masks]

    def _columns(self, with_metrics: bool) -> Tree:
        """See `WideHead.totals`."""
        like, targets, for_metrics = self._source[..., 0], {}, {}
        for number in self.head.terms:
            keep = reduction.joint_mask([*self._masks_of(number), self._where.weights], like)
            summary = self.targets["terms"][number]["summary"]
            targets[number] = tree.map_structure(
                functools.partial(reduction.cleared, keep=keep), summary
            )
        if self.head.agreement:
            targets[TOP] = self.targets["top"]["classes"]
        if with_metrics and self.head.update_metrics:
            y, weights = (tree.flatten(x)[0] for x in self.counting.labelled_batch)
            ones = tf.ones_like(like)
            for_metrics = {
                "labels": class_numbers(y, rank=2),
                "weights": ones if weights is None else ones * reduction.align(weights, like),
                "mask": reduction.joint_mask([*self._masks, self.counted * ones], like),
            }
        classes = labels.classes_at(self.head.student, self.label_losses, self.matches)
        return {"targets": targets, "labels": classes, "metrics": for_metrics}


def _cross_entropy(chunk: Chunk) -> Tensor:
    own = tf.equal(chunk.labels[..., None], tf.range(chunk.logits.shape[-1]))
    shifted, _, total = exponentials(chunk.logits)
    return tf.math.log(total) - tf.reduce_sum(tf.where(own, shifted, 0.0), axis=-1)
