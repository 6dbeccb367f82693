"""What was cut, as text."""

import collections
from collections.abc import Iterable

import keras

from keras_kd.common.interception import class_of, walk
from keras_kd.common.tables import Table, printable
from keras_kd.students.blocks import layers_in_order
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.transfer import Pairs

_MAX_NAMES = 3  # In one row.


def describe_cut(teacher: ChannelGraph, student: ChannelGraph, pairs: Pairs) -> str:
    """Each change of a kernel's outputs with the layers that have it, and the totals."""
    paths = {layer: path for path, layer in walk(teacher.model)}
    heirs, changes = {theirs: own for own, theirs in pairs.items()}, collections.defaultdict(list)
    for layer in layers_in_order(teacher):
        if (old := _width(teacher, layer)) is not None:
            new = _width(student, heirs[layer]) if layer in heirs else "dropped"
            if new != old:
                changes[old, new].append(paths[layer])
    rows: list[list] = [
        [_listed(names), str(old), str(new)] for (old, new), names in changes.items()
    ]
    totals = {
        "Parameters": [graph.model.count_params() for graph in (teacher, student)],
        "Multiply-adds for a row": [teacher.cost, student.cost],
    }
    for name, (old_total, new_total) in totals.items():
        rows.append(
            [name, f"{old_total:,}", f"{new_total:,} ({new_total / max(old_total, 1):.1%})"]
        )
    lines = [Table(["Layers", "Teacher", "Student"], rows).text()]
    if teacher.left_whole:
        lines.append(left_whole(teacher))
    return "\n".join(lines)


def left_whole(graph: ChannelGraph) -> str:
    names = (f"{printable(x.name)} ({class_of(x).__name__})" for x in graph.left_whole)
    return f"Left whole, with the channels that touch them: {', '.join(names)}."


def _width(graph: ChannelGraph, layer: keras.Layer) -> str | None:
    rule = graph.rules.get(layer)
    if not (rule and rule.whole):
        return None
    if isinstance(layer, keras.layers.Embedding):
        return str(layer.output_dim)
    shape = graph.first_calls[layer].outputs[0].shape
    if getattr(layer, "data_format", None) == "channels_first":
        return str(shape[1])
    return " x ".join(map(str, shape[-len(rule.readers[0].out_axes) if rule.readers else -1 :]))


def _listed(names: Iterable[str]) -> list[str]:
    names = list(names)
    more = [f"and {len(names) - _MAX_NAMES} more"] * (len(names) > _MAX_NAMES + 1)
    return names[:_MAX_NAMES] + more if more else names
