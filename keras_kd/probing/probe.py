"""One model as the losses see it: float32 features, channels last, with their masks."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf
from keras import ops, tree

from keras_kd.common.private_api import attach_mask
from keras_kd.common.repairs import follow_masks
from keras_kd.common.specs import spec_of
from keras_kd.common.types import Shape, Tensor, Tree
from keras_kd.probing import heads, taps
from keras_kd.probing.channel_order import follow_layout
from keras_kd.probing.heads import Head
from keras_kd.probing.preprocessing import is_preprocessed, preprocess
from keras_kd.probing.votes import Votes, votes_of


class Reading(NamedTuple):
    """What one pass shows at one tap."""

    values: Tensor
    logits: Tensor | None
    mask: Tensor | None
    votes: Tensor | None  # The members' logits, at an ensemble's output.


Readings: TypeAlias = Mapping[str, Reading]


@dataclasses.dataclass(eq=False)
class Port:
    """What holds for one tap in every pass."""

    key: str  # Of its `Reading`.
    name: str  # For messages.
    raw_shape: Shape
    channel_axis: int | None  # `None` where a single channel was squeezed away.
    head: Head
    masked: bool
    output_index: int | None
    votes: Votes | None  # Without their logits, which each `Reading` has.

    @property
    def shape(self) -> Shape:
        """The shape of `feature`'s result."""
        shape = [None, *self.raw_shape[1:]]
        channels = 1 if self.channel_axis is None else shape.pop(self.channel_axis)
        return (*shape, channels)

    def feature(self, reading: Reading) -> Tensor:
        """The reading in float32, with channels last."""
        return self._channels_last(ops.cast(reading.values, "float32"))

    def logits(self, reading: Reading) -> Tensor:
        """`feature`, with a softmax or sigmoid head undone."""
        return self._channels_last(self.raw_logits(reading))

    def raw_logits(self, reading: Reading) -> Tensor:
        """`logits`, with the axes as the model has them."""
        if self.head not in (Head.SOFTMAX, Head.SIGMOID):
            return ops.cast(reading.values, "float32")
        if reading.logits is None:
            return heads.invert(ops.cast(reading.values, "float32"), self.head)
        return ops.cast(reading.logits, "float32")

    def expect_sigmoid(self) -> None:
        """The task has independent labels, so values within [0, 1] are a sigmoid's."""
        if self.head is Head.UNIT_RANGE:
            self.head = Head.SIGMOID

    def _channels_last(self, feature: Tensor) -> Tensor:
        if self.channel_axis is None:
            return ops.expand_dims(feature, -1)
        if self.channel_axis not in (-1, len(self.raw_shape) - 1):
            return ops.moveaxis(feature, self.channel_axis, -1)
        return feature


class Reader:
    """Runs a model once for a batch, and reads its outputs and the given taps."""

    def __init__(
        self,
        role: str,
        model: keras.Model,
        preprocessing: Callable | None,
        wanted: Collection[taps.Tap],
    ) -> None:
        self.role = role
        self.model = model
        self.preprocesses = is_preprocessed(model, preprocessing)
        self._preprocessing = preprocessing
        self.ports: dict[str | int, Port] = {}
        self.outputs: list[Port] = []
        self.output_specs: Tree = None
        self._taps = [tap for tap in dict.fromkeys(wanted) if tap is not None]

    def inputs(self, x: Tree, training: bool = False) -> Tree:
        """What `read` takes, from the batch's `x`."""
        return preprocess(self.model, self._preprocessing, x, training)

    def read(self, inputs: Tree, training: bool) -> tuple[Tree, dict[str, Reading]]:
        """Returns the outputs and the readings. The first call must be traced; it finds `ports`."""
        with follow_masks(self.model) as find_mask, follow_layout(self.model) as channels_first:
            outputs, tapped = taps.record(self.model, inputs, self._taps, training)
        flat_outputs = tree.flatten(outputs)
        for output in flat_outputs:
            if find_mask(output) is not None:
                attach_mask(output, find_mask(output))  # For the label loss and the metrics.
        tensors = dict(enumerate(flat_outputs)) | tapped
        readings = {
            repr(tap): _reading(tensor, find_mask(tensor))
            for tap, tensor in tensors.items()
            if tf.is_tensor(tensor)
        }
        if not self.ports:
            self._find_ports(outputs, tensors, readings, channels_first)
        return outputs, readings

    def settle_heads(self, x: Tree, ports: Collection[Port]) -> None:
        """Runs the model on real rows, if the graph left the head of one of `ports` open."""
        unknown = [port for port in ports if port.head is Head.UNKNOWN]
        if not unknown:
            return
        with keras.StatelessScope():
            _, readings = self.read(self.inputs(x), training=False)
        for port in unknown:
            port.head, axis = heads.head_from_values(readings[port.key].values)
            port.channel_axis = axis or port.channel_axis

    def _find_ports(
        self,
        outputs: Tree,
        tensors: dict[str | int, Tensor],
        readings: dict[str, Reading],
        channels_first: Callable[[Tensor], bool],
    ) -> None:
        names = taps.output_names(self.model, outputs)
        positions = {id(output): index for index, output in enumerate(tree.flatten(outputs))}
        ports = {}
        for tap, tensor in tensors.items():
            if repr(tap) not in readings:
                continue
            values, _, mask, _ = readings[repr(tap)]
            votes = votes_of(values)
            if values.shape.rank is None:
                raise ValueError(
                    f"The rank of the {self.role}'s tap {tap!r} is unknown. "
                    "Give the tensor a shape with `tf.ensure_shape`."
                )
            squeezed = values.shape.rank == (1 if mask is None else mask.shape.rank)
            ports[tap] = Port(
                key=repr(tap),
                name=names[tap] if isinstance(tap, int) else tap,
                raw_shape=tuple(values.shape),
                channel_axis=None if squeezed else 1 if channels_first(tensor) else -1,
                head=heads.head_from_graph(values),
                masked=mask is not None,
                output_index=positions.get(id(tensor)),
                votes=votes._replace(logits=None) if votes else None,
            )
        self.outputs = [port for tap, port in ports.items() if isinstance(tap, int)]
        self.output_specs = spec_of(outputs)
        # A tap on an output's own layer shares that output's port, and so what is learnt of it.
        self.ports = {
            tap: port if port.output_index is None else ports[port.output_index]
            for tap, port in ports.items()
        }


def masks_of(ports: Tree, readings: Readings) -> list[Tensor]:
    return [readings[port.key].mask for port in tree.flatten(ports) if port.masked]


def _reading(tensor: Tensor, mask: Tensor | None) -> Reading:
    if isinstance(tensor, tf.RaggedTensor):
        mask = tf.sequence_mask(tensor.row_lengths()) if tensor.shape.rank > 2 else None
        tensor = tensor.to_tensor()
    elif isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tensor)
    votes = votes_of(tensor)
    return Reading(tensor, heads.exact_logits(tensor), mask, votes.logits if votes else None)
