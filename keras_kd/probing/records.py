"""A tap as the losses see it: a float32 feature with its channels last, and its mask."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from keras import ops, tree

from keras_kd.common.types import Shape, Task, Tensor, Tree
from keras_kd.losses.logits import IMPOSSIBLE
from keras_kd.probing import heads
from keras_kd.probing.heads import Head
from keras_kd.probing.patches import Grid
from keras_kd.probing.projection import Projection
from keras_kd.probing.votes import Votes


class TapValue(NamedTuple):
    """What one pass shows at one tap."""

    values: Tensor
    logits: Tensor | None
    mask: Tensor | None
    votes: Tensor | None  # The members' logits, at an ensemble's output.
    hidden: Tensor | None = None  # What the tap's `projection` makes the values from.

    @property
    def rows(self) -> Tensor:
        """Their number, without any need to compute a wide head's scores."""
        return ops.shape(self.values if self.hidden is None else self.hidden)[0]


type TapValues = Mapping[str, TapValue]  # By `TapInfo.key`.


@dataclasses.dataclass(frozen=True)
class TapInfo:
    """What holds for one tap in every pass."""

    key: str
    name: str  # For messages, and for labels and weights that come in a dict.
    raw_shape: Shape
    channel_axis: int | None  # `None` where a single channel was squeezed away.
    head: Head
    masked: bool
    output_index: int | None
    votes: Votes | None  # Without their logits, which each `TapValue` has.
    padding: str | None  # The name of the input that is its mask.
    compiled_task: Task | None = None  # That of the loss that its own model has for it.
    head_is_guessed: bool = False  # From the first batch's values, which a later one may refute.
    is_top_k: bool = False  # Only the likeliest classes are known. The others are all alike.
    is_attention: bool = False
    is_vocabulary: bool = False  # Its classes are the tokens that the model reads.
    projection: Projection | None = None  # Of a wide head, whose scores need never exist whole.
    grid: Grid | None = None  # Where its tokens are the patches of an image.
    as_map: bool = False  # Whether it is read as that grid.
    width: int | None = None  # To read a vocabulary with, in place of one padded otherwise.

    @property
    def is_output(self) -> bool:
        return self.output_index is not None

    @property
    def shape(self) -> Shape:
        """The shape of `feature`'s result."""
        shape = [None, *self.raw_shape[1:]]
        channels = 1 if self.channel_axis is None else shape.pop(self.channel_axis)
        if self.as_map and self.grid:
            shape[1:] = self.grid.height, self.grid.width
        return (*shape, self.width or channels)

    def with_width(self, width: int | None) -> TapInfo:
        """A vocabulary without its spare rows, or with more of them, which it rules out."""
        return self if width == self.shape[-1] else dataclasses.replace(self, width=width)

    def feature(self, values: TapValues) -> Tensor:
        """The tap's tensor in float32, with its channels last."""
        feature = self._channels_last(self._values(values[self.key]))
        if self.as_map and self.grid:
            start, height, width = self.grid
            return ops.reshape(feature[:, start : start + height * width], (-1, *self.shape[1:]))
        return feature

    def logits(self, values: TapValues) -> Tensor:
        """`feature`, with a softmax or sigmoid head undone."""
        logits = self._channels_last(self.raw_logits(values))
        if self.width is None:
            return logits
        spare = [(0, 0)] * (len(logits.shape) - 1) + [(0, max(self.width - logits.shape[-1], 0))]
        return ops.pad(logits[..., : self.width], spare, constant_values=IMPOSSIBLE)

    def raw_logits(self, values: TapValues) -> Tensor:
        """`logits`, with the axes as the model has them."""
        value = values[self.key]
        if self.head not in (Head.SOFTMAX, Head.SIGMOID):
            return self._values(value)
        if value.logits is not None:
            return ops.cast(value.logits, "float32")
        probabilities = ops.cast(value.values, "float32")
        if self.head_is_guessed:
            probabilities = heads.nan_unless_probabilities(
                probabilities, self.head, self.channel_axis
            )
        return heads.invert(probabilities, self.head)

    def own_part(self, parts: Tree) -> Tensor | None:
        """This output's entry in the labels or the sample weights, or else their only one."""
        if self.output_index is not None:
            if isinstance(parts, Mapping) and self.name in parts:
                return parts[self.name]
            if isinstance(parts, list | tuple) and self.output_index < len(parts):
                return tree.flatten(parts)[self.output_index]
        given = [part for part in tree.flatten(parts) if part is not None]
        return given[0] if len(given) == 1 else None

    def _values(self, value: TapValue) -> Tensor:
        # Some models give logits in training, and apply their softmax only in inference.
        squashed = self.head is Head.LINEAR and value.logits is not None
        return ops.cast(value.logits if squashed else value.values, "float32")

    def _channels_last(self, feature: Tensor) -> Tensor:
        if self.channel_axis is None:
            return ops.expand_dims(feature, -1)
        if self.channel_axis not in (-1, len(self.raw_shape) - 1):
            return ops.moveaxis(feature, self.channel_axis, -1)
        return feature


@dataclasses.dataclass(frozen=True)
class TapTable:
    """A model's outputs, by their position, and the other taps that were asked for."""

    role: str  # Such as "teacher", for messages.
    by_tap: Mapping[str | int, TapInfo]
    output_specs: Tree
    matches: Mapping[str, list[str]]  # What each tap with a `*` stands for.

    @property
    def outputs(self) -> list[TapInfo]:
        return [info for tap, info in self.by_tap.items() if isinstance(tap, int)]

    @property
    def output_names(self) -> list[str]:
        return [info.name for info in self.outputs]

    @property
    def main_output(self) -> TapInfo | None:
        """The only output, or the one of a dict that is called "logits"."""
        if len(self.outputs) == 1:
            return self.outputs[0]
        keyed = isinstance(self.output_specs, Mapping)
        return next((x for x in self.outputs if keyed and x.name == "logits"), None)


def masks_of(taps: Tree, values: TapValues) -> list[Tensor]:
    return [values[tap.key].mask for tap in tree.flatten(taps) if tap.masked]
