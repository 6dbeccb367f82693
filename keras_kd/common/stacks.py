"""Several batches of one shape, along a further first axis. All of it happens on the host."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.host import on_host
from keras_kd.common.types import Tensor, Tree


def stacked[T](items: Sequence[T]) -> list[tuple[T, int]]:
    """Each run of items with the same shapes as a stack, with its length. One alone stays as is."""

    def form(item: T) -> object:
        leaves = [x for x in tree.flatten(item) if x is not None]
        dense = all(isinstance(x, tf.Tensor) for x in leaves)
        return [x.shape.as_list() for x in leaves] if dense else object()

    if len(items) == 1:
        return [(items[0], 1)]
    runs = (list(run) for _, run in itertools.groupby(items, form))
    return [(_stack(run) if len(run) > 1 else run[0], len(run)) for run in runs]


def unstacked(stack: Tree, length: int) -> Iterator[Tree]:
    for index in range(length):
        yield stack if length == 1 else _mapped(operator.itemgetter(index), stack)


def as_rows(stack: Tree) -> Tree:
    return _mapped(lambda x: tf.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), stack)


def as_stack(rows: Tree, length: int) -> Tree:
    return _mapped(lambda x: tf.reshape(x, (length, len(x) // length, *x.shape[1:])), rows)


class StackReader:
    """`stacked` for the next batches of a `tf.data` iterator, in one call from Python."""

    def __init__(self) -> None:
        self._rows = tf.function(_next_rows, autograph=False)

    @staticmethod
    def takes(iterator: Iterator[Tree]) -> bool:
        """Whether its batches differ in their number of rows at most."""
        specs = (
            tf.nest.flatten(iterator.element_spec)
            if isinstance(iterator, tf.data.Iterator)
            else [None]
        )
        return all(
            isinstance(x, tf.TensorSpec) and x.shape.rank and x.shape[1:].is_fully_defined()
            for x in specs
        )

    def __call__(self, iterator: tf.data.Iterator, count: int) -> list[tuple[Tree, int]]:
        with on_host():
            leaves, sizes = self._rows(iterator, count)
            found, starts = [], np.zeros(len(leaves), int)
            for size, run in itertools.groupby(sizes.numpy().tolist()):
                length = len(list(run))
                stops = starts + length * np.array(size)
                rows = [x[start:stop] for x, start, stop in zip(leaves, starts, stops, strict=True)]
                batch, starts = tf.nest.pack_sequence_as(iterator.element_spec, rows), stops
                found.append((as_stack(batch, length) if length > 1 else batch, length))
        return found


def _next_rows(iterator: tf.data.Iterator, count: int) -> tuple[list[Tensor], Tensor]:
    """Each part's rows in up to `count` batches, and how many each batch has of each."""
    specs = tf.nest.flatten(iterator.element_spec)
    arrays = [
        tf.TensorArray(x.dtype, 0, True, infer_shape=False, element_shape=(None, *x.shape[1:]))
        for x in [*specs, tf.TensorSpec((1, len(specs)), tf.int32)]
    ]

    def read(index: Tensor, arrays: list) -> tuple[Tensor, list]:
        batch = iterator.get_next_as_optional()

        def written() -> tuple[Tensor, list]:
            leaves = tf.nest.flatten(batch.get_value())
            parts = [*leaves, [[tf.shape(x)[0] for x in leaves]]]
            return index + 1, [x.write(index, part) for x, part in zip(arrays, parts, strict=True)]

        return tf.cond(batch.has_value(), written, lambda: (tf.constant(count), arrays))

    _, arrays = tf.while_loop(
        lambda index, _: index < count, read, (0, arrays), parallel_iterations=1
    )
    *leaves, sizes = (array.concat() for array in arrays)
    return leaves, sizes


def _stack(items: Sequence[Tree]) -> Tree:
    stacks: dict[tuple, Tensor] = {}  # The teacher's `x` is mostly the student's too.

    def stack(*leaves: Tensor) -> Tensor:
        if (key := tuple(map(id, leaves))) not in stacks:
            stacks[key] = tf.stack(leaves)
        return stacks[key]

    with on_host():
        return tree.map_structure(stack, *items, none_is_leaf=False)


def _mapped(function: Callable[[Tensor], Tensor], values: Tree) -> Tree:
    with on_host():
        return tree.map_structure(function, values, none_is_leaf=False)
