"""The residual blocks of a traced model, and the order of its layers."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import keras

from keras_kd.common.types import Tensor
from keras_kd.students.graph import ChannelGraph, Step
from keras_kd.students.tracing import LayerCall

_SUMS = ("Add", "AddV2")
_COPIES = ("Cast", "Identity")


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """The branch `f` of `x + f(x)`, which can be dropped."""

    layers: frozenset[keras.Layer]  # Those with weights.
    last: keras.Layer  # The last with a kernel, through which all of the branch's effect goes.
    steps: frozenset[int]
    sum: LayerCall  # In which the addition is made.


class Shortcut(NamedTuple):
    """Where a tensor shows that a later layer's output is added to."""

    layer: keras.Layer
    is_input: bool


def find_blocks(graph: ChannelGraph) -> list[Block]:
    """In the order in which they run."""
    results = {_made_by(graph, x) for x in graph.outputs}
    users = collections.defaultdict(list)
    needed = set(map(graph.maker, graph.outputs))
    for step in reversed(graph.steps):
        for source in step.inputs if step in needed else []:
            users[source].append(step)
            needed.add(source)
    calls = collections.Counter(call.layer for call in graph.calls)
    blocks = []
    for total, trunk, end in _sums(graph):
        branch = _between(trunk, end)
        reading = [x for x in branch if x.kind == "layer" and graph.rules[x.call.layer].readers]
        own = {*branch, total}
        layers = frozenset(layer for step in branch for layer in step.owners)
        private = all(user in own for step in branch if step.live for user in users[step])
        alone = all(calls[x] == 1 for x in (*layers, total.call.layer))
        if reading and private and alone and not results & set(branch):
            blocks.append(
                Block(
                    layers, reading[-1].call.layer, frozenset(x.index for x in branch), total.call
                )
            )
    return blocks


def count_blocks(graph: ChannelGraph) -> int:
    """Those too that change the shape, and so cannot be dropped."""
    sums = {total for total, _, end in _sums(graph) if _linear_end(graph, end)}
    return max(len(sums), len(find_blocks(graph)))


def find_shortcuts(graph: ChannelGraph) -> dict[keras.Layer, Shortcut]:
    """For each kernel whose output goes straight into a sum, the other operand, if it ran first.

    A BatchNorm between the two has the same entry.
    """
    shown: dict[Step, tuple[int, Shortcut]] = {}
    for layer, call in graph.first_calls.items():
        sides = (call.start, True, call.inputs), (call.end, False, call.outputs)
        for time, is_input, tensors in sides:
            step = graph.maker(tensors[0]) if tensors and layer is not graph.model else None
            if step and time < shown.get(_original(step), (time + 1,))[0]:
                shown[_original(step)] = time, Shortcut(layer, is_input)
    found: dict[keras.Layer, Shortcut] = {}
    for _, trunk, end in _sums(graph):
        calls = _linear_end(graph, end)
        if not calls or trunk not in shown or trunk.outputs[0].shape != end.outputs[0].shape:
            continue
        time, shortcut = shown[trunk]
        if time <= calls[0].start and all(graph.first_calls[x.layer] is x for x in calls):
            found |= {call.layer: shortcut for call in calls}
    return found


def following_norms(graph: ChannelGraph) -> dict[keras.Layer, keras.Layer]:
    """For each kernel whose output goes straight into a BatchNorm, that BatchNorm."""
    ends = (graph.maker(call.outputs[0]) for call in graph.calls if _is_batch_norm(call))
    return {
        calls[0].layer: calls[1].layer
        for x in ends
        if x and len(calls := _linear_end(graph, x)) == 2
    }


def layers_in_order(graph: ChannelGraph) -> list[keras.Layer]:
    """Those with weights, each after all that it depends on. Dropping a block moves no other."""
    order: dict[keras.Layer, None] = {}
    ends = [step for x in graph.outputs if (step := graph.maker(x))]
    seen: set[Step] = set()
    waiting = [(step, False) for step in reversed(ends + graph.steps)]
    while waiting:
        step, ready = waiting.pop()
        if ready:
            order |= dict.fromkeys(step.owners)
        elif step not in seen:
            seen.add(step)
            sources = sorted(step.inputs, key=lambda source: not source.live)
            waiting += [(step, True), *((source, False) for source in reversed(sources))]
    return [layer for layer in order | dict.fromkeys(graph.first_calls) if graph.weights_of(layer)]


def _sums(graph: ChannelGraph) -> Iterator[tuple[Step, Step, Step]]:
    """Each sum of two tensors that depend on the data, with the earlier and the later one."""
    for step in graph.steps:
        if step.kind in _SUMS and len(step.inputs) == 2 and all(x.live for x in step.inputs):
            first, second = sorted(step.inputs, key=lambda x: _original(x).index)
            yield step, _original(first), second


def _original(step: Step) -> Step:
    while step.kind in _COPIES and step.inputs:
        step = step.inputs[0]
    return step


def _between(start: Step, end: Step) -> list[Step]:
    """The steps that lead from `start` to `end`, with those that only give them their weights."""
    found, waiting = set(), [end]
    while waiting:
        if (step := waiting.pop()).index > start.index and step not in found:
            found.add(step)
            waiting += step.inputs
    reached = {start}
    for step in (steps := sorted(found, key=lambda x: x.index)):
        if reached.intersection(step.inputs):
            reached.add(step)
    return [x for x in steps if x in reached or not x.live] if end in reached else []


def _linear_end(graph: ChannelGraph, step: Step) -> list[LayerCall]:
    """The kernel, and any BatchNorm after it, whose result `step` is with no activation."""
    step, calls = _original(step), []
    if _is_batch_norm(step.call) and _made_by(graph, step.call.outputs[0]) is step:
        calls = [step.call]
        step = _made_by(graph, step.call.inputs[0]) or step
    layer = step.call.layer
    linear = step.kind == "layer" and getattr(layer, "activation", None) is keras.activations.linear
    return [step.call, *calls] if linear and len(graph.rules[layer].readers) == 1 else []


def _made_by(graph: ChannelGraph, tensor: Tensor) -> Step | None:
    return (step := graph.maker(tensor)) and _original(step)


def _is_batch_norm(call: LayerCall) -> bool:
    return type(call.layer) is keras.layers.BatchNormalization and bool(call.outputs)
