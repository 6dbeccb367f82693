"""Find the teacher's layer for each layer of a student that the user built."""

import collections
import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_kd.common.interception import class_of, walk
from keras_kd.students.blocks import find_blocks, layers_in_order
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.importance import Importance
from keras_kd.students.transfer import Pairs, paired_weights

# What it costs to leave a layer out, next to 1 for the most important block.
_LONE_LAYER = 1e3
_OTHER_ACTIVATION = 10.0
_OTHER_NAME = 1e-6
_GEOMETRY = ("kernel_size", "strides", "dilation_rate", "data_format", "go_backwards")


def match_layers(teacher: ChannelGraph, student: ChannelGraph, importance: Importance) -> Pairs:
    """By name where both have the same layers. Otherwise in order, without the idlest blocks."""
    theirs, own = layers_in_order(teacher), layers_in_order(student)
    paths = [{layer: path for path, layer in walk(x.model)} for x in (teacher, student)]
    by_path = {paths[0].get(layer): layer for layer in theirs}
    if len(own) == len(theirs) and all(paths[1].get(layer) in by_path for layer in own):
        pairs = {layer: by_path[paths[1].get(layer)] for layer in own}
        if all(_fits(student, x, teacher, pairs[x]) for x in own):
            return pairs

    # costs[i][j] is that of giving the student's first j layers some of the teacher's first i.
    skips, spare = _skips(teacher, theirs, importance), len(theirs) - len(own)
    costs: list[dict[int, tuple[float, int, int]]] = [{} for _ in range(len(theirs) + 1)]
    costs[0][0] = 0.0, 0, 0
    for i, layer in enumerate(theirs):
        for j, (cost, _, _) in costs[i].items():
            moves = [(end, j, cost + price) for end, price in skips[i] if end - j <= spare]
            if j < len(own) and _fits(student, own[j], teacher, layer):
                moves.append((i + 1, j + 1, cost + _unlikeness(own[j], layer)))
            for end, done, total in moves:
                if total < costs[end].get(done, (math.inf,))[0]:
                    costs[end][done] = total, i, j
    if len(own) not in costs[-1]:
        stuck = own[min(max(max(found, default=0) for found in costs), len(own) - 1)]
        raise ValueError(
            "`student` must have some of the teacher's layers, in their order, with the same "
            "kernel sizes and strides and at most as many channels. Received: no match for its "
            f"{class_of(stuck).__name__} '{stuck.name}', of {[x.shape for x in stuck.weights]}"
        )
    pairs, i, j = {}, len(theirs), len(own)
    while i:
        _, i, before = costs[i][j]
        if before < j:
            pairs[own[before]] = theirs[i]
        j = before
    return dict(reversed(pairs.items()))


def _fits(
    student: ChannelGraph, own: keras.Layer, teacher: ChannelGraph, theirs: keras.Layer
) -> bool:
    if class_of(own).__name__ != class_of(theirs).__name__:
        return False
    if any(getattr(own, name, None) != getattr(theirs, name, None) for name in _GEOMETRY):
        return False
    rule = student.rules.get(own)
    read = {id(x.kernel): x.in_axes for x in rule.readers} if rule else {}
    for weight, source in paired_weights(student.weights_of(own), teacher.weights_of(theirs)):
        sizes = enumerate(zip(weight.shape, source.shape, strict=False))
        wider = any(new > old and i not in read.get(id(weight), ()) for i, (new, old) in sizes)
        if wider or weight.ndim != source.ndim:
            return False
    calls = student.first_calls[own], teacher.first_calls[theirs]
    if (own in student.heads) != (theirs in teacher.heads):
        return False
    if rule and rule.whole:  # Both must work at the same positions.
        shapes = [call.outputs[0].shape for call in calls]
        axes = teacher.axes(calls[1].outputs[0])
        same = (a == b or isinstance(x, np.ndarray) for a, b, x in zip(*shapes, axes, strict=False))
        return len(shapes[0]) == len(shapes[1]) and all(same)
    return True


def _unlikeness(own: keras.Layer, theirs: keras.Layer) -> float:
    activations = {getattr(layer, "activation", None) for layer in (own, theirs)}
    return _OTHER_ACTIVATION * (len(activations) > 1) + _OTHER_NAME * (own.name != theirs.name)


def _skips(
    teacher: ChannelGraph, layers: Sequence[keras.Layer], importance: Importance
) -> dict[int, list[tuple[int, float]]]:
    """For each layer's place, the places that can be jumped to, each with its cost."""
    places, blocks = {layer: index for index, layer in enumerate(layers)}, find_blocks(teacher)
    largest = max(importance.silencing.values(), default=0.0) or 1.0
    skips = collections.defaultdict(list)
    for index in range(len(layers)):
        # Of a plain chain, the later layers go first: the head can do without them.
        skips[index].append((index + 1, _LONE_LAYER + 1 - index / len(layers)))
    for block in blocks:
        start, *_, last = [
            min(places[x] for x in block.layers),
            max(places[x] for x in block.layers),
        ]
        if last - start + 1 == len(block.layers):
            price = importance.silencing[block.last] / largest
            skips[start].append((last + 1, price))
            if any(
                isinstance(x, keras.layers.LayerNormalization) for x in layers[last + 1 : last + 2]
            ):
                skips[start].append((last + 2, price))
    return skips
