"""A loss joined to the tensors that it compares."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.types import Task, Tensor, Tree
from keras_kd.losses.base import DistillationLoss
from keras_kd.losses.default import RawOutputs
from keras_kd.losses.logits import LogitLoss, check_logit_shapes, with_rest_like
from keras_kd.losses.maps import resample_weights
from keras_kd.objective import reduction
from keras_kd.objective.counting import Counting
from keras_kd.objective.reduction import Sum
from keras_kd.probing.heads import Head
from keras_kd.probing.records import TapInfo, TapValues, masks_of
from keras_kd.probing.votes import Votes, mix


@dataclasses.dataclass(frozen=True)
class Term:
    """One loss on one set of taps. `teacher` and `student` are each a tap or a tuple of taps."""

    loss: DistillationLoss
    teacher: TapInfo | tuple[TapInfo, ...]
    student: TapInfo | tuple[TapInfo, ...]
    task: Task | None = None  # "softmax" or "sigmoid", where the taps score classes.
    pools: bool = False  # The loss gives one value for all positions of an example.
    summarizes_in_step: bool = False  # So the target is the teacher's whole feature.
    twin: DistillationLoss | None = None  # Computes it, where the loss has several pairs of layers.

    def built(self, weighted_positions: Sequence[tf.TensorShape] = ()) -> Term:
        """Builds the loss from the taps' shapes, which also lets it check them.

        Args:
            weighted_positions: The shapes of the batch's own masks and weights.
        """
        if isinstance(self.loss, LogitLoss):
            *positions, classes = self.taps[0].shape
            classes = len(self.loss.classes) if self.loss.classes else classes
            check_logit_shapes(self.loss.name, (*positions, classes), self.taps[1].shape)
        student, teacher = (
            tree.map_structure(lambda tap: keras.KerasTensor(tap.shape), side)
            for side in (self.student, self.teacher)
        )
        summary = _traced_shapes(self._maths.summarize, teacher)
        values = self._maths(student, summary)
        if tree.is_nested(values) or not values.shape:
            raise ValueError(
                f"Loss '{self.loss.name}' must return one value for each example or position; "
                f"the Distiller reduces them. Received: {values}"
            )
        # A loss that pools over positions needs the padding of both models and of the sample
        # weights, which the teacher's pass alone does not know.
        padded = any(tap.masked or len(tap.shape) == 3 for tap in self.taps)
        padded |= any(map(self._has_positions, weighted_positions))
        pools = len(values.shape) < max(len(tap.shape) for tap in self.taps) - 1
        # Nor does it know the step, and so the temperature at which to mix an ensemble.
        scheduled = self._votes is not None and schedules.is_schedule(self._temperature)
        in_step = (padded and pools) or scheduled or self._completes_top_k
        return dataclasses.replace(self, pools=pools, summarizes_in_step=in_step)

    @property
    def taps(self) -> list[TapInfo]:
        return tree.flatten((self.teacher, self.student))

    @property
    def reads_scores(self) -> bool:
        """Whether the term reads logits or an output of the student, not just inner features."""
        outputs = [tap for tap in tree.flatten(self.student) if tap.is_output]
        return isinstance(self.loss, LogitLoss) or bool(outputs)

    def target(self, values: TapValues) -> Tree:
        """The teacher's half of the term."""
        return {"summary": self.summary(values), "masks": masks_of(self.teacher, values)}

    def summary(self, values: TapValues) -> Tree:
        if self._votes:
            summary = values[self.taps[0].key].votes
        else:
            summary = self._features(self.teacher, values)
        if not self.summarizes_in_step:
            summary = self._maths.summarize(self._mixed(summary, step=0))
        return summary

    def evaluate(
        self,
        values: TapValues,
        target: Tree,
        counting: Counting,
        labels: Tensor | None,
        counted: Tensor,
        step: Tensor,
    ) -> Sum:
        """The term on this replica's rows. `counted` is 0 where they are copies of another's."""
        masks = [*masks_of(self.student, values), *target["masks"], *counting.masks]
        limits = [*masks, counting.weights]
        # What does not count must not reach the loss: a NaN there would be one in the gradient.
        student = tree.map_structure(
            lambda x: reduction.cleared(x, self._kept(limits, x[..., 0])),
            self._features(self.student, values),
        )
        summary = self._cleared_summary(target["summary"], limits)
        summary = self._finished(summary, student, step)
        positions = tree.flatten(student)[0][..., 0]
        call = functools.partial(self._call, step)
        if self.loss.compares_rows:
            limits.append(tf.fill(tf.shape(positions)[:1], counted))
            call = functools.partial(distribute.on_global_batch, call)
        elif counting.weights is not None and counting.weights.shape.rank < 2:
            limits = masks  # A loss's `mask` is of positions.
        losses = call(student, summary, self._kept(limits, positions), labels)
        fitted = [self._fitted(mask, losses) for mask in masks]
        return reduction.reduce(losses, fitted, self._fitted(counting.weights, losses))

    def at_positions(
        self, student: Tensor, summary: Tree, kept: Tensor, labels: Tensor | None, step: Tensor
    ) -> Tensor:
        """Its unreduced values, for logits that have been cleared already."""
        return self._call(step, student, self._finished(summary, student, step), kept, labels)

    def is_sound(self, target: Tree, student_masks: Sequence[Tensor], counting: Counting) -> Tensor:
        """Whether the target is finite wherever it counts. -inf may rule some classes out."""
        limits = [*student_masks, *target["masks"], *counting.masks, counting.weights]
        sound = []
        for x in tree.flatten(self._cleared_summary(target["summary"], limits)):
            if x.dtype.is_floating:
                if isinstance(self.loss, LogitLoss | RawOutputs):
                    ruled_out = tf.equal(x, -math.inf)
                    if self.task != "sigmoid":
                        ruled_out &= ~tf.reduce_all(ruled_out, axis=-1, keepdims=True)
                    x = tf.where(ruled_out, 0.0, x)
                sound.append(tf.reduce_all(tf.math.is_finite(x)))
        return tf.reduce_all([True, *sound])

    def _finished(self, summary: Tree, student: Tree, step: Tensor) -> Tree:
        """What the teacher's pass had to leave undone."""
        if self._completes_top_k:
            summary = with_rest_like(summary, student)
        if self.summarizes_in_step:
            summary = self._maths.summarize(self._mixed(summary, step))
        return summary

    def _cleared_summary(self, summary: Tree, limits: Sequence[Tensor | None]) -> Tree:
        def cleared(x: Tensor) -> Tensor:
            if self.pools and self.summarizes_in_step and not self._votes:
                rank = x.shape.rank - 1
            else:
                rank = 1 if self.pools else min(len(self.taps[0].shape) - 1, x.shape.rank)
            like = x[(..., *[0] * (x.shape.rank - rank))]
            return reduction.cleared(x, self._kept(limits, like))

        return (
            tree.map_structure(cleared, summary) if any(x is not None for x in limits) else summary
        )

    def _kept(self, limits: Sequence[Tensor | None], like: Tensor) -> Tensor | None:
        return reduction.joint_mask([self._fitted(limit, like) for limit in limits], like)

    def _fitted(self, limit: Tensor | None, like: Tensor) -> Tensor | None:
        """Takes a mask or weights along, where they are of one map and `like` of another size."""
        if limit is None or len({tap.shape[1:-1] for tap in self.taps}) == 1:
            return limit
        same_rank = limit.shape.rank == like.shape.rank > 1
        return (
            resample_weights(limit, like)
            if same_rank and self._has_positions(limit.shape)
            else limit
        )

    def _has_positions(self, shape: tf.TensorShape) -> bool:
        return any(shape.is_compatible_with(tap.shape[:-1]) for tap in self.taps)

    def _call(
        self, step: Tensor, student: Tree, summary: Tree, mask: Tensor | None, labels: Tensor | None
    ) -> Tensor:
        offered = {"step": step, "mask": mask, "head": self.task, "labels": labels}
        taken = inspect.signature(self.loss.call).parameters
        return self._maths(student, summary, **{k: v for k, v in offered.items() if k in taken})

    @property
    def _maths(self) -> DistillationLoss:
        return self.loss if self.twin is None else self.twin

    @property
    def _votes(self) -> Votes | None:
        """How the teacher is mixed, where the loss needs an ensemble's members."""
        votes = self.taps[0].votes
        raw = isinstance(self.loss, RawOutputs) and votes and votes.assumed
        return votes if raw or isinstance(self.loss, LogitLoss) else None

    @property
    def _completes_top_k(self) -> bool:
        on_all_classes = isinstance(self.loss, LogitLoss) and self.loss.classes is None
        return on_all_classes and self.taps[0].is_top_k and self.taps[1].shape[-1] != 1

    @property
    def _temperature(self) -> schedules.Schedulable | None:
        return self.loss.temperature if isinstance(self.loss, LogitLoss) else None

    def _mixed(self, features: Tree, step: Tensor) -> Tree:
        """An ensemble's votes as logits for this loss's temperature; other features as they are."""
        if not self._votes:
            return features
        teacher, student = self.taps
        # A teacher of two classes is a softmax, even for a student with one sigmoid unit.
        sigmoid = self.task == "sigmoid" and (teacher.shape[-1], student.shape[-1]) != (2, 1)
        temperature = self._temperature and schedules.value_at(self._temperature, step)
        return mix(self._votes._replace(logits=features), temperature, sigmoid)

    def _feature(self, tap: TapInfo, values: TapValues) -> Tensor:
        """The tap's feature. Scores of classes come as logits, whatever the model ends in."""
        # Inside a model, a softmax or a sigmoid is an activation like any other.
        is_head = tap.is_output or isinstance(self.loss, LogitLoss)
        is_head &= not isinstance(self.loss, RawOutputs)
        scores_classes = is_head and (self.task or tap.head is Head.SOFTMAX)
        return tap.logits(values) if scores_classes else tap.feature(values)

    def _features(self, taps: Tree, values: TapValues) -> Tree:
        return tree.map_structure(lambda tap: self._feature(tap, values), taps)


def _traced_shapes(function: Callable, inputs: Tree) -> Tree:
    specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
    outputs = tf.function(function, autograph=False).get_concrete_function(specs).structured_outputs
    return tree.map_structure(lambda x: keras.KerasTensor(tuple(x.shape), x.dtype.name), outputs)
