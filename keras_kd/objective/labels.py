"""The compiled loss: what it says of the task, and its values."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import losses

from keras_kd import distribute
from keras_kd.common.private_api import LabelMatch, attach_mask, mask_of, variant
from keras_kd.common.types import Tensor
from keras_kd.objective import reduction as weighting
from keras_kd.objective.reduction import Sum
from keras_kd.probing.heads import Head
from keras_kd.probing.probe import Port, Readings

_TASKS = {
    losses.binary_crossentropy: "sigmoid",
    losses.binary_focal_crossentropy: "sigmoid",
    losses.categorical_crossentropy: "softmax",
    losses.categorical_focal_crossentropy: "softmax",
    losses.sparse_categorical_crossentropy: "softmax",
    losses.cosine_similarity: "regression",
    losses.huber: "regression",
    losses.log_cosh: "regression",
    losses.mean_absolute_error: "regression",
    losses.mean_absolute_percentage_error: "regression",
    losses.mean_squared_error: "regression",
    losses.mean_squared_logarithmic_error: "regression",
    losses.poisson: "regression",
}


class LabelLoss(NamedTuple):
    """What is known of one compiled loss before training."""

    name: str
    loss: keras.Loss
    weight: float
    output: Port | None  # `None` where the loss takes several outputs at once.
    label_index: int | None

    @property
    def task(self) -> str | None:
        """`"softmax"`, `"sigmoid"`, `"regression"`, or `None` for a loss that does not say."""
        return _TASKS.get(getattr(self.loss, "fn", None))

    @property
    def from_logits(self) -> bool:
        return bool(self._config.get("from_logits"))

    @property
    def axis(self) -> int:
        return self._config.get("axis", -1) if self.task == "softmax" else -1

    @property
    def _config(self) -> dict:
        return self.loss.get_config() if self.task else {}

    def is_on(self, port: Port) -> bool:
        return self.output is not None and self.output.output_index == port.output_index

    def check(self) -> None:
        """Raises if the loss would read logits as probabilities."""
        expects_probabilities = self.task in ("softmax", "sigmoid") and not self.from_logits
        if expects_probabilities and self.output and self.output.head is Head.LINEAR:
            raise ValueError(
                f"The compiled loss '{self.loss.name}' expects probabilities, but the student's "
                f"output '{self.output.name}' gives logits. Pass a loss with `from_logits=True`, "
                "such as `keras.losses.SparseCategoricalCrossentropy(from_logits=True)`."
            )

    def with_logits(self, match: LabelMatch, readings: Readings) -> LabelMatch:
        """Undoes the output's head if the loss expects logits. Keras loses them at any cast."""
        if not (self.from_logits and self.output and self.output.head.value == self.task):
            return match
        reading = readings[self.output.key]
        logits = self.output.raw_logits(reading)
        attach_mask(logits, reading.mask)
        return match._replace(y_pred=logits)


def compiled_task(model: keras.Model) -> str | None:
    """`LabelLoss.task` of the loss that a model with one output was compiled with, if any."""
    loss = getattr(model, "loss", None)
    loss = losses.get(loss) if isinstance(loss, str) else loss
    return _TASKS.get(getattr(loss, "fn", loss)) if callable(loss) else None


def classes_at(
    port: Port, label_losses: Sequence[LabelLoss], matches: Sequence[LabelMatch]
) -> Tensor | None:
    """The class number at each position of an output, where its labels give one."""
    for label, match in zip(label_losses, matches, strict=True):
        y, axis = match.y_true, port.channel_axis
        if not (label.is_on(port) and label.task in ("softmax", None) and isinstance(y, tf.Tensor)):
            continue
        if y.shape.rank == len(port.shape) and axis is not None and y.dtype.is_numeric:
            y = tf.squeeze(y, axis) if y.shape[axis] == 1 else tf.argmax(y, axis)
        if y.dtype.is_numeric and y.shape.is_compatible_with(port.shape[:-1]):
            return tf.cast(y, tf.int32)
    return None


def evaluate(match: LabelMatch, share: Tensor) -> Sum:
    """The loss on this replica's rows, such that total / count follows its `reduction`."""
    masks = [mask_of(match.y_pred)]

    def call(y_true: Tensor, y_pred: Tensor) -> Tensor:
        values = match.loss.call(y_true, y_pred)
        masks.append(mask_of(values))  # From `ignore_class`.
        return values

    unreduced = variant(match.loss, reduction=None, call=call)
    values = tf.cast(unreduced(match.y_true, match.y_pred), tf.float32)
    rows = tf.shape(keras.tree.flatten(match.y_pred)[0])[0]
    if values.shape.rank == 0:  # A loss that took the mean itself.
        values = tf.fill([rows], values)
    total, count = weighting.reduce(values, masks, match.sample_weight)
    if match.loss.reduction == "mean_with_sample_weight":
        count = weighting.reduce(tf.ones_like(values), masks, match.sample_weight).total
    elif match.loss.reduction in ("sum", "none", None):
        if all(mask is None for mask in masks):  # `reduce` took each row's mean.
            total *= tf.cast(tf.reduce_prod(tf.shape(values)[1:]), tf.float32)
        count = tf.cast(rows, tf.float32)
        total *= distribute.total(share * count)
    return Sum(total, count)
