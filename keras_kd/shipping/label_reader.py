"""The labels of a comparison, however they were written."""

from typing import NoReturn

import numpy as np

from keras_kd.common.classes import class_numbers
from keras_kd.common.types import Task
from keras_kd.probing.records import TapInfo


class LabelReader:
    """Gives labels as `Tally.add` takes them, and raises where they do not fit the task.

    Args:
        output: What they are the labels of.
        task: As it is tallied, with one sigmoid unit as a softmax of two classes.
        classes: Or labels, or values.
        ignore_class: A class number that stands for no label.
        task_is_guessed: From the first batch's labels, which later ones may refute.
    """

    def __init__(
        self,
        output: TapInfo,
        task: Task,
        classes: int,
        ignore_class: int | None,
        task_is_guessed: bool,
    ) -> None:
        self._output, self._task, self._classes = output, task, classes
        self._ignore_class, self._task_is_guessed = ignore_class, task_is_guessed
        self._saw_minus_one = self._saw_zero = False

    def by_row(self, y: np.ndarray, rows: int) -> np.ndarray:
        """A batch of labels as (rows, width), where a row is an example or one position of it."""
        if y.ndim == len(self._output.shape) and self._output.channel_axis is not None:
            y = np.moveaxis(y, self._output.channel_axis, -1)
        if y.size != rows * self._classes and (self._task != "softmax" or y.size != rows):
            self._refuse(f"a batch of shape {y.shape}")
        return y.reshape(rows, -1)

    def read(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For some rows of `by_row`'s result, their labels, and whether they have one."""
        y = y.astype("float64")
        if not np.isfinite(y).all():
            raise ValueError(
                "The labels in `y` hold NaN or infinity. Give those rows a weight of 0."
            )
        if self._task == "regression":
            return y, np.ones(len(y), bool)
        if self._task == "softmax" and y.shape[1] > 1:
            return self._from_one_hot(y)
        soft_is_fine = self._task == "sigmoid" or self._classes == 2
        if (y != y.round()).any() and (self._task_is_guessed or not soft_is_fine):
            self._refuse(f"a label of {y[y != y.round()][0]:g}")
        ignored = y == self._ignore_class
        largest = self._classes - 1 if self._task == "softmax" else 1
        if (top := y[~ignored].max(initial=0)) > largest:
            raise ValueError(
                f"The labels in `y` may go up to {largest}. If one stands for void, pass it as "
                f"`ignore_class`. Received: {top:g}"
            )
        self._saw_minus_one |= largest == 1 and bool((y[~ignored] == -1).any())
        self._saw_zero |= bool((y.round() == 0).any())
        return y.round().astype(int), ((y >= 0) & ~ignored).all(axis=1)

    def check_signs(self) -> None:
        """Call it after the last batch, as the data may be sorted by its labels."""
        if self._saw_minus_one and not self._saw_zero:
            raise ValueError(
                "The labels in `y` are -1 and 1, but a negative one means that a row has none. "
                "Pass 0 and 1, as `y > 0` gives, or `ignore_class=-1` if that is what is meant."
            )

    def _from_one_hot(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = y.sum(axis=1)
        if y.min() < 0 or sums.max() > 1.05:
            self._refuse("a row of labels that is no distribution")
        return np.asarray(class_numbers(y, rank=1))[:, None], sums > 0

    def _refuse(self, received: str) -> NoReturn:
        raise ValueError(
            f"`y` does not fit a {self._task} output of shape {self._output.shape}. Check the "
            f"labels, or name the `task`. Received: {received}"
        )
