"""What a Distiller is made of, as text."""

from collections.abc import Sequence

from keras import tree

from keras_kd.common.batches import as_tensors
from keras_kd.common.schedules import Schedulable, is_schedule
from keras_kd.common.specs import any_batch_like
from keras_kd.common.tables import Table
from keras_kd.common.types import Tree
from keras_kd.losses.default import Default, NextTokens, RawOutputs
from keras_kd.objective.auto_weights import is_auto
from keras_kd.objective.terms import Term
from keras_kd.probing import taps
from keras_kd.teachers.external.base import External
from keras_kd.training.plan import TrainingPlan
from keras_kd.training.setup import Setup


def describe(setup: Setup, plan: TrainingPlan | None, x: Tree) -> str:
    """Two tables: the models, and the losses."""
    terms = plan.objective.terms if plan else _terms_before_training(setup, x)
    sizes = [
        [role, model.name, f"{model.count_params():,}" if taps.is_built(model) else "?"]
        for role, model in setup.models.items()
    ]
    if isinstance(given := setup.teacher.given, External):
        sizes[0][1:] = given.name, "?"
    rows: list[list] = []
    for loss, found in zip(setup.losses, setup.auto_weights.values, strict=True):
        own = [term for term in terms if term.loss is loss]
        if isinstance(loss, Default) and plan:  # Which has settled what each output holds.
            rows += [
                [x.loss.name, *_shapes([x]), "none", _setting(x.loss.weight)]
                for x in terms
                if isinstance(x.loss, RawOutputs | NextTokens)
            ]
            if not own:
                continue
        name = (
            f"{loss.name} or {RawOutputs.NAME}"
            if isinstance(loss, Default) and not plan
            else loss.name
        )
        sides = _shapes(own) if own else [_taps(loss.teacher_layer), _taps(loss.student_layer)]
        adapter = f"{loss.count_params():,}" if loss.weights else "none" if own else "?"
        weight = f"auto: {found:.3g}" if is_auto(loss) and found else _setting(loss.weight)
        rows.append([name, *sides, adapter, weight])
    header = ["Loss", "Teacher's tap", "Student's tap", "Adapter parameters", "Weight"]
    return "\n\n".join(
        [
            Table(["Model", "Name", "Parameters"], sizes, labels=2).text(),
            Table(header, rows, labels=3).text(),
            f"Alpha, the weight of a compiled label loss: {_setting(setup.alpha)}",
        ]
    )


def _terms_before_training(setup: Setup, x: Tree) -> Sequence[Term]:
    """For inputs like `x`, or else like the student's own. Without either there are none."""
    if x is not None:
        return setup.build_on(as_tensors((x,))[0])
    if setup.teacher.needs_rows or setup.teacher.preprocesses or setup.student.preprocesses:
        return []
    declared = taps.declared_inputs(setup.student.model)
    return [] if declared is None else setup.build(any_batch_like(declared))


def _shapes(terms: Sequence[Term]) -> list[list[str]]:
    sides = [term.teacher for term in terms], [term.student for term in terms]
    return [[f"{tap.name} {tap.shape}" for tap in tree.flatten(side)] for side in sides]


def _taps(wanted: Tree) -> list[str]:
    return ["output" if tap is None else str(tap) for tap in tree.flatten(wanted)]


def _setting(value: Schedulable | str) -> str:
    return type(value).__name__ if is_schedule(value) else str(value)
