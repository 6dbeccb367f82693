"""A generalist and its specialists as one model."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kd.common.checks import check_count
from keras_kd.common.rows import take_rows
from keras_kd.common.types import Tensor, Tree
from keras_kd.specialists.consensus import consensus
from keras_kd.specialists.specialist import Specialist, class_logits
from keras_kd.teachers.composite import Composite
from keras_kd.teachers.scores import Scores


@keras.saving.register_keras_serializable("keras_kd")
class Combined(Composite):
    """Predicts the probabilities with the least KL divergence from its models' answers.

    A specialist runs, and counts, only for the rows where one of its classes is among the
    generalist's `top_n`. Its dustbin is corrected here. Taps reach into the generalist.

    Args:
        generalist: The classifier that the specialists were made from.
        specialists: Trained `Specialist`s. Their classes may overlap, and need not cover all.
        top_n: How many of the generalist's classes call on specialists.

    Example:

    ```python
    specialists = [kd.specialists.make_specialist(teacher, c, y) for c in ([0, 1], [2, 3])]
    probabilities = kd.specialists.Combined(teacher, specialists).predict(x)
    ```
    """

    def __init__(
        self,
        generalist: keras.Model,
        specialists: Sequence[Specialist],
        top_n: int = 1,
        *,
        name: str = "combined",
        trainable: bool = True,
    ) -> None:
        listed = isinstance(specialists, list | tuple) and specialists
        if not (listed and all(isinstance(x, Specialist) for x in specialists)):
            raise TypeError(
                "`specialists` must be a list of models from `make_specialist`. "
                f"Received: specialists={specialists!r}"
            )
        super().__init__(name, trainable)
        self.supports_jit = False  # A specialist's number of rows depends on the data.
        self._scores: Scores = Scores(generalist, "generalist")
        self.specialists: list[Specialist] = list(specialists)
        self.top_n = check_count("top_n", top_n)
        self.declare_inputs_of(generalist)

    @property
    def generalist(self) -> keras.Model:
        return self._scores.model

    def call(self, inputs: Tree, training: bool = False) -> Tensor:
        general = class_logits(self._scores, inputs, training)
        classes, clusters = general.shape[-1], [list(x.classes) for x in self.specialists]
        if max(self.top_n - 1, *map(max, clusters)) >= classes:
            raise ValueError(
                f"`top_n` and the specialists' classes must fit the generalist's {classes} "
                f"classes. Received: top_n={self.top_n}, classes up to {max(map(max, clusters))}"
            )
        owners = np.array([np.isin(range(classes), cluster) for cluster in clusters]).T
        active = tf.reduce_any(tf.gather(owners, tf.math.top_k(general, self.top_n).indices), 1)
        special = [
            _on_rows(specialist, inputs, active[:, index], training)
            for index, specialist in enumerate(self.specialists)
        ]
        return keras.activations.softmax(consensus(general, special, active, clusters))

    def arguments(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("generalist", "specialists", "top_n")}


def _on_rows(specialist: Specialist, inputs: Tree, chosen: Tensor, training: bool) -> Tensor:
    """The specialist's corrected logits for the chosen rows, and zeros for the others."""
    rows = tf.where(chosen)
    zeros = tf.zeros((tf.shape(chosen)[0], len(specialist.classes) + 1))

    def run() -> Tensor:
        subset = take_rows(inputs, rows[:, 0])
        logits = specialist.corrected(specialist(subset, training=training))
        return tf.tensor_scatter_nd_update(zeros, rows, logits)

    return tf.cond(tf.size(rows) > 0, run, lambda: zeros)
