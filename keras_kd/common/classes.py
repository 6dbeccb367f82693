"""Labels as class numbers, however they were written."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_kd.common.types import Tensor


def class_numbers(y: Tensor, rank: int, axis: int = -1) -> Tensor:
    """Turns integer, column or one-hot labels into int32.

    Args:
        y: The labels.
        rank: Of the result: 1 for a label for each example, 2 for each position of a sequence.
        axis: Where one-hot labels have their classes.
    """
    y = tf.convert_to_tensor(y)
    if y.shape.rank == rank + 1:
        y = tf.squeeze(y, axis) if y.shape[axis] == 1 else tf.argmax(y, axis)
    return tf.cast(tf.round(y) if y.dtype.is_floating else y, tf.int32)


def check_classes(classes: Sequence[int]) -> tuple[int, ...]:
    """The argument `classes` as a tuple, if it holds different class numbers."""
    chosen = np.asarray(classes)
    whole = chosen.ndim == 1 and chosen.dtype.kind in "iu"
    if not (whole and len(np.unique(chosen)) == len(chosen) and chosen.min() >= 0):
        raise ValueError(
            f"`classes` must be a list of different class numbers. Received: classes={classes!r}"
        )
    return tuple(chosen.tolist())
