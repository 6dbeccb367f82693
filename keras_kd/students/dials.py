"""The ways in which a model can be made smaller and still be built."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_kd.common.interception import all_layers, walk
from keras_kd.students import hub
from keras_kd.students.blocks import Block, find_blocks
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.importance import Importance, reading_layers
from keras_kd.students.tracing import LayerCall

_ALIGNMENT = 8  # Channels, which vector units take at once.
_MAX_POSITIONS = 32  # Of one dial.


class Position(NamedTuple):
    """What a dial does when it is turned this far."""

    share: float  # Of its width or its blocks.
    counts: Mapping[int, int] = {}
    blocks: Sequence[Block] = ()  # Those that are dropped.
    layers: Sequence[keras.Layer] = ()  # Those with weights that go with them.
    config: Mapping[hub.Key, int] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Dial:
    """One decision: a group's width, a block, or a setting of a KerasHub model."""

    positions: Sequence[Position]  # From the teacher's own to the smallest.
    owner: keras.Layer | None = None  # Whose config it sets.

    @property
    def is_depth(self) -> bool:
        return bool(self.positions[-1].blocks)


def is_closed(call: LayerCall) -> bool:
    """Whether a layer without a rule has to be built as it is."""
    outer: LayerCall | None = call
    while outer:
        if hub.is_task(outer.layer) or hub.settings_of(outer.layer):
            # Their configs say how all of it is built, but for a backbone that is not known.
            return outer is not call and hub.is_hub_model(call.layer)
        outer = outer.parent
    return not has_readable_graph(call.layer)


def has_readable_graph(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Sequential):
        return type(layer).call is keras.Sequential.call
    functional = isinstance(layer, keras.Model) and isinstance(layer, keras.Function)
    return functional and not hub.is_hub_model(layer) and is_plain_functional(layer)


def is_plain_functional(model: keras.Model) -> bool:
    """Whether it runs its graph, and no `call` of the user's."""
    owner = next(kind for kind in type(model).__mro__ if "call" in vars(kind))
    return keras.Function in owner.__bases__


def find_dials(graph: ChannelGraph, importance: Importance, fixed: set[int]) -> list[Dial]:
    """All that have more than one position, and cut none of the `fixed` groups."""
    blocks, dials = find_blocks(graph), []
    by_config: set[keras.Layer] = set()
    for owner in _configured(graph.model):
        by_config |= {owner, *all_layers(owner)}
        for setting in hub.settings_of(owner):
            if setting.is_depth:
                dials.append(_of_blocks(graph, owner, setting, blocks, importance))
            else:
                dials.append(_of_setting(graph, owner, setting))
    configured = {group for x in by_config for group in _made_by(graph, x)}
    dials += _of_groups(graph, importance.errors.keys() - configured)
    for block in blocks:
        if _can_be_bypassed(graph, block) and not block.layers & by_config:
            dials.append(Dial([Position(1.0), Position(0.0, {}, [block], list(block.layers))]))
    return [x for x in dials if len(x.positions) > 1 and not fixed & x.positions[-1].counts.keys()]


def _configured(layer: keras.Layer) -> list[keras.Layer]:
    """The KerasHub tasks, backbones and blocks that are built anew from a config of their own."""
    if hub.is_task(layer):
        return [layer, *_configured(layer.backbone)]
    if hub.settings_of(layer):
        return [layer]
    inner = layer.layers if has_readable_graph(layer) else []
    return list(dict.fromkeys(x for child in inner for x in _configured(child)))


def _made_by(graph: ChannelGraph, layer: keras.Layer) -> set[int]:
    """The groups among a layer's outputs. Of heads and their sizes, those are the heads."""
    rule = graph.rules.get(layer)
    readers = rule.readers if rule else []
    return graph.groups.on(graph.weight_axes(x.kernel)[x.out_axes[0]] for x in readers)


def _of_groups(graph: ChannelGraph, groups: set[int]) -> Iterator[Dial]:
    steps: dict[int, int] = collections.defaultdict(lambda: 1)
    for layer in reading_layers(graph):
        for reader in graph.rules[layer].readers:
            axis = graph.weight_axes(reader.kernel)[reader.out_axes[0]]
            gates = (
                reader.kernel.shape[1] // layer.units if isinstance(layer, keras.layers.RNN) else 1
            )
            for group, repeats in graph.groups.repeats(axis).items():
                if len(reader.out_axes) == 1:  # Heads go one by one.
                    step = _ALIGNMENT // math.gcd(_ALIGNMENT, repeats // gates)
                    steps[group] = math.lcm(steps[group], step)
    heads = {x for layer in reading_layers(graph) for x in _made_by(graph, layer)}
    for group in sorted(groups):
        size = graph.groups.sizes[group]
        counts = _widths(size, steps[group] if group in heads else _ALIGNMENT)
        yield Dial([Position(count / size, {group: count}) for count in counts])


def _widths(size: int, step: int) -> list[int]:
    """From `size` down, in multiples of `step` for as long as they are that large."""
    multiples = np.arange(step, size, step)
    if len(multiples) > _MAX_POSITIONS:  # Those near the shares of 1/32, and finer ones below.
        shares = np.r_[1 / 256, 1 / 128, 1 / 64, np.arange(1, _MAX_POSITIONS) / _MAX_POSITIONS]
        multiples = np.r_[step, (shares * size / step).round().clip(1).astype(int) * step]
    return sorted({size, *multiples.tolist(), *range(1, min(step, size))}, reverse=True)


def _of_setting(graph: ChannelGraph, owner: keras.Layer, setting: hub.Setting) -> Dial:
    sized = [x for path, x in walk(owner) if re.match(setting.layers, path) and x in graph.rules]
    sized = [x for x in sized if not isinstance(x, keras.layers.Embedding)]  # Its words stay.
    kernels = [(x.kernel, x.out_axes[0]) for layer in sized for x in graph.rules[layer].readers]
    values = {key: hub.value_of(owner, key) for key in setting.keys}
    whole, positions = values[setting.keys[0]], [Position(1.0)]
    groups: set[int] = set()
    for kernel, place in kernels:
        axis = graph.weight_axes(kernel)[place]
        own = graph.groups.repeats(axis)
        if graph.groups.size(axis, kernel.shape[place], dict.fromkeys(own, 0)):
            return Dial(positions, owner)  # Some of these channels are pinned.
        groups |= own.keys()
    for value in _widths(whole, setting.step)[1:]:
        counts = {group: graph.groups.sizes[group] * value // whole for group in groups}
        config = {key: own * value // whole for key, own in values.items()}
        positions.append(Position(value / whole, counts, config=config))
    return Dial(positions, owner)


def _of_blocks(
    graph: ChannelGraph,
    owner: keras.Layer,
    setting: hub.Setting,
    blocks: Sequence[Block],
    importance: Importance,
) -> Dial:
    """KerasHub's blocks go whole: a transformer's attention together with its MLP."""
    layers = collections.defaultdict(list)
    for path, layer in walk(owner):
        if (name := hub.block_name(setting, path)) and graph.weights_of(layer):
            layers[name].append(layer)
    units = [([x for x in blocks if x.last in own], own) for own in layers.values()]
    units = [unit for unit in units if unit[0]]
    units.sort(key=lambda unit: sum(importance.silencing[x.last] for x in unit[0]))
    (key,), positions = setting.keys, [Position(1.0)]
    whole = hub.value_of(owner, key)
    for gone, (own_blocks, own_layers) in enumerate(units[: whole - 1], start=1):
        _, _, earlier_blocks, earlier_layers, _ = positions[-1]
        dropped = [*earlier_blocks, *own_blocks], [*earlier_layers, *own_layers]
        positions.append(Position(1 - gone / whole, {}, *dropped, {key: whole - gone}))
    return Dial(positions, owner)


def _can_be_bypassed(graph: ChannelGraph, block: Block) -> bool:
    """Whether the sum is a node of a graph that can be built anew, and is no output."""
    call: LayerCall | None = block.sum
    if block.sum.layer in graph.rules:
        call = block.sum.parent
        if any(x is y for x in block.sum.outputs for y in graph.outputs):
            return False
    while call and has_readable_graph(call.layer):
        call = call.parent
    return call is None
