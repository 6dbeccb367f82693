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


def pool_larger(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both maps at one size: along each axis, the larger is average-pooled."""
    sizes = smaller_sizes(first, second)
    return mean_pool_to(first, sizes), mean_pool_to(second, sizes)


def smaller_sizes(first: Tensor, second: Tensor) -> list[Tensor]:
    return [
        min(a, b) if isinstance(a, int) and isinstance(b, int) else ops.minimum(a, b)
        for a, b in zip(sizes_of(first), sizes_of(second), strict=True)
    ]


def max_pool_to(maps: Tensor, sizes: Sequence[Tensor]) -> Tensor:
    return _pool_to(maps, sizes, mean=False)


def mean_pool_to(maps: Tensor, sizes: Sequence[Tensor]) -> Tensor:
    return _pool_to(maps, sizes, mean=True)


def resample_weights(weights: Tensor, like: Tensor) -> Tensor:
    """A mask or weights for the positions of `like`. A window with any zero in it gets 0."""
    weights, sizes = ops.cast(weights, "float32")[..., None], tuple(ops.shape(like)[1:])
    zeros = max_pool_to(ops.cast(ops.equal(weights, 0), "float32"), sizes)
    return (mean_pool_to(weights, sizes) * (1 - zeros))[..., 0]


def _pool_to(maps: Tensor, sizes: Sequence[Tensor], mean: bool) -> Tensor:
    """Adaptive pooling, whose windows overlap where the old size is no multiple of the new.

    Keras's own needs sizes that are known while tracing.
    """
    pairs = list(zip(sizes_of(maps), sizes, strict=True))
    if all(_known_equal(old, new) for old, new in pairs):
        return maps
    if all(isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in pairs):
        window = tuple(old // new for old, new in pairs)
        pool = ops.average_pool if mean else ops.max_pool
        return pool(maps, window, window, data_format="channels_last")
    for axis, (old, new) in enumerate(pairs, start=1):
        cells = ops.expand_dims(ops.arange(new), 1)
        first, last = cells * old // new, ((cells + 1) * old - 1) // new
        places = first + ops.arange((old - 1) // new + 2)
        windows = ops.take(maps, ops.minimum(places, last), axis)
        if mean:
            shares = ops.cast(places <= last, "float32") / ops.cast(last - first + 1, "float32")
            later_axes = [None] * (len(maps.shape) - axis - 1)
            maps = ops.sum(windows * shares[(..., *later_axes)], axis=axis + 1)
        else:
            maps = ops.max(windows, axis=axis + 1)
    return maps


def _known_equal(first: Tensor, second: Tensor) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first == second
