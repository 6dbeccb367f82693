"""Cut a student from its teacher."""

import math
import numbers
from typing import Any

import keras

from keras_kd.common.types import Tree
from keras_kd.students import hub
from keras_kd.students.blocks import count_blocks, layers_in_order
from keras_kd.students.budget import Cut
from keras_kd.students.building import build_student, check_copies
from keras_kd.students.dials import find_dials, has_readable_graph, is_closed
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.report import describe_cut, left_whole
from keras_kd.students.study import Study, check_model
from keras_kd.students.transfer import Pairs

_BY_HAND = "Build a smaller model yourself, and fill it with `kd.inherit(teacher, student, x)`."


def shrink(
    teacher: keras.Model,
    x: Tree,
    cost: float | None = None,
    *,
    width: float | None = None,
    depth: float | None = None,
    verbose: bool = True,
) -> keras.Model:
    """A smaller model of the teacher's kind, started from the teacher's weights.

    It keeps the channels and blocks that matter most on `x`, and refits each layer by least
    squares to give the teacher's outputs. Distil it afterwards to win back what the cut lost.

    Args:
        teacher: A Functional or Sequential model, or a KerasHub task or backbone. It is not
            changed. A layer of an unknown kind is left whole, with the channels that touch it.
        x: Real inputs, as arrays or any Keras data source. At most 2,048 rows are read.
        cost: The largest share of the teacher's multiply-adds that the student may have. Where to
            cut is then chosen by what each cut would lose.
        width: In place of `cost`, the share of each layer's channels or heads to keep.
        depth: In place of `cost`, the share of the residual blocks to keep.
        verbose: Whether to show progress, and to print what was cut.

    Example:

    ```python
    student = kd.shrink(teacher, x, cost=0.5)
    distiller = kd.Distiller(teacher, student)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """
    check_model("teacher", teacher)
    _check_shares(cost=cost, width=width, depth=depth)
    backbone = teacher.backbone if hub.is_task(teacher) else teacher
    if not (has_readable_graph(teacher) or hub.settings_of(backbone)):
        raise ValueError(
            "`teacher` must be a Functional or Sequential model, or one of the KerasHub models "
            f"that `shrink` knows. {_BY_HAND} Received: a {type(backbone).__name__}"
        )
    study = Study.of(teacher, x, verbose, is_closed)
    cut = choose_cut(study, cost, width, depth)
    student, pairs = build(study, cut)
    study.fill(student, pairs)
    check_copies(study.graph, student.model, study.row)
    if verbose:
        print(describe_cut(study.graph, student, pairs))
    return student.model


def choose_cut(study: Study, cost: float | None, width: float | None, depth: float | None) -> Cut:
    graph = study.graph
    at_outputs = graph.groups.on(axis for x in graph.outputs for axis in graph.axes(x))
    # A backbone's outputs are its hidden width, so they give way where there is no other way.
    choices = [at_outputs, set()] if hub.is_backbone(graph.model) else [at_outputs]
    for fixed in choices if width is None else choices[-1:]:
        cut = Cut(graph, study.importance, find_dials(graph, study.importance, fixed))
        if cost is None:
            _set_by_hand(cut, graph, width, depth)
            return cut
        cut.reach(cost)
        if cut.share <= cost * (1 + 1e-9):
            return cut
    raise _out_of_reach(graph, "cost", cost, cut.share)


def build(study: Study, cut: Cut) -> tuple[ChannelGraph, Pairs]:
    """The student with new weights, and the teacher's layer for each of its own."""
    try:
        student = ChannelGraph(build_student(study.graph, cut), study.row)
    except (NotImplementedError, TypeError, ValueError) as error:
        error.add_note(f"`shrink` builds each layer anew from its `get_config`. {_BY_HAND}")
        raise
    dropped = cut.dropped
    own, theirs = (
        layers_in_order(student),
        [x for x in layers_in_order(study.graph) if x not in dropped],
    )
    if len(own) != len(theirs) or not math.isclose(student.cost, cut.cost, rel_tol=1e-6):
        raise ValueError(
            f"The teacher's config did not give the model that was planned. {_BY_HAND}"
        )
    return student, dict(zip(own, theirs, strict=True))


def _set_by_hand(cut: Cut, graph: ChannelGraph, width: float | None, depth: float | None) -> None:
    if depth is not None:
        backbone = graph.model.backbone if hub.is_task(graph.model) else graph.model
        total = getattr(backbone, "num_layers", 0) if hub.is_hub_model(backbone) else 0
        total = total or count_blocks(graph)
        wanted = total - math.floor(depth * total + 0.5)
        if (dropped := cut.drop_blocks(wanted)) < wanted or (not total and depth < 1):
            raise _out_of_reach(graph, "depth", depth, 1 - dropped / max(total, 1))
    if width is not None:
        if width < 1 and not cut.has_widths:
            raise _out_of_reach(graph, "width", width, 1.0)
        cut.set_width(width)


def _check_shares(**shares: Any) -> None:
    given = {name: share for name, share in shares.items() if share is not None}
    if not given or ("cost" in given and len(given) > 1):
        raise ValueError(
            f"Pass either `cost`, or one or both of `width` and `depth`. Received: {given}"
        )
    for name, share in given.items():
        if not (isinstance(share, numbers.Real) and 0 < float(share) <= 1):
            raise ValueError(
                f"`{name}` must be a share of the teacher's, above 0 and at most 1. "
                f"Received: {name}={share!r}"
            )


def _out_of_reach(graph: ChannelGraph, name: str, share: float | None, least: float) -> ValueError:
    digits = 2 - math.floor(math.log10(least)) if least else 0
    reason = f" {left_whole(graph)} {_BY_HAND}" if graph.left_whole else ""
    return ValueError(
        f"`{name}` must be at least {math.ceil(least * 10**digits - 1e-9) / 10**digits:g} for this "
        f"teacher.{reason} Received: {name}={share!r}"
    )
