"""All that reads a language model's scores, a chunk of positions at a time (as Liger does).

The models' passes still describe the whole batch x positions x vocabulary tensor, but nothing uses
it, so TensorFlow never computes it. A loss is a weighted sum over positions, with weights that the
masks alone decide. So each chunk's gradient is taken at once, and no head runs twice.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from keras import tree

from keras_kd import losses
from keras_kd.common.private_api import attach_mask
from keras_kd.common.types import Tensor, Tree
from keras_kd.losses.default import Default, NextTokens
from keras_kd.objective import chunks, reduction
from keras_kd.objective.agreement import Agreement
from keras_kd.objective.reduction import Sum
from keras_kd.objective.terms import Term
from keras_kd.probing.heads import exact_logits
from keras_kd.probing.records import TapInfo, TapValue, TapValues

TOP = -1
# XLA fuses their dozens of passes over the scores into a few. A user's loss may not compile.
FUSED = {
    losses.SoftTarget,
    losses.Blend,
    losses.LogitMatching,
    losses.Decoupled,
    Default,
    NextTokens,
}


class Chunk(NamedTuple):
    """Some positions, as a batch of one sequence."""

    logits: Tensor  # The student's.
    targets: Mapping[int, Tree]  # Each term's summary by its number, and at `TOP` the top classes.
    labels: Tensor  # Or `None`, where there are none.
    kept: Tensor
    step: Tensor


class Line(NamedTuple):
    """One mean of the objective, which is still to be computed."""

    values: Callable[[Chunk], Tensor]
    shares: Tensor  # (batch, positions). Its total is the sum of its values times these.
    count: Tensor

    @classmethod
    def of(
        cls, values: Callable[[Chunk], Tensor], reduce: Callable[[Tensor], Sum], like: Tensor
    ) -> Line:
        """Reads the shares off the reducer that the plain computation uses."""
        zeros = tf.ensure_shape(tf.zeros(tf.shape(like)[:2]), like.shape[:2])
        with tf.GradientTape() as tape:
            tape.watch(zeros)
            total, count = reduce(zeros)
        return cls(values, tf.stop_gradient(tape.gradient(total, zeros)), count)


@dataclasses.dataclass(frozen=True)
class WideHead:
    """The student's wide scores, and the parts of the objective that can take them in chunks.

    Whatever else reads them, such as `DIST`, makes the whole tensor exist after all.
    """

    student: TapInfo
    teacher: TapInfo | None
    terms: Mapping[int, Term]  # By their number among all terms.
    agreement: Agreement | None
    run_teacher: Callable[[Callable[[], Tensor]], Tensor]  # In the precision of its own pass.
    update_metrics: Callable[[Tree, Tree, Tree], None] | None

    @functools.cached_property
    def keeps_hidden(self) -> bool:
        """Whether the targets are the teacher's hidden states. A top k is smaller still."""
        narrow = (
            getattr(x.loss, "top_k", None) and not x.loss.has_scheduled_formula
            for x in self.terms.values()
        )
        return bool(self.teacher and self.teacher.projection) and not all(narrow)

    def targets(self, answers: TapValues) -> Mapping[int, Tree]:
        """What takes the place of each term's summary, and of the top classes."""
        if not (self.teacher and self.teacher.projection):
            return self._summaries(answers)
        hidden = tf.cast(answers[self.teacher.key].hidden, tf.float32)
        if self.keeps_hidden:  # One copy serves all.
            return dict.fromkeys([*self.terms, TOP], ()) | {min(self.terms): hidden}
        return chunks.mapped(self._from_hidden, hidden, self._size(hidden))

    def top_classes(self, targets: Tree) -> Tensor:
        if not self.keeps_hidden:
            return targets["top"]["classes"]
        hidden = targets["terms"][min(self.terms)]["summary"]
        return chunks.mapped(lambda x: self._from_hidden(x)[TOP], hidden, self._size(hidden))

    def source(self, values: TapValues) -> Tensor:
        """What the student's scores are made from."""
        value = values[self.student.key]
        return (
            self.student.logits(values)
            if value.hidden is None
            else tf.cast(value.hidden, tf.float32)
        )

    def totals(
        self,
        lines: Sequence[Line],
        factors: Tensor | None,
        source: Tensor,
        columns: Tree,
        step: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each line's total, and a zero whose gradient is that of their sum with these factors.

        Args:
            lines: What to compute.
            factors: `None` where no gradient is needed.
            source: See `source`.
            columns: For each position, the "targets", the "labels" and what the "metrics" take.
            step: The optimizer's.
        """
        projection = self.student.projection
        weights = projection.trainable_weights if projection else []
        shares = tf.stack([line.shares for line in lines], axis=-1)
        rows, shares, columns = chunks.flattened((tf.stop_gradient(source), shares, columns))
        wanted = tf.reduce_any(tf.not_equal(shares, 0), axis=-1)
        wanted |= columns["metrics"]["mask"] if columns["metrics"] else False
        compare = self._fused(functools.partial(_compared, lines))

        def on_chunk(places: Tensor, real: Tensor) -> list[Tensor]:
            def taken(x: Tensor) -> Tensor:
                return reduction.cleared(tf.gather(x, places), real)

            hidden, own = taken(rows), taken(shares)
            column = tree.map_structure(taken, columns, none_is_leaf=False)
            with tf.GradientTape() as tape:
                tape.watch(hidden)
                logits = self._students_logits(hidden, column["metrics"])
            targets = column["targets"]
            if self.keeps_hidden:
                targets = self._from_hidden(targets[min(self.terms)])
            kept = tf.reduce_any(tf.not_equal(own, 0), axis=-1)
            targets, labels, kept = _as_sequence((targets, column["labels"], kept))
            totals, upstream = compare(Chunk(logits, targets, labels, kept, step), own, factors)
            if factors is None:
                return [totals]
            first, *others = tape.gradient(logits, [hidden, *weights], upstream, "zero")
            return [totals, tf.IndexedSlices(first, places), *others]

        size, zeros = self._size(source), [tf.zeros(len(lines))]
        if factors is None:
            return chunks.added_up(on_chunk, wanted, size, zeros)[0], tf.zeros(())
        values = list(map(tf.convert_to_tensor, weights))
        zeros += map(tf.zeros_like, [rows, *values])
        totals, *gradients = map(tf.stop_gradient, chunks.added_up(on_chunk, wanted, size, zeros))
        return totals, _zero_with(gradients, [source, *values])

    def _fused(self, function: Callable) -> Callable:
        stock = {type(term.loss) for term in self.terms.values()} <= FUSED
        if tf.executing_eagerly() or not stock:
            return function
        return tf.function(function, jit_compile=True, autograph=False)

    def _students_logits(self, hidden: Tensor, for_metrics: Tree) -> Tensor:
        """Runs the head, and updates the metrics with its scores."""
        if self.student.projection is None:
            return _as_sequence(hidden)
        values = _as_tap(self.student, self.student.projection(hidden))
        if self.update_metrics and for_metrics:
            given, scores = (
                _as_sequence(for_metrics),
                tf.stop_gradient(values[self.student.key].values),
            )
            attach_mask(scores, given["mask"])
            self.update_metrics(given["labels"], scores, given["weights"])
        return self.student.logits(values)

    def _size(self, sequences: Tensor) -> int:
        return chunks.chunk_size(sequences, self.student.shape[-1] or 1)

    def _summaries(self, answers: TapValues) -> dict[int, Tree]:
        summaries: dict[int, Tree] = {i: term.summary(answers) for i, term in self.terms.items()}
        return summaries | ({TOP: self.agreement.top_classes(answers)} if self.agreement else {})

    def _from_hidden(self, hidden: Tensor) -> dict[int, Tree]:
        """The summaries for some rows of the teacher's hidden states."""
        assert self.teacher and self.teacher.projection
        scores = self.run_teacher(functools.partial(self.teacher.projection, hidden))
        return tree.map_structure(lambda x: x[0], self._summaries(_as_tap(self.teacher, scores)))


def _as_tap(tap: TapInfo, scores: Tensor) -> TapValues:
    values, logits = _as_sequence((scores, exact_logits(scores)))
    return {tap.key: TapValue(values, logits, mask=None, votes=None)}


def _as_sequence(rows: Tree) -> Tree:
    # Not `x[None]`, whose gradient is a copy.
    return tree.map_structure(lambda x: tf.expand_dims(x, 0), rows, none_is_leaf=False)


def _compared(
    lines: Sequence[Line], chunk: Chunk, shares: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each line's total on a chunk, and the gradient of their weighted sum in its logits."""
    with tf.GradientTape() as tape:
        tape.watch(chunk.logits)
        values = tf.stack([line.values(chunk)[0] for line in lines], axis=-1)
        totals = tf.reduce_sum(tf.math.multiply_no_nan(values, shares), axis=0)
    return totals, None if factors is None else tape.gradient(totals, chunk.logits, factors)


def _zero_with(gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Zero, as a function of the `inputs` that has these gradients."""
    shaped = [tf.reshape(g, tf.shape(x)) for g, x in zip(gradients, inputs, strict=True)]

    @tf.custom_gradient
    def zero(*_: Tensor) -> tuple[Tensor, Callable]:
        return tf.zeros(()), lambda upstream: [upstream * gradient for gradient in shaped]

    return zero(*inputs)
