"""Hinton, Vinyals and Dean 2015, "Distilling the Knowledge in a Neural Network"."""

from typing import Any

import keras
from keras import ops

from keras_kd import schedules
from keras_kd.losses.base import DistillationLoss, check_choice
from keras_kd.taps import Tap
from keras_kd.types import Shape, Tensor, Tree


class LogitLoss(DistillationLoss):
    """A loss between two sets of class scores. A subclass implements `compare`.

    The Distiller undoes a final softmax or sigmoid, so `compare` always gets logits. A sigmoid
    label with the logit z arrives as two classes with the logits [0, z], and the labels' values
    are averaged, as in Keras's binary cross-entropy.

    Args:
        output: The output to distil: its name or position, a layer's path, or a pair of those
            for the teacher and the student. By default every output, with the terms summed.
        head: `"softmax"` for one class out of several, `"sigmoid"` for independent labels. By
            default it follows from the models' last layers and the compiled loss.
        **kwargs: `weight` and `name`.
    """

    settings = (*DistillationLoss.settings, "head")

    def __init__(
        self, *, output: Tap | tuple[Tap, Tap] = None, head: str | None = None, **kwargs: Any
    ) -> None:
        pair = output if isinstance(output, list | tuple) else (output, output)
        if len(pair) != 2:
            raise ValueError(
                "`output` must name one output, or the teacher's and the student's. "
                f"Received: output={output!r}"
            )
        super().__init__(*pair, **kwargs)
        self.head = check_choice("head", head, (None, "softmax", "sigmoid"))

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        """Maps two tensors of logits, (..., classes), to one value for each position, (...)."""
        raise NotImplementedError(f"{type(self).__name__} must implement `compare`.")

    def call(
        self, student: Tensor, summary: Tree, step: Tensor = 0, head: str | None = None
    ) -> Tensor:
        check_logit_shapes(self.name, tuple(summary.shape), tuple(student.shape))
        widths = {student.shape[-1], summary.shape[-1]}
        if widths == {1, 2}:
            student, summary = (
                _two_classes(x[..., 0]) if x.shape[-1] == 1 else x for x in (student, summary)
            )
        elif widths == {1} or (self.head or head) == "sigmoid":
            values = self.compare(_two_classes(student), _two_classes(summary), step)
            return ops.mean(values, axis=-1)
        return self.compare(student, summary, step)


@keras.saving.register_keras_serializable("keras_kd")
class SoftTarget(LogitLoss):
    """`T^2 * KL(p || q)`, with p and q the teacher's and the student's softmax at temperature T.

    Args:
        temperature: T, a number or a Keras schedule.
        top_k: Keep only the teacher's k largest logits, and give its other classes no
            probability. This changes the loss; it lets very wide outputs fit in the cache.
        **kwargs: `output`, `head`, `weight` and `name`. See `LogitLoss`.
    """

    settings = (*LogitLoss.settings, "temperature", "top_k")

    def __init__(
        self, temperature: schedules.Schedulable = 4.0, *, top_k: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.temperature = schedules.check("temperature", temperature, "above 0", lambda t: t > 0)
        if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
            raise ValueError(f"`top_k` must be a positive integer. Received: top_k={top_k!r}")
        self.top_k = top_k

    def summarize(self, teacher: Tensor) -> Tree:
        if self.top_k is None or self.top_k >= teacher.shape[-1]:
            return teacher
        logits, classes = ops.top_k(teacher, self.top_k)
        return {"logits": logits, "classes": classes}

    def call(
        self, student: Tensor, summary: Tree, step: Tensor = 0, head: str | None = None
    ) -> Tensor:
        if not isinstance(summary, dict):
            return super().call(student, summary, step, head)
        if (self.head or head) == "sigmoid":
            raise ValueError(
                f"`top_k` of '{self.name}' needs classes that share one softmax, but this output "
                "has independent sigmoid labels."
            )
        return self.compare(student, summary["logits"], step, summary["classes"])

    def compare(
        self, student: Tensor, teacher: Tensor, step: Tensor, classes: Tensor | None = None
    ) -> Tensor:
        temperature = schedules.value_at(self.temperature, step)
        log_p = ops.log_softmax(teacher / temperature)
        log_q = ops.log_softmax(student / temperature)
        if classes is not None:
            log_q = ops.take_along_axis(log_q, classes, axis=-1)
        p = ops.exp(log_p)
        # A class that is ruled out with a logit of -inf adds 0, not NaN.
        return temperature**2 * ops.sum(p * ops.where(ops.equal(p, 0), 0.0, log_p - log_q), axis=-1)


@keras.saving.register_keras_serializable("keras_kd")
class LogitMatching(LogitLoss):
    """Half the mean squared difference of the centred logits: `SoftTarget`'s limit as T grows.

    Args:
        **kwargs: `output`, `head`, `weight` and `name`. See `LogitLoss`.
    """

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        difference = student - teacher
        centred = difference - ops.mean(difference, axis=-1, keepdims=True)
        return ops.mean(ops.square(centred), axis=-1) / 2


def same_classes(teacher: Shape, student: Shape) -> bool:
    """Whether both score the same classes at the same positions. One logit stands for two."""
    sizes = [set(pair) for pair in zip(teacher[1:], student[1:], strict=False)]
    if sizes[-1] == {1, 2}:
        sizes.pop()
    return len(teacher) == len(student) and all(len(pair - {None}) < 2 for pair in sizes)


def check_logit_shapes(name: str, teacher: Shape, student: Shape) -> None:
    if not same_classes(teacher, student):
        raise ValueError(
            f"Loss '{name}' needs the same classes and positions from both models. "
            f"Received: teacher {teacher}, student {student}"
        )


def _two_classes(logits: Tensor) -> Tensor:
    return ops.stack([ops.zeros_like(logits), logits], axis=-1)
