"""Warn early when the teacher knows nothing about the data."""

import collections
import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_kd.common.classes import class_numbers
from keras_kd.common.types import Tensor, Tree
from keras_kd.objective import reduction

_ENOUGH, _AT_LEAST = 256, 32


class ChanceCheck:
    """Scores the teacher on the first labelled batches, from targets that training needs anyway."""

    def __init__(self) -> None:
        self.done = False
        self._right = 0
        self._labels: collections.Counter[int] = collections.Counter()
        self._answers: collections.Counter[int] = collections.Counter()

    def observe(self, decisions: Tensor, y: Tree, masks: Sequence[Tensor | None]) -> None:
        """Takes the teacher's decisions, the labels, and what says which of them count."""
        numeric = isinstance(y, tf.Tensor) and y.dtype != tf.string and tf.size(y) > 0
        labels = np.asarray(class_numbers(y, decisions.ndim) if numeric else [])
        answers = np.asarray(decisions)
        if labels.size != answers.size:  # These are no labels of the classes.
            self.done = True
            return
        labels = labels.reshape(answers.shape)
        kept = np.asarray(reduction.joint_mask([*masks, labels >= 0], decisions))
        answers, labels = answers[kept], labels[kept]
        self._right += int(np.sum(answers == labels))
        for counter, values in (self._labels, labels), (self._answers, answers):
            counter.update(dict(zip(*np.unique(values, return_counts=True), strict=True)))
        if self._labels.total() >= _ENOUGH and self._varied:
            self.conclude()

    def conclude(self) -> None:
        """Gives the verdict on what was seen, if that is enough for one."""
        seen = self._labels.total()
        if self.done or seen < _AT_LEAST:
            return
        self.done = True
        accuracy = self._right / seen
        chance = sum(n * self._answers[label] for label, n in self._labels.items()) / seen**2
        if self._varied and accuracy < min(chance + (1 - chance) / 10, 2 * chance + 3 / seen):
            warnings.warn(
                f"The teacher scores near chance on this data: {accuracy:.0%} right on the first "
                f"{seen} labels, where guessing gives {chance:.0%}. Check that its weights are "
                "loaded, and that it gets inputs on the scale it was trained on "
                "(`teacher_preprocessing`).",
                stacklevel=2,
            )

    @property
    def _varied(self) -> bool:
        # On labels that are nearly all alike, as in sorted data, a good teacher equals guessing.
        return max(self._labels.values()) < 0.9 * self._labels.total()
