"""Give each loss its taps of both models, and tell it what they hold."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf
from keras import tree

from keras_kd.common.types import Task, Tree
from keras_kd.losses import AttentionMaps, DistillationLoss, LogitLoss, MiniLM
from keras_kd.losses.default import Default, NextTokens, RawOutputs
from keras_kd.losses.logits import same_classes
from keras_kd.objective.agreement import Agreement
from keras_kd.objective.auto_weights import is_auto
from keras_kd.objective.labels import LabelLoss, label_loss_on
from keras_kd.objective.terms import Term
from keras_kd.probing.heads import Head
from keras_kd.probing.records import TapInfo, TapTable
from keras_kd.probing.tasks import TaskConflict, as_probabilities, decide_task


def pair_taps(
    losses: Sequence[DistillationLoss], teacher: TapTable, student: TapTable
) -> list[Term]:
    """A term for each loss, or for a loss that names no taps, one for each output."""
    terms = []
    for loss in losses:
        if loss.teacher_layer is None and loss.student_layer is None:
            pairs = _paired_outputs(teacher, student)
            if not pairs:
                raise ValueError(
                    f"Loss '{loss.name}' cannot tell which outputs belong together: the teacher "
                    f"has {teacher.output_names} and the student has {student.output_names}. Name "
                    'the two that it should compare, as in `SoftTarget(output=("a", "b"))`.'
                )
            twins = [loss] * len(pairs)
        else:
            pairs = _evenly(
                _run_of(teacher, loss.teacher_layer), _run_of(student, loss.student_layer)
            )
            twins = loss.for_pairs(len(pairs))
        for pair, twin in zip(pairs, twins, strict=True):
            terms.append(
                Term(loss, *_made_comparable(loss, *pair), twin=None if twin is loss else twin)
            )
    return terms


def with_task(term: Term, label_losses: Sequence[LabelLoss]) -> Term:
    """The term with the task of its two taps, where those score classes."""
    if not (
        term.reads_scores
        and isinstance(term.teacher, TapInfo)
        and isinstance(term.student, TapInfo)
    ):
        return term
    label_loss = label_loss_on(term.student, label_losses)
    task = label_loss.task if label_loss else None
    if isinstance(term.loss, Default):
        weight = 1.0 if is_auto(term.loss) else term.loss.weight
        if _matches_raw(term, task):
            return Term(RawOutputs(weight), term.teacher, term.student)
        if term.student.is_vocabulary and term.student.projection:
            return with_task(Term(NextTokens(weight), term.teacher, term.student), label_losses)
    if isinstance(term.loss, LogitLoss):
        task = term.loss.head or _task_of_logits(term, label_loss)
    elif task == "regression" and term.teacher.votes:
        raise ValueError(
            "The student is compiled for regression, but the teacher is an ensemble that averages "
            'class probabilities. Make it with `kd.Ensemble(members, task="regression")`.'
        )
    if task not in ("softmax", "sigmoid"):
        return term
    teacher, student = _read_as(task, term.teacher, term.student, label_loss)
    return dataclasses.replace(term, teacher=teacher, student=student, task=task)


def find_agreement(
    terms: Sequence[Term], teacher: TapTable, student: TapTable, label_losses: Sequence[LabelLoss]
) -> Agreement | None:
    """For the first pair of taps or outputs that is known to score the same classes."""
    for term in terms:
        if isinstance(term.loss, LogitLoss):
            return Agreement(term.taps[0], term.taps[1], term.task, term.loss.classes)
    if any(isinstance(term.loss, RawOutputs) for term in terms):
        return None
    for pair in _paired_outputs(teacher, student):
        label_loss = label_loss_on(pair[1], label_losses)
        stated = label_loss.task if label_loss else None
        with contextlib.suppress(TaskConflict):  # No loss depends on the answer.
            task = decide_task(pair, label_loss=stated)
            if task in ("softmax", "sigmoid") and same_classes(pair[0].shape, pair[1].shape):
                return Agreement(*_read_as(task, *pair, label_loss), task, None)
    return None


def _paired_outputs(teacher: TapTable, student: TapTable) -> list[tuple[TapInfo, TapInfo]]:
    """Each output of the student with the teacher's of that name, or else of that position."""
    by_name = {output.name: output for output in teacher.outputs}
    keyed = [isinstance(x.output_specs, Mapping) and len(x.outputs) > 1 for x in (teacher, student)]
    unique = len(by_name) == len(teacher.outputs)
    if unique and all(name in by_name for name in student.output_names):
        return [(by_name[output.name], output) for output in student.outputs]
    if len(teacher.outputs) == len(student.outputs) and not any(keyed):
        return list(zip(teacher.outputs, student.outputs, strict=True))
    if keyed[0] and len(student.outputs) == 1:  # The teacher's other keys are there to be tapped.
        (own,) = student.outputs
        fitting = [x for x in teacher.outputs if same_classes(x.shape, own.shape)]
        if chosen := teacher.main_output or (len(fitting) == 1 and fitting[0]):
            return [(chosen, own)]
    return []


def _evenly(teacher: list[Tree], student: list[Tree]) -> list[tuple[Tree, Tree]]:
    """Each of the shorter run with the layer as far along the longer one: last with last."""
    count = min(len(teacher), len(student))
    ends = (
        [run[(i + 1) * len(run) // count - 1] for i in range(count)] for run in (teacher, student)
    )
    return list(zip(*ends, strict=True))


def _made_comparable(loss: DistillationLoss, teacher: Tree, student: Tree) -> tuple[Tree, Tree]:
    """The taps, read so that their positions and classes are alike, where that is well defined."""
    taps = tree.flatten((teacher, student))
    if isinstance(loss, AttentionMaps | MiniLM):
        return teacher, student
    unlike = len({tap.shape[1:-1] for tap in taps}) > 1
    if unlike and any(tap.is_attention for tap in taps):
        raise ValueError(
            f"Loss '{loss.name}' would blur attention maps of unequal shapes. Use "
            f"`kd.losses.AttentionMaps`. Received: {[tap.shape for tap in taps]}"
        )
    if unlike and all(tap.grid or len(tap.shape) == 4 for tap in taps):
        pair = teacher, student
        return tree.map_structure(lambda x: dataclasses.replace(x, as_map=bool(x.grid)), pair)
    vocabularies = len(taps) == 2 and all(tap.is_vocabulary for tap in taps)
    if vocabularies and isinstance(loss, LogitLoss) and loss.classes is None:
        return teacher.with_width(student.shape[-1]), student
    return teacher, student


def _run_of(table: TapTable, taps: Tree) -> list[Tree]:
    """What a tap or a tuple of taps stands for: several of them, if it has a `*`."""
    if isinstance(taps, tuple):
        runs = [_run_of(table, tap) for tap in taps]
        if len(set(map(len, runs))) > 1:
            raise ValueError(
                f"The {table.role}'s taps {taps} must match equally many layers. "
                f"Received: {list(map(len, runs))}"
            )
        return list(zip(*runs, strict=True))
    if taps is not None:
        return [table.by_tap[tap] for tap in table.matches.get(taps, [taps])]
    if table.main_output is None:
        raise ValueError(
            f"The {table.role} has several outputs, {table.output_names}. "
            "Name one in place of None."
        )
    return [table.main_output]


def _matches_raw(term: Term, label_loss: Task | None) -> bool:
    """Whether the default should match these outputs as they are, for want of known classes."""
    teacher, student = term.taps
    if teacher.width or not tf.TensorShape(teacher.shape).is_compatible_with(student.shape):
        return False  # Only one unit against two classes can be compared at all.
    if label_loss == "regression":
        return student.head is not Head.SOFTMAX
    outputs = [student] if teacher.votes and teacher.votes.assumed else term.taps
    return decide_task(outputs, label_loss=label_loss, override="head") in (None, "regression")


def _task_of_logits(term: Term, label_loss: LabelLoss | None) -> Task:
    """A loss on logits was named, so the outputs score classes, whatever trained them before."""
    outputs = [
        dataclasses.replace(tap, compiled_task=None) if tap.compiled_task == "regression" else tap
        for tap in term.taps
    ]
    task = decide_task(outputs, label_loss=label_loss.task if label_loss else None, override="head")
    if label_loss and task == "regression":
        raise ValueError(
            f"Loss '{term.loss.name}' compares class scores, but the student's output "
            f"'{term.taps[1].name}' is compiled with the regression loss '{label_loss.loss.name}'. "
            "Use `kd.losses.Hint()` for regression, `output=` to distil another output, or "
            "`head=` if these are class scores."
        )
    independent = any(tap.shape[-1] == 1 or tap.head is Head.UNIT_RANGE for tap in outputs)
    return task or ("sigmoid" if independent else "softmax")


def _read_as(
    task: Task, teacher: TapInfo, student: TapInfo, label_loss: LabelLoss | None
) -> tuple[TapInfo, TapInfo]:
    """The two taps, with what follows from the task for their heads and their axis of classes."""
    teacher, squashed = as_probabilities(task, [teacher, student])
    student = student if label_loss and label_loss.from_logits else squashed
    if task == "sigmoid":
        return teacher, student
    # Logits of the same shape have their classes where a softmax or the label loss has them.
    axes = [tap.channel_axis for tap in (teacher, student) if tap.head is Head.SOFTMAX]
    if not axes and label_loss and label_loss.axis != -1:
        axes = [label_loss.axis]
    if len(axes) != 1 or teacher.raw_shape[1:] != student.raw_shape[1:]:
        return teacher, student
    return (
        dataclasses.replace(teacher, channel_axis=axes[0]),
        dataclasses.replace(student, channel_axis=axes[0]),
    )
