"""Where a vision transformer's tokens were the cells of a map."""

import collections
from typing import Any, NamedTuple

import tensorflow as tf

from keras_kd.common.types import Tensor

_MOST_OTHERS = 16  # Class, distillation and register tokens.


class Grid(NamedTuple):
    start: int  # Of the patches among the tokens.
    height: int
    width: int


def grid_of(tokens: Tensor) -> Grid | None:
    """Follows a traced sequence back to the map that was flattened into it."""
    count = tokens.shape[1]
    parts: list[int] = []
    waiting, seen = collections.deque([tokens.op] if count else []), {tokens.op}
    while waiting:
        parts = parts or _joined_lengths(waiting[0], count)
        op = waiting.popleft()
        if size := _flattened(op, count):
            cells = size[0] * size[1]
            if not parts:
                return Grid(0, *size) if cells == count else None
            # In the longest part, any class token comes before the patches.
            return Grid(sum(parts[: parts.index(max(parts)) + 1]) - cells, *size)
        sources = {x.op: None for x in op.inputs if x.op not in seen}
        seen.update(sources)
        waiting += sources
    return None


def _joined_lengths(op: Any, count: int) -> list[int]:
    """Of the sequences that `op` joins into one of `count` tokens, if that is what it does."""
    if op.type != "ConcatV2" or op.outputs[0].shape.rank != 3:
        return []
    *sequences, axis = op.inputs
    lengths = [x.shape[1] for x in sequences]
    rest = count - sum(filter(None, lengths))  # A reshape to -1 leaves the patches' unknown.
    fits = lengths.count(None) == (rest > 0) and rest >= 0
    return [x or rest for x in lengths] if fits and tf.get_static_value(axis) in (1, -2) else []


def _flattened(op: Any, count: int) -> tuple[int, int] | None:
    if op.type != "Reshape" or (op.inputs[0].shape.rank, op.outputs[0].shape.rank) != (4, 3):
        return None
    (_, height, width, channels), (_, cells, depth) = op.inputs[0].shape, op.outputs[0].shape
    fits = (
        min(height or 0, width or 0) > 1 and cells in (None, height * width) and channels == depth
    )
    return (height, width) if fits and 0 <= count - height * width <= _MOST_OTHERS else None
