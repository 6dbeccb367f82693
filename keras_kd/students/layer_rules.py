"""What each kind of layer does with channels. To support another kind, add a rule here.

A layer without weights needs none, since its operations are followed one by one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, tree

from keras_kd.common.interception import class_of
from keras_kd.common.private_api import APPLICATION_LAYERS, attention_projections
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.edits import STOCK_LAYERS
from keras_kd.students.channels import Axes, Axis, Ties
from keras_kd.students.configs import resized
from keras_kd.students.operations import blank, contract
from keras_kd.students.readers import Reader, Visit, Window

# The size that an axis of a weight will have. `None` stands for the layer's output.
type Sizes = Callable[[keras.Variable | None, int], int]


class Call(NamedTuple):
    """A traced call of a layer, as its rule sees it."""

    x: Tensor
    axes: Axes  # Of `x`.
    others: list[Axes]  # Of its other arguments that are tensors.
    outputs: list[Tensor]
    options: dict[str, Any]
    ties: Ties
    spend: Callable[[int, Sequence[Axis]], None]  # Takes multiply-adds, and what they grow with.


class Rule:
    """By default a layer takes its width from its input, and its operations are followed."""

    whole: ClassVar[bool] = False  # Whether `connect` stands for all of its operations.

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @property
    def applies(self) -> bool:
        return True

    @property
    def readers(self) -> list[Reader]:
        return []

    def connect(self, call: Call) -> list[Axes]:
        """Ties the layer's channels. If it is `whole`, returns the axes of its outputs."""
        return []

    def config(self, size: Sizes) -> dict[str, Any]:
        """The entries of its config that make it narrower."""
        return {}


class Linear(Rule):
    """The base of the layers that are one kernel, a bias and an activation."""

    whole = True

    @property
    def applies(self) -> bool:
        return not (self.layer.quantization_mode or getattr(self.layer, "lora_enabled", False))

    @property
    def kernel(self) -> keras.Variable:
        return self.layer.weights[0]

    @property
    def bias(self) -> keras.Variable | None:
        return getattr(self.layer, "bias", None)

    def tie_bias(self, ties: Ties, axis: Axis) -> Axis:
        return axis if self.bias is None else ties.tie(axis, *ties.of(self.bias))


class Dense(Linear):
    @property
    def readers(self) -> list[Reader]:
        return [Reader(self.kernel, self.bias, (0,), (1,), lambda visit: visit.x)]

    def connect(self, call: Call) -> list[Axes]:
        ins, outs = call.ties.of(self.kernel)
        call.ties.tie(call.axes[-1], ins)
        call.spend(_elements(call.x) * self.kernel.shape[1], [*call.axes, outs])
        return [(*call.axes[:-1], self.tie_bias(call.ties, outs))]

    def config(self, size: Sizes) -> dict[str, Any]:
        return {"units": size(self.kernel, 1)}


class DenseAtEachStep(Dense):
    def __init__(self, wrapper: layers.TimeDistributed) -> None:
        super().__init__(wrapper.layer)

    @property
    def applies(self) -> bool:
        return class_of(self.layer) is layers.Dense and super().applies

    def config(self, size: Sizes) -> dict[str, Any]:
        return {"layer": resized(self.layer, super().config(size))}


class EinsumDense(Linear):
    @property
    def readers(self) -> list[Reader]:
        x, kernel, result = self._letters
        ins, outs = ([i for i, c in enumerate(kernel) if (c in result) == out] for out in (0, 1))
        read, made = ("".join(kernel[i] for i in axes) for axes in (ins, outs))
        if not (read and made and x.endswith(read) and result == x.removesuffix(read) + made):
            return []

        def inputs(visit: Visit) -> Tensor:
            return tf.reshape(visit.x, [*visit.x.shape[: -len(read)], -1])

        bias = self.bias if sorted(self.layer.bias_axes or "") == sorted(made) else None
        return [Reader(self.kernel, bias, tuple(ins), tuple(outs), inputs)]

    def connect(self, call: Call) -> list[Axes]:
        shapes, operands = [call.x.shape, self.kernel.shape], [call.axes, call.ties.of(self.kernel)]
        axes, sizes, result = contract(call.ties, self.layer.equation, shapes, operands)
        call.spend(math.prod(sizes.values()), list(axes.values()))
        if self.bias is not None:
            for letter, axis in zip(result[::-1], call.ties.of(self.bias)[::-1], strict=False):
                if axis is not None:
                    call.ties.tie(axes[letter], axis)
        return [tuple(axes[letter] for letter in result)]

    def config(self, size: Sizes) -> dict[str, Any]:
        return {"output_shape": _shape(self.layer.get_config()["output_shape"], size)}

    @property
    def _letters(self) -> list[str]:
        return self.layer.equation.replace(" ", "").replace("->", ",").split(",")


class Convolution(Linear):
    """Its groups keep the same places each, unless each has one channel and so can go whole."""

    transposed: ClassVar[bool] = False

    @property
    def readers(self) -> list[Reader]:
        layer, last = self.layer, self.kernel.ndim - 1
        if self._is_depthwise:
            return []
        geometry = layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding
        ins, outs = (last, last - 1) if self.transposed else (last - 1, last)
        window = Window(*geometry, self.transposed)
        return [
            Reader(
                self.kernel,
                self.bias,
                (ins,),
                (outs,),
                self.channels_last_input,
                window,
                self._groups,
            )
        ]

    def connect(self, call: Call) -> list[Axes]:
        ties, x = call.ties, call.axes[self.channel_axis]
        ins, outs = ties.of(self.kernel)[-2:][:: -1 if self.transposed else 1]
        if self._is_depthwise:
            ties.tie(_repeated(x, self.layer.filters // self._groups), outs)
        else:
            ties.tie(ties.tie_across(x, self._groups), ins)
            ties.tie_across(outs, self._groups)
        self.count(call, self.kernel, call.x if self.transposed else call.outputs[0])
        return self.result(call, outs)

    def config(self, size: Sizes) -> dict[str, Any]:
        filters = size(self.kernel, -2 if self.transposed else -1)
        if self._is_depthwise:
            return {"filters": filters, "groups": filters * self._groups // self.layer.filters}
        return {"filters": filters}

    @property
    def channel_axis(self) -> int:
        return 1 if self.layer.data_format == "channels_first" else -1

    def channels_last_input(self, visit: Visit) -> Tensor:
        return visit.x if self.channel_axis == -1 else ops.moveaxis(visit.x, 1, -1)

    def count(self, call: Call, kernel: keras.Variable, at: Tensor) -> None:
        positions = _elements(at) // at.shape[self.channel_axis]
        call.spend(positions * math.prod(kernel.shape), call.ties.of(kernel)[-2:])

    def result(self, call: Call, channels: Axis) -> list[Axes]:
        positions, axes = list(call.axes), list(blank(call.outputs[0]))
        del positions[self.channel_axis]
        call.ties.pin(*positions, *call.ties.of(self.kernel)[:-2])
        axes[self.channel_axis] = self.tie_bias(call.ties, channels)
        return [tuple(axes)]

    @property
    def _groups(self) -> int:
        return getattr(self.layer, "groups", 1)

    @property
    def _is_depthwise(self) -> bool:
        return self._groups > 1 and self.kernel.shape[-2] == 1


class TransposedConvolution(Convolution):
    transposed = True


class DepthwiseConvolution(Convolution):
    @property
    def readers(self) -> list[Reader]:
        return []

    def connect(self, call: Call) -> list[Axes]:
        return self.result(call, self.depthwise(call))

    def config(self, size: Sizes) -> dict[str, Any]:
        return {}

    def depthwise(self, call: Call) -> Axis:
        ins, multiplier = call.ties.of(self.kernel)[-2:]
        call.ties.pin(multiplier)
        self.count(call, self.kernel, call.outputs[0])
        return _repeated(call.ties.tie(call.axes[self.channel_axis], ins), self.kernel.shape[-1])


class SeparableConvolution(DepthwiseConvolution):
    @property
    def readers(self) -> list[Reader]:
        layer, last = self.layer, self.kernel.ndim - 1

        def inputs(visit: Visit) -> Tensor:
            x = tf.cast(self.channels_last_input(visit), self.kernel.dtype)
            geometry = layer.strides, layer.padding, "channels_last", layer.dilation_rate
            return ops.depthwise_conv(x, self.kernel, *geometry)

        return [Reader(layer.pointwise_kernel, self.bias, (last - 1,), (last,), inputs)]

    def connect(self, call: Call) -> list[Axes]:
        ins, outs = call.ties.of(self.layer.pointwise_kernel)[-2:]
        call.ties.tie(self.depthwise(call), ins)
        self.count(call, self.layer.pointwise_kernel, call.outputs[0])
        return self.result(call, outs)

    def config(self, size: Sizes) -> dict[str, Any]:
        return {"filters": size(self.layer.pointwise_kernel, -1)}


class Embedding(Linear):
    """Called with `reverse=True`, it is also a language model's head."""

    _is_head = False

    @property
    def readers(self) -> list[Reader]:
        if not self._is_head:
            return []
        if self.layer.tie_weights:
            return [Reader(self.kernel, None, (1,), (0,), lambda visit: visit.x, tied=True)]
        return [Reader(self.layer.reverse_embeddings, None, (0,), (1,), lambda visit: visit.x)]

    def connect(self, call: Call) -> list[Axes]:
        words, channels = call.ties.of(self.kernel)
        call.ties.pin(words)
        for untied in self.layer.weights[1:]:
            call.ties.tie(call.ties.of(untied)[0], channels)
            call.ties.pin(call.ties.of(untied)[1])
        if not call.options.get("reverse"):
            return [(*blank(call.x), channels)]
        self._is_head = True
        call.spend(
            _elements(call.x) * self.kernel.shape[0], [call.ties.tie(call.axes[-1], channels)]
        )
        return [blank(call.outputs[0])]

    def config(self, size: Sizes) -> dict[str, Any]:
        return {"output_dim": size(self.kernel, 1)}


class Recurrent(Rule):
    """Its gates lie side by side in each weight, each with all of its units."""

    whole = True

    @property
    def readers(self) -> list[Reader]:
        def states(visit: Visit) -> Tensor:
            sequence = tree.flatten(visit.run())[0]
            return sequence[:, ::-1] if self.layer.go_backwards and sequence.ndim > 2 else sequence

        cell = self.layer.cell
        return [
            Reader(cell.kernel, None, (0,), (1,), lambda visit: visit.x),
            Reader(cell.recurrent_kernel, None, (0,), (1,), states, recurrent=True),
        ]

    def connect(self, call: Call) -> list[Axes]:
        ties, cell, gates = (
            call.ties,
            self.layer.cell,
            self.layer.cell.kernel.shape[1] // self.layer.units,
        )
        ties.tie(call.axes[-1], ties.of(cell.kernel)[0])
        ties.pin(*call.axes[:-1], *(ties.of(cell.bias)[:-1] if cell.use_bias else ()))
        side_by_side = ties.tie(*(ties.of(weight)[-1] for weight in cell.weights))
        units = ties.tie(ties.tie_across(side_by_side, gates), ties.of(cell.recurrent_kernel)[0])
        for state in call.others:
            ties.tie(state[-1], units)
        for kernel in cell.kernel, cell.recurrent_kernel:
            call.spend(call.x.shape[1] * math.prod(kernel.shape), ties.of(kernel))
        return [(*blank(output)[:-1], units) for output in call.outputs]

    def config(self, size: Sizes) -> dict[str, Any]:
        return {"units": size(self.layer.cell.recurrent_kernel, 0)}


class Bidirectional(Rule):
    @property
    def applies(self) -> bool:
        return all(isinstance(rule_for(x), Recurrent) for x in self._directions.values())

    def connect(self, call: Call) -> list[Axes]:
        call.ties.tie(
            *(call.ties.of(x.cell.recurrent_kernel)[0] for x in self._directions.values())
        )
        return []

    def config(self, size: Sizes) -> dict[str, Any]:
        units = Recurrent(self.layer.forward_layer).config(size)
        return {key: resized(layer, units) for key, layer in self._directions.items()}

    @property
    def _directions(self) -> dict[str, keras.Layer]:
        return {"layer": self.layer.forward_layer, "backward_layer": self.layer.backward_layer}


class MultiHeadAttention(Rule):
    @property
    def applies(self) -> bool:
        return all(map(rule_for, attention_projections(self.layer)))

    def config(self, size: Sizes) -> dict[str, Any]:
        query, _, _, output = (x.weights[0] for x in attention_projections(self.layer))
        given = self.layer.get_config()["output_shape"]
        follows_query = given is None and size(output, -1) == size(query, 0)
        shape = None if follows_query else _shape(given or output.shape[-1:], size)
        return {"num_heads": size(query, 1), "output_shape": shape}


class GroupQueryAttention(MultiHeadAttention):
    def connect(self, call: Call) -> list[Axes]:
        query, _, _, output = (x.weights[0] for x in attention_projections(self.layer))
        call.ties.tie(call.ties.of(query)[0], call.ties.of(output)[-1])
        return []

    def config(self, size: Sizes) -> dict[str, Any]:
        query, key, _, _ = (x.weights[0] for x in attention_projections(self.layer))
        return {"num_query_heads": size(query, 1), "num_key_value_heads": size(key, 1)}


class GroupNormalization(Rule):
    whole = True

    def connect(self, call: Call) -> list[Axes]:
        layer, axis = self.layer, call.axes[self.layer.axis]
        call.ties.tie(axis, *(call.ties.of(weight)[0] for weight in layer.weights))
        self._one_channel_each = layer.groups == call.x.shape[layer.axis]
        if not self._one_channel_each:
            call.ties.tie_across(axis, layer.groups)
        return [call.axes]

    def config(self, size: Sizes) -> dict[str, Any]:
        return {"groups": size(None, self.layer.axis)} if self._one_channel_each else {}


class Reshape(Rule):
    def config(self, size: Sizes) -> dict[str, Any]:
        return {"target_shape": _shape(self.layer.target_shape, size)}


class Dropout(Rule):
    @property
    def applies(self) -> bool:
        return all(size in (None, 1) for size in self.layer.noise_shape or ())


class LayerScale(Rule):
    def config(self, size: Sizes) -> dict[str, Any]:
        return {"projection_dim": size(self.layer.gamma, 0)}


def _by_rank(name: str, rule: type[Rule]) -> dict[type, type[Rule]]:
    return {getattr(layers, x): rule for n in "123" if hasattr(layers, x := name.format(n))}


_RULES: dict[type, type[Rule]] = {
    layers.Dense: Dense,
    layers.TimeDistributed: DenseAtEachStep,
    layers.EinsumDense: EinsumDense,
    **_by_rank("Conv{}D", Convolution),
    **_by_rank("Conv{}DTranspose", TransposedConvolution),
    **_by_rank("DepthwiseConv{}D", DepthwiseConvolution),
    **_by_rank("SeparableConv{}D", SeparableConvolution),
    **dict.fromkeys([layers.Embedding, layers.ReversibleEmbedding], Embedding),
    **dict.fromkeys([layers.SimpleRNN, layers.GRU, layers.LSTM], Recurrent),
    layers.Bidirectional: Bidirectional,
    layers.MultiHeadAttention: MultiHeadAttention,
    layers.GroupQueryAttention: GroupQueryAttention,
    layers.GroupNormalization: GroupNormalization,
    layers.Reshape: Reshape,
    layers.Dropout: Dropout,
    **dict.fromkeys(
        [layers.BatchNormalization, layers.LayerNormalization, layers.RMSNormalization], Rule
    ),
    **dict.fromkeys([layers.PReLU, layers.Attention, layers.AdditiveAttention], Rule),
    **{kind: LayerScale if kind.__name__ == "LayerScale" else Rule for kind in APPLICATION_LAYERS},
}


def rule_for(layer: keras.Layer) -> Rule | None:
    """`None` for a layer that is not known. A subclass is known only if it adds no method."""
    kind = next(
        x for x in class_of(layer).__mro__ if x in _RULES or any(map(callable, vars(x).values()))
    )
    weightless = class_of(layer) in STOCK_LAYERS and not layer.weights
    rule = _RULES[kind](layer) if kind in _RULES else None
    if rule is None:
        return Rule(layer) if weightless else None
    return rule if rule.applies else None


def _elements(tensor: Tensor) -> int:
    return math.prod(size or 1 for size in tensor.shape)


def _repeated(axis: Axis, times: int) -> Axis:
    return np.repeat(axis, times) if isinstance(axis, np.ndarray) else axis


def _shape(given: Tree, size: Sizes) -> tuple[int | None, ...]:
    """The last axes of the output, as a config gives them. Open sizes stay open."""
    sizes = tree.flatten(given)
    return tuple(x if x in (None, -1) else size(None, i) for i, x in enumerate(sizes, -len(sizes)))
