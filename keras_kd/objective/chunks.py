"""Go through the positions of a batch a few hundred at a time."""

from collections.abc import Callable

import tensorflow as tf
from keras import tree

from keras_kd.common.specs import traced_spec
from keras_kd.common.types import Tensor, Tree

# Enough rows for a matrix product to run at full speed, and at most 64 MiB of scores.
MOST_ROWS, _MOST_SCORES = 256, 2**24


def chunk_size(sequences: Tensor, classes: int) -> int:
    size = max(1, min(MOST_ROWS, _MOST_SCORES // classes))
    return min(size, sequences.shape[:2].num_elements() or size)


def flattened(sequences: Tree) -> Tree:
    """(batch, positions, ...) -> (batch * positions, ...)."""

    def flat(x: Tensor) -> Tensor:
        return tf.ensure_shape(tf.reshape(x, [-1, *x.shape[2:]]), (None, *x.shape[2:]))

    return tree.map_structure(flat, sequences, none_is_leaf=False)


def mapped(function: Callable[[Tensor], Tree], sequences: Tensor, size: int) -> Tree:
    """Applies a function of rows to every position."""
    rows, positions = flattened(sequences), tf.shape(sequences)[:2]
    count, chunk = tf.shape(rows)[0], tf.TensorSpec((size, *rows.shape[1:]), rows.dtype)
    chunks = tf.reshape(tf.pad(rows, [(0, -count % size), (0, 0)]), (-1, *chunk.shape))
    specs = traced_spec(function, chunk)
    results = tf.map_fn(function, chunks, fn_output_signature=specs, parallel_iterations=1)

    def shaped(x: Tensor) -> Tensor:
        rest = x.shape[2:].as_list()
        x = tf.reshape(flattened(x)[:count], [positions[0], positions[1], *rest])
        return tf.ensure_shape(x, (*sequences.shape[:2], *rest))

    return tree.map_structure(shaped, results)


def added_up(
    function: Callable[[Tensor, Tensor], list[Tensor]],
    wanted: Tensor,
    size: int,
    zeros: list[Tensor],
) -> list[Tensor]:
    """The sums of `function(rows, real)` over chunks of the rows that are `wanted`.

    All chunks have one size, as XLA needs. The last is filled with rows that are not `real`.
    """
    count = tf.math.count_nonzero(wanted, dtype=tf.int32)
    order = tf.pad(tf.argsort(tf.cast(~wanted, tf.int32), stable=True), [(0, size)])

    def step(start: Tensor, sums: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        places = start + tf.range(size)
        parts = function(tf.gather(order, places), places < count)
        return start + size, list(map(_added, sums, parts))

    return tf.while_loop(lambda start, _: start < count, step, (0, zeros), parallel_iterations=1)[1]


def _added(total: Tensor, part: Tensor) -> Tensor:
    if isinstance(part, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(total, part.indices[:, None], part.values)
    return tf.ensure_shape(total + part, total.shape)
