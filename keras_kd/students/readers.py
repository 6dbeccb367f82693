"""A kernel as a linear map of channels, which can be ranked and refitted."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_kd.common.types import Tensor, Tree


def is_lookup(layer: keras.Layer, options: Mapping[str, Any]) -> bool:
    """Whether a call is an embedding's look-up, and not its use as a head."""
    return isinstance(layer, keras.layers.Embedding) and not options.get("reverse")


class Visit(NamedTuple):
    """A layer that is about to run on the whole sample."""

    layer: keras.Layer
    x: Tensor
    run: Callable[[], Tree]
    mask: np.ndarray | None  # (rows, positions), where `x` is a padded sequence.
    shortcut: Tensor | None  # What the layer's output will be added to.


@dataclasses.dataclass(frozen=True)
class Window:
    """The input positions that a convolution reads for each position of its output."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: str
    transposed: bool

    def patches(self, x: np.ndarray, positions: Sequence[int], chosen: np.ndarray) -> np.ndarray:
        """(chosen, taps, channels), for flat indices into (rows, *positions) of the output."""
        row, *places = np.unravel_index(chosen, (len(x), *positions))
        taps = np.indices(self.sizes).reshape(len(self.sizes), -1)
        indices, inside = [row[:, None]], np.array(True)
        for axis, (old, new) in enumerate(zip(x.shape[1:-1], positions, strict=True)):
            stride, offsets = self.strides[axis], taps[axis] * self.dilations[axis]
            few, many = (old, new) if self.transposed else (new, old)
            padding = max((few - 1) * stride + offsets.max() + 1 - many, 0)
            offsets -= {"valid": 0, "same": padding // 2, "causal": offsets.max()}[self.padding]
            if self.transposed:
                index, rest = np.divmod(places[axis][:, None] - offsets, stride)
            else:
                index, rest = places[axis][:, None] * stride + offsets, 0
            inside = inside & (index >= 0) & (index < old) & (rest == 0)
            indices.append(index.clip(0, old - 1))
        patches = x[tuple(indices)]
        patches[~inside] = 0
        return patches


@dataclasses.dataclass(frozen=True)
class Reader:
    """One kernel of a layer. Its axes other than those in and out are taps, as of a window."""

    kernel: keras.Variable
    bias: keras.Variable | None  # Only one that is simply added to the product.
    in_axes: tuple[int, ...]
    out_axes: tuple[int, ...]
    inputs: Callable[[Visit], Tensor]  # With the channels last, on one axis.
    window: Window | None = None
    groups: int = 1
    recurrent: bool = False  # It reads the layer's own outputs.
    tied: bool = False  # To an embedding, so it must stay as it is.

    @property
    def width(self) -> int:
        """How many channels it reads at once."""
        return math.prod(self.kernel.shape[axis] for axis in self.in_axes)

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        """An array with the kernel's axes, as (taps, in, out)."""
        ins, outs = (math.prod(kernel.shape[i] for i in x) for x in (self.in_axes, self.out_axes))
        return np.asarray(kernel, "float32").transpose(self._order).reshape(-1, ins, outs)

    def assign(self, matrix: np.ndarray) -> None:
        shape = [self.kernel.shape[axis] for axis in self._order]
        self.kernel.assign(matrix.reshape(shape).transpose(np.argsort(self._order)))

    @property
    def _order(self) -> list[int]:
        channels = [*self.in_axes, *self.out_axes]
        return [axis for axis in range(self.kernel.ndim) if axis not in channels] + channels
