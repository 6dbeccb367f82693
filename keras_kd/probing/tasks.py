"""Decide whether a pair of taps scores one class out of several, or independent labels."""

from keras_kd.losses.logits import LogitLoss
from keras_kd.objective.labels import LabelLoss
from keras_kd.objective.terms import Term
from keras_kd.probing.heads import Head
from keras_kd.probing.probe import Port

_STATED = {Head.SOFTMAX: "softmax", Head.SIGMOID: "sigmoid"}


def settle_task(term: Term, label_loss: LabelLoss | None) -> None:
    """Sets `term.head`, and what follows from it for the two ports.

    Args:
        term: A term on one tap of each model.
        label_loss: The compiled loss on the student's tap, if there is one.
    """
    teacher, student = term.ports
    compiled = label_loss.task if label_loss else None
    if isinstance(term.loss, LogitLoss):
        term.head = term.loss.head or _task_of_logits(term, label_loss)
    elif compiled in ("softmax", "sigmoid"):
        term.head = compiled
    elif compiled == "regression" and teacher.votes:
        raise ValueError(
            "The student is compiled for regression, but the teacher is an ensemble that averages "
            'class probabilities. Make it with `kd.Ensemble(members, task="regression")`.'
        )
    if term.head == "sigmoid":
        teacher.expect_sigmoid()
        if not (label_loss and label_loss.from_logits):
            student.expect_sigmoid()
    if term.head == "softmax":
        _share_class_axis(teacher, student, label_loss.axis if label_loss else -1)


def _task_of_logits(term: Term, label_loss: LabelLoss | None) -> str:
    teacher, student = term.ports
    compiled = label_loss.task if label_loss else None
    if label_loss and compiled == "regression":
        if Head.SOFTMAX not in (teacher.head, student.head):
            raise ValueError(
                f"Loss '{term.loss.name}' compares class scores, but the student's output "
                f"'{student.name}' is compiled with the regression loss '{label_loss.loss.name}'. "
                "Use `kd.losses.Hint()` for regression, `output=` to distil another output, or "
                "`head=` if these are class scores."
            )
        compiled = None
    if 1 in (teacher.shape[-1], student.shape[-1]):
        return "sigmoid"
    of_teacher, of_student = _STATED.get(teacher.head), _STATED.get(student.head, compiled)
    if of_teacher and of_student and of_teacher != of_student:
        raise ValueError(
            f"The teacher's output '{teacher.name}' ends in a {of_teacher}, but the student's "
            f"head or compiled loss stands for a {of_student}. Make them agree, or tell loss "
            f"'{term.loss.name}' which to use with `head=`."
        )
    return of_teacher or of_student or "softmax"


def _share_class_axis(teacher: Port, student: Port, compiled_axis: int) -> None:
    """Logits of the same shape have their classes where a softmax or the compiled loss says."""
    softmaxes = [port for port in (teacher, student) if port.head is Head.SOFTMAX]
    if teacher.raw_shape[1:] != student.raw_shape[1:] or len(softmaxes) == 2:
        return
    if softmaxes or compiled_axis != -1:
        axis = softmaxes[0].channel_axis if softmaxes else compiled_axis
        teacher.channel_axis = student.channel_axis = axis
