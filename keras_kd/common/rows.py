"""Count and pick the rows of a batch."""

from collections.abc import Sequence

import tensorflow as tf
from keras import tree

from keras_kd.common.private_api import attach_mask, mask_of
from keras_kd.common.types import Tensor, Tree


def count_rows(batch: Tree) -> int:
    return next(x for x in tree.flatten(batch) if x is not None).shape[0]


def take_rows(batch: Tree, rows: slice | Sequence[int] | Tensor) -> Tree:
    """A slice of each tensor or array in `batch`, or the rows with these numbers. Masks follow."""

    def take(x: Tensor) -> Tensor:
        if not isinstance(rows, slice):
            taken = tf.gather(x, rows)
        elif isinstance(x, tf.SparseTensor):
            start, stop, _ = rows.indices(x.shape[0])
            taken = tf.sparse.slice(
                x, [start] + [0] * (x.shape.rank - 1), [stop - start, *x.shape[1:]]
            )
        else:
            taken = x[rows]
        if (mask := mask_of(x)) is not None:
            attach_mask(taken, take(mask))
        return taken

    return tree.map_structure(take, batch, none_is_leaf=False)
