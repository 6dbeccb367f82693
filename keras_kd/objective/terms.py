"""A loss joined to the tensors that it compares."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.types import Task, Tensor, Tree
from keras_kd.losses.base import DistillationLoss
from keras_kd.losses.logits import LogitLoss, check_logit_shapes
from keras_kd.objective import reduction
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
    summarizes_in_step: bool = False  # So the target is the teacher's whole feature.

    def built(self) -> "Term":
        """Builds the loss from the taps' shapes, which also lets it check them."""
        if isinstance(self.loss, LogitLoss):
            check_logit_shapes(self.loss.name, self.taps[0].shape, self.taps[1].shape)
        student, teacher = (
            tree.map_structure(lambda tap: keras.KerasTensor(tap.shape), side)
            for side in (self.student, self.teacher)
        )
        summary = _traced_shapes(self.loss.summarize, teacher)
        values = self.loss(student, summary)
        if tree.is_nested(values) or not values.shape:
            raise ValueError(
                f"Loss '{self.loss.name}' must return one value for each example or position; "
                f"the Distiller reduces them. Received: {values}"
            )
        # A loss that pools over positions needs the padding of both models and of the sample
        # weights, which the teacher's pass alone does not know.
        padded = any(tap.masked or len(tap.shape) == 3 for tap in self.taps)
        pools = len(values.shape) < max(len(tap.shape) for tap in self.taps) - 1
        # Nor does it know the step, and so the temperature at which to mix an ensemble.
        scheduled = self._votes is not None and schedules.is_schedule(self.loss.temperature)
        return dataclasses.replace(self, summarizes_in_step=(padded and pools) or scheduled)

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
        if self._votes:
            summary = values[self.taps[0].key].votes
        else:
            summary = self._features(self.teacher, values)
        if not self.summarizes_in_step:
            summary = self.loss.summarize(self._mixed(summary, step=0))
        return {"summary": summary, "masks": masks_of(self.teacher, values)}

    def evaluate(
        self,
        values: TapValues,
        target: Tree,
        weights: Tensor | None,
        labels: Tensor | None,
        step: Tensor,
        counted: Tensor,
    ) -> Sum:
        """The term on this replica's rows. `counted` is 0 where they are copies of another's."""
        student, summary = self._features(self.student, values), target["summary"]
        positions = tree.flatten(student)[0][..., 0]
        masks = [*masks_of(self.student, values), *target["masks"]]
        padding = masks if weights is None or weights.shape.rank < 2 else [*masks, weights]
        if self.summarizes_in_step:
            summary = self._mixed(summary, step)
            student, summary = tree.map_structure(lambda x: _zero(x, padding), (student, summary))
            summary = self.loss.summarize(summary)
        call = functools.partial(self._call, step)
        if self.loss.compares_rows:
            padding = [*masks, weights, tf.fill(tf.shape(positions)[:1], counted)]
            call = functools.partial(distribute.on_global_batch, call)
        losses = call(student, summary, reduction.joint_mask(padding, positions), labels)
        return reduction.reduce(losses, masks, weights)

    def _call(
        self, step: Tensor, student: Tree, summary: Tree, mask: Tensor | None, labels: Tensor | None
    ) -> Tensor:
        offered = {"step": step, "mask": mask, "head": self.task, "labels": labels}
        taken = inspect.signature(self.loss.call).parameters
        return self.loss(student, summary, **{k: v for k, v in offered.items() if k in taken})

    @property
    def _votes(self) -> Votes | None:
        """How the teacher is mixed, where a loss on logits meets an ensemble."""
        return self.taps[0].votes if isinstance(self.loss, LogitLoss) else None

    def _mixed(self, features: Tree, step: Tensor) -> Tree:
        """An ensemble's votes as logits for this loss's temperature; other features as they are."""
        if not self._votes:
            return features
        teacher, student = self.taps
        # A teacher of two classes is a softmax, even for a student with one sigmoid unit.
        sigmoid = self.task == "sigmoid" and (teacher.shape[-1], student.shape[-1]) != (2, 1)
        temperature = schedules.value_at(self.loss.temperature, step)
        return mix(self._votes._replace(logits=features), temperature, sigmoid)

    def _feature(self, tap: TapInfo, values: TapValues) -> Tensor:
        """The tap's feature. Scores of classes come as logits, whatever the model ends in."""
        # Inside a model, a softmax or a sigmoid is an activation like any other.
        is_head = tap.is_output or isinstance(self.loss, LogitLoss)
        scores_classes = is_head and (self.task or tap.head is Head.SOFTMAX)
        return tap.logits(values) if scores_classes else tap.feature(values)

    def _features(self, taps: Tree, values: TapValues) -> Tree:
        return tree.map_structure(lambda tap: self._feature(tap, values), taps)


def _zero(feature: Tensor, masks: Sequence[Tensor]) -> Tensor:
    keep = reduction.joint_mask(masks, feature[..., 0])
    return feature if keep is None else tf.where(keep[..., None], feature, 0.0)


def _traced_shapes(function: Callable, inputs: Tree) -> Tree:
    specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
    outputs = tf.function(function, autograph=False).get_concrete_function(specs).structured_outputs
    return tree.map_structure(lambda x: keras.KerasTensor(tuple(x.shape), x.dtype.name), outputs)
