"""Read arrays or any Keras data source once, a batch at a time."""

import itertools
import math
from collections.abc import Iterator, Sized

import keras
import scipy.sparse
import tensorflow as tf
from keras import tree

from keras_kd.common.checks import check_count
from keras_kd.common.rows import take_rows
from keras_kd.common.strings import with_text_as_tensors
from keras_kd.common.types import Tree


def as_tensors(batch: Tree) -> tuple:
    """A batch from any data source as a tuple of tensors."""
    parts = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
    if all(isinstance(part, tf.Tensor) for part in parts):
        return parts
    return tree.map_structure(_as_tensor, tuple(map(with_text_as_tensors, parts)))


def batches(
    x: Tree, y: Tree, batch_size: int, steps: int | None, verbose: bool
) -> Iterator[tuple[Tree, Tree, Tree]]:
    """Yields `(x, y, sample_weight)`. The arguments are those of `keras.Model.evaluate`."""
    check_count("batch_size", batch_size)
    if steps is not None:
        check_count("steps", steps)
    source, length = _open(with_text_as_tensors(x), with_text_as_tensors(y), batch_size)
    if length == math.inf and steps is None:
        raise ValueError("`x` never ends. Pass `steps`, the number of batches to read.")
    total = min(length, steps or math.inf) if length is not None else steps
    progress, done = keras.utils.Progbar(total, verbose=int(verbose), interval=0.5), 0
    for done, batch in enumerate(itertools.islice(source, steps), start=1):
        yield keras.utils.unpack_x_y_sample_weight(as_tensors(batch))
        progress.update(done, finalize=False)
    if not done:
        raise ValueError("`x` holds no examples.")
    progress.update(done, finalize=True)


def holds_arrays(x: Tree) -> bool:
    return all(hasattr(leaf, "shape") for leaf in tree.flatten(x))


def _open(x: Tree, y: Tree, batch_size: int) -> tuple[Iterator[Tree], float | None]:
    """The batches, and their number where it is known."""
    if holds_arrays(x):
        data = (x,) if y is None else (x, y)
        rows, *others = {leaf.shape[0] for leaf in tree.flatten(data)}
        if others:
            raise ValueError(
                f"All arrays of `x` and `y` must have the same length. Received: {[rows, *others]}"
            )
        data = tree.map_structure(lambda a: a.tocsr() if scipy.sparse.issparse(a) else a, data)
        starts = range(0, rows, batch_size)
        return (take_rows(data, slice(i, i + batch_size)) for i in starts), len(starts)
    if y is not None or isinstance(x, list | tuple):
        raise ValueError(
            "Pass arrays as `x` and `y`, or a data set of batches as `x` alone. "
            f"Received: x of type {type(x).__name__}, y of type {type(y).__name__}"
        )
    if isinstance(x, tf.data.Dataset):
        count = int(x.cardinality())
        special = {tf.data.INFINITE_CARDINALITY: math.inf, tf.data.UNKNOWN_CARDINALITY: None}
        return iter(x), special.get(count, count)
    if isinstance(x, keras.utils.PyDataset):
        return iter(x), math.inf if x.num_batches is None else x.num_batches
    return iter(x), len(x) if isinstance(x, Sized) else None


def _as_tensor(value: Tree) -> Tree:
    if value is None or isinstance(value, tf.experimental.Optional):
        return None  # Keras passes an absent optional input as an empty `Optional`.
    if tf.is_tensor(value) or isinstance(value, tf.distribute.DistributedValues):
        return value
    return keras.ops.convert_to_tensor(value.toarray() if scipy.sparse.issparse(value) else value)
