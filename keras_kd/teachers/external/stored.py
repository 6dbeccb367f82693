"""Answers that travel in the batch as the teacher."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.checks import check_count
from keras_kd.common.types import Tensor, Tree
from keras_kd.teachers.external.base import External, StandIn

_ROUNDING = 2e-2  # Of a sum of probabilities that were stored in 16 bits.
_LEAST = 1e-12  # The probability that a stored 0 stands for.


@keras.saving.register_keras_serializable("keras_kd")
class Stored(External):
    """A teacher's answers that you have already: they are `x[key]` in each batch.

    The student gets the rest of `x`, unwrapped if that is one entry and it takes one tensor. So
    `predict` and the exported file need no answers.

    Args:
        key: Of the logits, probabilities or values, or of a dict of them whose keys are taps.
        indices: For a top k, the key of its class numbers. `x[key]` then holds those classes'
            probabilities or log-probabilities, taken before the cut. The student is free to share
            what is left among the other classes.
        num_classes: With `indices`, how many classes there are.

    Example:

    ```python
    data = {"images": x, "answers": teacher.predict(x)}
    distiller = kd.Distiller(kd.teachers.Stored("answers"), student)
    distiller.compile("adam", loss)
    distiller.fit(data, y)
    scores = distiller.predict(x)
    ```
    """

    def __init__(
        self, key: str, *, indices: str | None = None, num_classes: int | None = None
    ) -> None:
        if not (isinstance(key, str) and isinstance(indices, str | None)):
            raise TypeError(
                "`key` and `indices` must be keys of `x`, which are strings. "
                f"Received: {type(key).__name__} and {type(indices).__name__}"
            )
        if (indices is None) != (num_classes is None):
            raise ValueError(
                "A top k needs both `indices` and `num_classes`. "
                f"Received: indices={indices!r}, num_classes={num_classes!r}"
            )
        self.name = self.key = key
        self.indices = indices
        self.num_classes = None if indices is None else check_count("num_classes", num_classes)

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,) if self.indices is None else (self.key, self.indices)

    @functools.cached_property
    def model(self) -> keras.Model:
        return StoredModel(self, self.name)

    def get_config(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("key", "indices", "num_classes")}

    def answers(self, x: Tree) -> Tree:
        if not (isinstance(x, Mapping) and x.keys() > set(self.keys)):
            raise ValueError(
                f"The teacher is stored in the batch, so `x` must be a dict of {list(self.keys)} "
                f"and the student's input. Received: {list(x) if isinstance(x, Mapping) else x}"
            )
        answers = tree.map_structure(lambda values: tf.cast(values, tf.float32), x[self.key])
        if self.num_classes is None:
            return answers
        return _from_top_k(answers, tf.cast(x[self.indices], tf.int32), self.num_classes)

    def meet(self, x: Tree) -> None:
        """Raises if a real batch holds no answers."""
        answers = self.answers(x)
        if self.indices is not None and np.isnan(answers).all():
            raise ValueError(
                f"`x[{self.key!r}]` must hold the largest probabilities or log-probabilities of a "
                f"softmax over {self.num_classes} classes, `x[{self.indices!r}]` their numbers. "
                "Logits do not tell how much is left for the other classes: apply `log_softmax` "
                f"before the cut. Received: {np.ravel(x[self.key])[:3]}..."
            )


class StoredModel(StandIn):
    source: Stored

    @property
    def gives_top_k(self) -> bool:
        return self.source.indices is not None

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        return self.source.answers(inputs)


def _from_top_k(values: Tensor, classes: Tensor, count: int) -> Tensor:
    """Log-probabilities of all classes, the others' all alike. NaN in a row that is no top k."""
    k = values.shape[-1]
    if not values.shape.is_compatible_with(classes.shape) or k > count:
        raise ValueError(
            f"A top k needs values and `indices` of one shape, with k at most {count}. "
            f"Received: {values.shape} and {classes.shape}"
        )
    is_log = tf.reduce_max(values, -1, keepdims=True) <= 0
    p = tf.where(is_log, tf.exp(values), values)
    left, least = 1 - tf.reduce_sum(p, -1, keepdims=True), tf.reduce_min(p, -1, keepdims=True)
    known = (classes >= 0) & (classes < count)
    valid = (left > -_ROUNDING) & (left < (count - k) * least + _ROUNDING) & (least >= 0) & known
    other = tf.math.log(tf.maximum(tf.minimum(left / max(count - k, 1), least), _LEAST))

    top = tf.reshape(tf.where(is_log, values, tf.math.log(tf.maximum(p, _LEAST))), (-1, k))
    columns = tf.reshape(tf.where(known, classes, 0), (-1, k))
    rows = tf.range(tf.shape(top)[0])[:, None] + tf.zeros_like(columns)
    log_p = tf.tile(tf.reshape(other, (-1, 1)), (1, count))
    log_p = tf.tensor_scatter_nd_update(log_p, tf.stack([rows, columns], -1), top)
    log_p = tf.reshape(log_p, tf.concat([tf.shape(values)[:-1], [count]], 0))
    log_p = tf.ensure_shape(log_p, (*values.shape[:-1], count))
    return tf.nn.log_softmax(tf.where(tf.reduce_all(valid, -1, keepdims=True), log_p, np.nan))
