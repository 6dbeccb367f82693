"""Try a teacher on a few real rows, to see whether a shortcut would change its answers."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.types import Tensor, Tree
from keras_kd.losses.logits import RULED_OUT
from keras_kd.teachers.base import UnsafeToCache

# What a model that needs one fixed batch size raises on another.
BATCH_ERRORS = (tf.errors.OpError, TypeError, ValueError)
# A GPU rounds the operands of most products to 10 bits, and picks its kernels by their shapes.
TF32_ROUNDING = 3e-3
_TRIED_ROWS = 4
_ROWS_INTERACT = "the teacher's answer for a row depends on the other rows"


def first_rows(batch: Tree) -> Tree:
    return take_rows(batch, slice(_TRIED_ROWS))


def check_rows_independent(
    function: Callable[[Tree], Tree], inputs: Tree, tolerance: float
) -> None:
    """Raises unless a row's answer is the same alone, among real rows, and among outliers.

    Args:
        function: From a batch to its answers.
        inputs: A real batch.
        tolerance: See `answers_match`.
    """
    sample = first_rows(inputs)
    count = count_rows(sample)
    last, behind_outliers = slice(count - 1, count), slice(count, 2 * count)

    def behind(others: Callable[[Tensor], Tensor]) -> Tree:
        both = tree.map_structure(
            lambda x: tf.concat([others(x), x], 0), sample, none_is_leaf=False
        )
        return take_rows(function(both), behind_outliers)

    try:
        expected = behind(tf.identity)
        alone = function(take_rows(sample, last))
        same = answers_match(take_rows(expected, last), alone, tolerance)
        # Batches of one shape are rounded alike, so far less shows here.
        same &= answers_match(expected, behind(_outliers), tolerance / 30)
    except BATCH_ERRORS as error:
        raise UnsafeToCache("the teacher cannot run on other batches than the real ones") from error
    if not same:
        raise UnsafeToCache(_ROWS_INTERACT)


def check_last_row(
    function: Callable[[Tree], Tree], inputs: Tree, answers: Tree, tolerance: float
) -> None:
    """Raises unless the last row of a whole batch gets the same answer alone."""
    last = slice(count_rows(inputs) - 1, None)
    if not answers_match(take_rows(answers, last), function(take_rows(inputs, last)), tolerance):
        raise UnsafeToCache(_ROWS_INTERACT)


def answers_match(first: Tree, second: Tree, tolerance: float) -> bool:
    """Whether two sets of answers differ by at most `tolerance` times the largest value.

    A logit that rules its class out is no measure for the others.
    """
    first, second = tree.flatten(first), tree.flatten(second)
    if len(first) != len(second):
        return False
    for a, b in zip(first, second, strict=True):
        if a.shape != b.shape:
            return False
        if a.dtype.is_floating:  # Top classes may swap on a tie, but follow from these.
            a, b = (tf.cast(x, tf.float32).numpy() for x in (a, b))
            ordinary = np.isfinite(a) & (a > RULED_OUT)
            scale = np.where(ordinary, np.abs(a[ordinary]).max(initial=0.0), np.abs(a))
            with np.errstate(invalid="ignore"):
                close = np.abs(a - b) <= tolerance * np.nan_to_num(scale, posinf=0.0)
            if not np.all(close | np.isclose(a, b, 0, 0, equal_nan=True)):
                return False
    return True


def _outliers(x: Tensor) -> Tensor:
    """Rows that move a batch's mean, maximum and longest text, yet are valid input."""
    if x.dtype == tf.string:
        return tf.strings.join([x] * 3, separator=" ")
    if x.dtype.is_floating or x.dtype == tf.uint8:
        return x * 3 + 1
    if x.shape.rank == 1:
        return tf.zeros_like(x)
    return tf.concat([x[:, :1], tf.zeros_like(x[:, 1:])], 1)  # cuDNN refuses an empty text.
