"""The compiled loss: what it says of the task, and its values."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.classes import class_numbers
from keras_kd.common.private_api import (
    Compiled,
    LabelMatch,
    attach_logits,
    mask_of,
    variant,
)
from keras_kd.common.types import Task, Tensor, Tree
from keras_kd.objective import reduction
from keras_kd.objective.reduction import Sum
from keras_kd.probing.heads import Head, exact_logits
from keras_kd.probing.records import TapInfo, TapTable, TapValues
from keras_kd.probing.tasks import task_of_loss


class LabelLoss(NamedTuple):
    """What is known of one compiled loss before training."""

    name: str
    loss: keras.Loss
    weight: float
    output: TapInfo | None  # `None` where the loss takes several outputs at once.
    label_index: int | None

    @property
    def task(self) -> Task | None:
        return task_of_loss(self.loss)

    @property
    def from_logits(self) -> bool:
        return bool(self._config.get("from_logits"))

    @property
    def axis(self) -> int:
        return self._config.get("axis", -1) if self.task == "softmax" else -1

    @property
    def _config(self) -> dict:
        return self.loss.get_config() if self.task else {}

    def is_on(self, tap: TapInfo) -> bool:
        return self.output is not None and self.output.output_index == tap.output_index

    def check(self) -> None:
        """Raises if the loss would read logits as probabilities."""
        expects_probabilities = self.task in ("softmax", "sigmoid") and not self.from_logits
        if (
            expects_probabilities
            and self.output
            and self.output.head in (Head.LINEAR, Head.LOG_SOFTMAX)
        ):
            raise ValueError(
                f"The compiled loss '{self.loss.name}' expects probabilities, but the student's "
                f"output '{self.output.name}' gives logits. Pass a loss with `from_logits=True`, "
                "such as `keras.losses.SparseCategoricalCrossentropy(from_logits=True)`."
            )

    def labelled(self, y: Tree) -> Tensor | None:
        """False at the positions with the loss's `ignore_class`.

        `None` where each example has one label: an ignored one leaves it unlabelled, not unused.
        """
        ignored = self._config.get("ignore_class")
        if ignored is None or self.output is None or self.label_index is None:
            return None
        rank = len(self.output.raw_shape) - 1
        classes = class_numbers(tree.flatten(y)[self.label_index], rank, self.axis)
        return tf.not_equal(classes, ignored) if rank > 1 else None

    def evaluate(
        self, match: LabelMatch, values: TapValues, padding: Sequence[Tensor], counted: Tensor
    ) -> Sum:
        """The loss on this replica's rows, such that total / count follows its `reduction`."""
        masks, y_pred = [mask_of(match.y_pred), *padding], match.y_pred
        if self.output and self.from_logits and self.output.head.value == self.task:
            y_pred = self.output.raw_logits(values)  # Keras loses them at any cast.
        if self.output and self.axis == -1 and isinstance(y_pred, tf.Tensor):
            positions = y_pred if self.output.channel_axis is None else y_pred[..., 0]
            y_pred = _detached(
                y_pred, reduction.joint_mask([*masks, match.sample_weight], positions)
            )
        return _reduced(match._replace(y_pred=y_pred), masks, counted)


def find_label_losses(
    compiled: Compiled, student: TapTable, y: Tree, sample_weight: Tree
) -> list[LabelLoss]:
    """Each compiled loss, with the output and the labels that Keras gives it."""
    found: list[LabelLoss] = []

    def trace(y: Tree, y_pred: Tree, sample_weight: Tree) -> None:
        found.clear()  # A trace that creates variables runs twice.
        outputs, labels = ({id(x): i for i, x in enumerate(tree.flatten(t))} for t in (y_pred, y))
        for match in compiled.match_labels(y, y_pred, sample_weight):
            output = student.by_tap.get(outputs.get(id(match.y_pred), -1))
            label_index = labels.get(id(match.y_true))
            found.append(LabelLoss(match.name, match.loss, match.weight, output, label_index))

    tf.function(trace, autograph=False).get_concrete_function(
        y, student.output_specs, sample_weight
    )
    for label_loss in found:
        label_loss.check()
    return found


def label_loss_on(tap: TapInfo, label_losses: Sequence[LabelLoss]) -> LabelLoss | None:
    return next((label_loss for label_loss in label_losses if label_loss.is_on(tap)), None)


def classes_at(
    tap: TapInfo, label_losses: Sequence[LabelLoss], matches: Sequence[LabelMatch]
) -> Tensor | None:
    """The class number at each position of an output, where its labels give one."""
    for label, match in zip(label_losses, matches, strict=True):
        y, usable = match.y_true, label.is_on(tap) and label.task in ("softmax", None)
        if usable and isinstance(y, tf.Tensor) and y.dtype.is_numeric:
            classes = class_numbers(y, len(tap.shape) - 1, tap.channel_axis or -1)
            if classes.shape.is_compatible_with(tap.shape[:-1]):
                return classes
    return None


def _detached(y_pred: Tensor, keep: Tensor | None) -> Tensor:
    """The same values, with no gradient where `keep` is false: a NaN label there would give NaN."""
    if keep is None:
        return y_pred

    def detached(x: Tensor) -> Tensor:
        return tf.where(
            keep if keep.shape.rank == x.shape.rank else keep[..., None], x, tf.stop_gradient(x)
        )

    result = detached(y_pred)
    if (logits := exact_logits(y_pred)) is not None:
        attach_logits(result, detached(logits))
    return result


def _reduced(match: LabelMatch, masks: list[Tensor | None], counted: Tensor) -> Sum:
    def call(y_true: Tensor, y_pred: Tensor) -> Tensor:
        values = match.loss.call(y_true, y_pred)
        masks.append(mask_of(values))  # From `ignore_class`.
        return values

    unreduced = variant(match.loss, reduction=None, call=call)
    values = tf.cast(unreduced(match.y_true, match.y_pred), tf.float32)
    rows = tf.shape(keras.tree.flatten(match.y_pred)[0])[0]
    if values.shape.rank == 0:  # A loss that took the mean itself.
        values = tf.fill([rows], values)
    return summed(values, match, masks, counted)


def summed(values: Tensor, match: LabelMatch, masks: list[Tensor | None], counted: Tensor) -> Sum:
    """A label loss's values, such that total / count follows its `reduction`."""
    total, count = reduction.reduce(values, masks, match.sample_weight)
    if match.loss.reduction == "mean_with_sample_weight":
        count = reduction.reduce(tf.ones_like(values), masks, match.sample_weight).total
    elif match.loss.reduction in ("sum", "none", None):
        if all(mask is None for mask in masks):  # `reduce` took each row's mean.
            total *= tf.cast(tf.reduce_prod(tf.shape(values)[1:]), tf.float32)
        count = tf.cast(tf.shape(values)[0], tf.float32)
        total *= distribute.total(counted * count)
    return Sum(total, count)
