"""What a Distiller is made of, as text."""

from collections.abc import Mapping, Sequence

import keras
from keras import tree

from keras_kd.common.schedules import Schedulable, is_schedule
from keras_kd.common.types import Tree
from keras_kd.losses import DistillationLoss
from keras_kd.objective.auto_weights import is_auto
from keras_kd.objective.terms import Term
from keras_kd.probing import taps
from keras_kd.shipping.tables import Table


def describe(
    models: Mapping[str, keras.Model],
    losses: Sequence[DistillationLoss],
    auto_weights: Sequence[float],
    terms: Sequence[Term],
    alpha: Schedulable,
) -> str:
    """Two tables: the models, and the losses. Without `terms`, the shapes are not known yet."""
    sizes = [
        [role, model.name, f"{model.count_params():,}" if taps.is_built(model) else "?"]
        for role, model in models.items()
    ]
    rows = []
    for loss, found in zip(losses, auto_weights, strict=True):
        own = [term for term in terms if term.loss is loss]
        sides = [_ports([term.teacher for term in own]), _ports([term.student for term in own])]
        if not own:
            sides = [_taps(loss.teacher_layer), _taps(loss.student_layer)]
        adapter = f"{loss.count_params():,}" if loss.weights else "none" if own else "?"
        weight = f"auto: {found:.3g}" if is_auto(loss) and found else _setting(loss.weight)
        rows.append([loss.name, *sides, adapter, weight])
    header = ["Loss", "Teacher's tap", "Student's tap", "Adapter parameters", "Weight"]
    return "\n\n".join(
        [
            Table(["Model", "Name", "Parameters"], sizes, labels=2).text(),
            Table(header, rows, labels=3).text(),
            f"Alpha, the weight of a compiled label loss: {_setting(alpha)}",
        ]
    )


def _ports(ports: Tree) -> str:
    return "\n".join(f"{port.name or 'output'} {port.shape}" for port in tree.flatten(ports))


def _taps(wanted: Tree) -> str:
    return "\n".join("output" if tap is None else str(tap) for tap in tree.flatten(wanted))


def _setting(value: Schedulable | str) -> str:
    return type(value).__name__ if is_schedule(value) else str(value)
