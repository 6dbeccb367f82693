"""A model for a few classes, with one dustbin class for all the others."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops, tree

from keras_kd.common.classes import check_classes, class_numbers
from keras_kd.common.rows import take_rows
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.heads import Head
from keras_kd.teachers.composite import Composite
from keras_kd.teachers.scores import Scores


def make_specialist(generalist: keras.Model, classes: Sequence[int], y: Any) -> Specialist:
    """A specialist on its own copy of the generalist's weights.

    Before any training it gives the generalist's answers, so a second one made the same way is
    the teacher with which a `Distiller` keeps it from overfitting.

    Args:
        generalist: A trained classifier. It is not changed.
        classes: The classes to specialise in.
        y: Integer or one-hot labels in their natural proportions, such as the training set's.

    Example:

    ```python
    specialist = kd.specialists.make_specialist(teacher, [0, 1], y)
    specialist.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    specialist.fit(specialist.half_and_half(x, y).batch(64), shuffle=False)
    ```
    """
    if not (isinstance(generalist, keras.Model) and generalist.built):
        raise ValueError(f"`generalist` must be a trained `keras.Model`. Received: {generalist!r}")
    network = keras.models.clone_model(generalist)
    if not network.built:
        network.build_from_config(generalist.get_build_config())
    network.set_weights(generalist.get_weights())
    share = np.isin(class_numbers(np.asarray(y), rank=1), classes).mean()
    return Specialist(network, classes, float(share))


@keras.saving.register_keras_serializable("keras_kd")
class Specialist(Composite):
    """Gives a logit for each of `classes`, in that order, and a last one for the dustbin.

    The dustbin's probability is the sum of the network's other classes. The logits are those for
    `half_and_half` data; `corrected` turns them into those for natural data.

    Args:
        network: A classifier of all the classes, which training changes.
        classes: The classes to specialise in.
        share: The share of natural data that belongs to them.

    Example:

    ```python
    specialist = kd.specialists.Specialist(student, classes=[0, 1], share=0.4)
    logits = specialist.corrected(specialist(x))  # Of class 0, class 1 and the dustbin
    ```
    """

    def __init__(
        self,
        network: keras.Model,
        classes: Sequence[int],
        share: float,
        *,
        name: str = "specialist",
        trainable: bool = True,
    ) -> None:
        chosen = check_classes(classes)
        if not 0 < share < 1:
            raise ValueError(
                "Some of the labels, but not all, must belong to the specialist's `classes`. "
                f"Received: a share of {share} for classes={classes!r}"
            )
        super().__init__(name, trainable)
        self._scores = Scores(network, "network")
        self.classes, self.share = chosen, share
        self.declare_inputs_of(network)

    def call(self, inputs: Tree, training: bool = False) -> Tensor:
        logits = class_logits(self._scores, inputs, training)
        rest = np.setdiff1d(range(logits.shape[-1]), self.classes)
        if max(self.classes) >= logits.shape[-1] or not rest.size:
            raise ValueError(
                f"`classes` must be some, but not all, of 0 to {logits.shape[-1] - 1}. "
                f"Received: classes={list(self.classes)}"
            )
        dustbin = ops.logsumexp(ops.take(logits, rest, axis=-1), axis=-1, keepdims=True)
        own = ops.take(logits, np.array(self.classes), axis=-1)
        return ops.concatenate([own, dustbin], axis=-1) - self._correction

    def corrected(self, logits: Tensor) -> Tensor:
        """This model's `logits` with `log((1 - share) / share)` added to the dustbin's."""
        return logits + self._correction

    def half_and_half(self, x: Tree, y: Any = None, seed: int | None = None) -> tf.data.Dataset:
        """Single examples, in turn from its own classes and from the rest, with its own labels.

        A pass has each of its own examples once. Arrays are drawn in a new order for each pass.

        Args:
            x: Arrays, or an unbatched and shuffled `tf.data.Dataset` of `(x, integer label)`.
            y: With arrays, their integer or one-hot labels.
            seed: Of the order.
        """
        if isinstance(x, tf.data.Dataset) != (y is None):
            raise ValueError(
                "Pass arrays as `x` and `y`, or a `tf.data.Dataset` of `(x, label)` as `x` alone. "
                f"Received: x of type {type(x).__name__}, y of type {type(y).__name__}"
            )
        dustbin = len(self.classes)
        if y is None:
            examples = x.map(lambda inputs, label: (inputs, self._relabel(label[None])[0]))
            own = examples.filter(lambda _, label: label < dustbin)
            return _in_turn(own, examples.filter(lambda _, label: label == dustbin))

        labels = self._relabel(tf.constant(np.asarray(y)))
        data = tree.map_structure(tf.constant, x), labels
        own, rest = (np.flatnonzero(side) for side in (labels < dustbin, labels == dustbin))
        if not (own.size and rest.size) or any(len(a) != len(labels) for a in tree.flatten(data)):
            raise ValueError(
                "`y` must have a label for each row of `x`, with some in the specialist's classes "
                f"and some not. Received: {own.size} labels in them and {rest.size} others"
            )
        rows = _in_turn(
            *(tf.data.Dataset.from_tensor_slices(i).shuffle(len(i), seed) for i in (own, rest))
        ).apply(tf.data.experimental.assert_cardinality(2 * len(own)))
        return rows.map(lambda row: take_rows(data, row))

    @property
    def _correction(self) -> np.ndarray:
        odds = (1 - self.share) / self.share
        return np.array([0] * len(self.classes) + [math.log(odds)], "float32")

    def _relabel(self, y: Tensor) -> Tensor:
        matches = tf.equal(class_numbers(y, rank=1)[:, None], list(self.classes))
        return tf.argmax(
            tf.cast(tf.pad(matches, [[0, 0], [0, 1]], constant_values=True), "int32"), 1
        )

    def arguments(self) -> dict[str, Any]:
        return {"network": self._scores.model, "classes": self.classes, "share": self.share}


def class_logits(scores: Scores, inputs: Tree, training: bool) -> Tensor:
    """The logits, (batch, classes), of a model that picks one class for each example."""
    logits = scores(inputs, training=training)["logits"]
    if len(logits.shape) != 2 or logits.shape[-1] < 2 or scores.info.head is Head.SIGMOID:
        raise ValueError(
            "Specialists need a model that picks one class out of several for each example. "
            f"Received: a {scores.info.head.value} output of shape {scores.info.shape}"
        )
    return logits


def _in_turn(own: tf.data.Dataset, rest: tf.data.Dataset) -> tf.data.Dataset:
    turns = tf.data.Dataset.range(2).repeat()
    return tf.data.Dataset.choose_from_datasets([own, rest.repeat()], turns)
