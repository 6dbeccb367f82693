"""Operations on feature maps of shape (batch, *positions, channels)."""

import math
from collections.abc import Sequence

from keras import ops

from keras_kd.common.types import Shape, Tensor

# Below this squared norm a vector counts as zero; the gradient of `rsqrt` is still finite here.
_NEGLIGIBLE = 1e-20


def check_ranks(name: str, teacher: Shape, student: Shape) -> None:
    if len(teacher) != len(student):
        raise ValueError(
            f"Loss '{name}' needs taps of the same rank. "
            f"Received: teacher {tuple(teacher)}, student {tuple(student)}"
        )


def check_positions(name: str, teacher: Shape) -> None:
    if len(teacher) < 3:
        raise ValueError(
            f"Loss '{name}' compares maps of shape (batch, *positions, channels). Use `Hint` for "
            f"vectors. Received: teacher {tuple(teacher)}"
        )


def check_widths(name: str, teacher: Shape, student: Shape) -> None:
    """Guards against a broadcast where a loss meets other widths than it was built for."""
    if tuple(teacher) != tuple(student):
        raise ValueError(
            f"Loss '{name}' was built for other widths. Use one loss object for each pair of taps "
            f"or outputs. Received: teacher {tuple(teacher)}, student {tuple(student)}"
        )


def sizes_of(maps: Tensor) -> tuple[Tensor, ...]:
    """The length of each axis between the batch and the channels."""
    return tuple(ops.shape(maps)[1:-1])


def flatten_positions(maps: Tensor) -> Tensor:
    """(batch, *positions, channels) -> (batch, positions, channels)."""
    batch, *sizes, channels = ops.shape(maps)
    return ops.reshape(maps, (batch, math.prod(sizes), channels))


def filled_share(mask: Tensor | None) -> Tensor:
    """The share of each example's positions that are not padding."""
    if mask is None:
        return 1.0
    return ops.mean(ops.cast(mask, "float32"), axis=tuple(range(1, len(mask.shape))))


def gram(first: Tensor, second: Tensor) -> Tensor:
    """(batch, positions, m) and (batch, positions, n) -> the channels' products, (batch, m, n)."""
    return ops.matmul(ops.swapaxes(first, 1, 2), second)


def unit_vectors(x: Tensor, axis: int) -> Tensor:
    """Scales `x` to length 1 along `axis`. A zero vector stays zero and gets no gradient."""
    squared = ops.sum(ops.square(x), axis=axis, keepdims=True)
    return x * ops.where(squared < _NEGLIGIBLE, 0.0, ops.rsqrt(ops.maximum(squared, _NEGLIGIBLE)))


def resize(maps: Tensor, sizes: Sequence[Tensor]) -> Tensor:
    """Interpolates linearly along each axis."""
    for axis, (old, new) in enumerate(zip(sizes_of(maps), sizes, strict=True), start=1):
        if _known_equal(old, new):
            continue
        # As the height of an image, whose width is one and whose channels are all later axes.
        shape = ops.shape(maps)
        columns = ops.reshape(maps, (math.prod(shape[:axis]), old, 1, math.prod(shape[axis + 1 :])))
        columns = ops.image.resize(columns, (new, 1), data_format="channels_last")
        maps = ops.reshape(columns, (*shape[:axis], new, *shape[axis + 1 :]))
    return maps


def max_pool_to(maps: Tensor, sizes: Sequence[Tensor]) -> Tensor:
    """Max-pools down to `sizes`. Windows overlap where the old size is no multiple of the new."""
    pairs = list(zip(sizes_of(maps), sizes, strict=True))
    if all(_known_equal(old, new) for old, new in pairs):
        return maps
    if all(isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in pairs):
        window = tuple(old // new for old, new in pairs)
        return ops.max_pool(maps, window, window, data_format="channels_last")
    for axis, (old, new) in enumerate(pairs, start=1):
        first, last = _windows(old, new)
        windows = ops.minimum(first + ops.arange((old - 1) // new + 2), last)
        maps = ops.max(ops.take(maps, windows, axis), axis=axis + 1)
    return maps


def mean_pool_to(maps: Tensor, sizes: Sequence[int]) -> Tensor:
    """Averages down to `sizes`, over the windows of `max_pool_to`.

    Keras's adaptive pooling would need sizes that are known while tracing.
    """
    for axis, (old, new) in enumerate(zip(sizes_of(maps), sizes, strict=True), start=1):
        first, last = _windows(old, new)
        inside = ops.cast((first <= ops.arange(old)) & (ops.arange(old) <= last), "float32")
        shares = inside / ops.sum(inside, axis=1, keepdims=True)
        maps = ops.moveaxis(ops.tensordot(maps, shares, [[axis], [1]]), -1, axis)
    return maps


def _windows(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last old position of each new one, as columns."""
    cells = ops.expand_dims(ops.arange(new), 1)
    return cells * old // new, ((cells + 1) * old - 1) // new


def _known_equal(first: Tensor, second: Tensor) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first == second
