"""The real rows on which a teacher is measured and its student refitted."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.batches import as_tensors, batches
from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.strings import with_text_as_tensors
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.padding import PaddingInputs
from keras_kd.probing.preprocessing import own_preprocessor
from keras_kd.probing.taps import declared_inputs

MAX_ROWS = 2048
_MAX_BYTES = 2**27  # Of the inputs.
_BATCH = 64


def read_sample(model: keras.Model, x: Tree) -> Tree:
    """A bounded number of rows as the model's inputs, in one batch. Any labels are left out."""
    parts, rows, size = [], 0, 0
    for inputs, _, _ in batches(_shuffled(x), None, _BATCH, MAX_ROWS, verbose=False):
        if own_preprocessor(model) is not None:
            inputs = as_tensors(
                (keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0],)
            )[0]
        parts.append(inputs := tree.map_structure(_dense, inputs, none_is_leaf=False))
        rows += count_rows(inputs)
        size += sum(4 * math.prod(leaf.shape) for leaf in tree.flatten(inputs) if leaf is not None)
        if rows >= MAX_ROWS or size >= _MAX_BYTES:
            break
    if rows < 2:
        raise ValueError(
            f"`x` must hold at least 2 rows, and should hold hundreds. Received: {rows}"
        )
    padded = any(
        not x.dtype.is_floating and x.dtype != tf.uint8
        for x in tree.flatten(parts[0])
        if x is not None
    )
    whole = tree.map_structure(lambda *x: _joined(x, padded), *parts, none_is_leaf=False)
    return take_rows(whole, slice(MAX_ROWS))


def without_spare_padding(model: keras.Model, inputs: Tree) -> Tree:
    """Cuts off the positions that are padding in every row, if the model takes any length."""
    padding, declared = PaddingInputs(inputs, model), tree.flatten(declared_inputs(model))
    if len(padding.names) != 1 or any(x is None or x.shape[1:2] != (None,) for x in declared):
        return inputs
    mask = np.asarray(padding.mask(padding.names[0]))
    length = max(2, 1 + np.flatnonzero(mask.any(axis=0)).max(initial=0))
    return tree.map_structure(lambda x: x[:, :length] if x.shape == mask.shape else x, inputs)


def _shuffled(x: Tree) -> Tree:
    """Rows from all over arrays, which may be sorted. Other sources are read from their start."""
    x = with_text_as_tensors(x)
    lengths = {getattr(leaf, "shape", (None,))[0] for leaf in tree.flatten(x)}
    if len(lengths) != 1 or not (length := lengths.pop()):
        return x
    rows = np.random.default_rng(0).choice(length, min(length, MAX_ROWS), replace=False)
    return tree.map_structure(lambda leaf: _Rows(leaf, rows), x)


class _Rows:
    """Some rows of an array, which are only read when they are sliced."""

    def __init__(self, array: Tree, rows: np.ndarray) -> None:
        self._array: Tree = (
            array.tocsr() if hasattr(array, "tocsr") else getattr(array, "iloc", array)
        )
        self._rows, self.shape = rows, rows.shape

    def __getitem__(self, part: slice) -> Tensor:
        rows = np.sort(self._rows[part])  # As an HDF5 file needs them.
        if tf.is_tensor(self._array):
            return tf.gather(self._array, rows)
        taken = self._array[rows]
        taken = np.asarray(taken.toarray() if hasattr(taken, "toarray") else taken)
        return tf.constant(taken.astype("float32") if taken.dtype == "float64" else taken)


def _dense(x: Tensor) -> Tensor:
    return tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x


def _joined(parts: tuple[Tensor, ...], padded: bool) -> Tensor:
    """Batches of unequal sizes are padded with zeros if they hold tokens, and else cropped."""
    shapes = np.array([x.shape[1:] for x in parts], int)
    if (shapes != shapes[0]).any():
        size = shapes.max(axis=0) if padded else shapes.min(axis=0)
        parts = tuple(
            tf.pad(x[:, *map(slice, size)], [(0, 0), *((0, max(n, 0)) for n in size - x.shape[1:])])
            for x in parts
        )
    return tf.concat(parts, axis=0)
