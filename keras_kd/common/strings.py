"""Text between TensorFlow, which holds bytes, and Python."""

import contextlib
import numbers
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from keras_kd.common.types import Tree


def decoded(values: np.ndarray) -> np.ndarray:
    """An array of UTF-8 as one of `str`. Numbers, and other bytes such as a JPEG's, stay."""
    if values.dtype != object:
        return values
    try:
        return np.asarray(np.frompyfunc(bytes.decode, 1, 1)(values))
    except UnicodeDecodeError:
        return values


def with_text_as_tensors(data: Tree) -> Tree:
    """Lists, arrays and columns of strings as tensors, wherever they are in tuples and dicts.

    A list of numbers becomes an array, as KerasHub takes labels. Keras takes neither.
    """
    if isinstance(data, Mapping):
        return {key: with_text_as_tensors(value) for key, value in data.items()}
    if _holds_numbers(data):
        with contextlib.suppress(ValueError):  # Rows of unequal lengths.
            return np.asarray(data)
    if _is_text(data):
        return tf.constant(np.asarray(data, object))
    if type(data) in (list, tuple):
        return type(data)(map(with_text_as_tensors, data))
    return data


def _holds_numbers(data: Tree) -> bool:
    first = data[0] if isinstance(data, list) and data else None
    return first is not None and (isinstance(first, numbers.Number) or _holds_numbers(first))


def _is_text(data: Tree) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], str | bytes)
    kind = getattr(getattr(data, "dtype", None), "kind", None)
    return kind in ("O", "S", "T", "U") and _is_text(list(np.asarray(data).flat[:1]))
