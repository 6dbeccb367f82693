"""The base of the losses on class scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_kd.common.checks import check_choice
from keras_kd.common.classes import check_classes
from keras_kd.common.types import Shape, Tap, Tensor, Tree
from keras_kd.losses import maps
from keras_kd.losses.base import DistillationLoss, Weight

IMPOSSIBLE = -1e30  # The logit of a class that is ruled out. Finite, so it subtracts to no NaN.
RULED_OUT = -9e3  # A teacher's logit below this. Masks add -1e4, -3e4, -1e9 or -inf to a logit.
_STUDENT_RULES_OUT = -1e8  # Lower, because a student that diverges must still be pulled back.


class LogitLoss(DistillationLoss):
    """A loss between two sets of class scores. A subclass implements `compare`.

    The Distiller undoes a final softmax or sigmoid, so `compare` always gets logits. A sigmoid
    label with the logit z arrives as two classes with the logits [0, z], and the labels' values
    are averaged, as in Keras's binary cross-entropy.

    A class with a logit of -inf or -1e9 is ruled out. It counts in no mean, variance or
    correlation, and if the student rules it out, the teacher's probability of it is dropped.

    Args:
        output: The output to distil: its name or position, a layer's path, or a pair of those
            for the teacher and the student. By default every output, with the terms summed.
        head: `"softmax"` for one class out of several, `"sigmoid"` for independent labels. By
            default it follows from the models' last layers and the compiled loss.
        standardize: Shift and scale each example's logits to mean 0 and variance 1 first, so
            that the student need not match the teacher's confidence (Sun et al. 2024, "Logit
            Standardization in Knowledge Distillation"). It needs three classes or more.
        classes: Where the teacher has more classes, the numbers of those that the student has, in
            the student's order. The teacher's probabilities are renormalised over them.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    class TotalVariation(kd.losses.LogitLoss):
        def compare(self, student, teacher, step):
            gaps = keras.ops.softmax(student) - keras.ops.softmax(teacher)
            return keras.ops.sum(keras.ops.abs(gaps), axis=-1) / 2


    distiller = kd.Distiller(teacher, student, TotalVariation())
    distiller.compile("adam")
    distiller.fit(x)
    ```
    """

    settings = (*DistillationLoss.settings, "head", "standardize", "classes")
    temperature: Any = 1.0  # At which an `Ensemble` averages its members for this loss.

    def __init__(
        self,
        *,
        output: Tap | tuple[Tap, Tap] = None,
        head: str | None = None,
        standardize: bool = False,
        classes: Sequence[int] | None = None,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        pair = output if isinstance(output, list | tuple) else (output, output)
        if len(pair) != 2:
            raise ValueError(
                "`output` must name one output, or the teacher's and the student's. "
                f"Received: output={output!r}"
            )
        super().__init__(*pair, weight=weight, name=name, **kwargs)
        self.head = check_choice("head", head, (None, "softmax", "sigmoid"))
        self.standardize = check_choice("standardize", standardize, (False, True))
        self.classes = None if classes is None else check_classes(classes)

    def summarize(self, teacher: Tensor) -> Tree:
        return select_classes(teacher, self.classes)

    def compare(self, student: Tensor, teacher: Tensor, step: Tensor) -> Tensor:
        """Maps two tensors of logits, (..., classes), to one value for each position, (...)."""
        raise NotImplementedError(f"{type(self).__name__} must implement `compare`.")

    def call(
        self, student: Tensor, summary: Tree, step: Tensor = 0, head: str | None = None
    ) -> Tensor:
        values = self.compare(*self.class_logits(student, summary, head), step)
        return mean_over_labels(values, student)

    def class_logits(
        self, student: Tensor, teacher: Tensor, head: str | None
    ) -> tuple[Tensor, Tensor]:
        """Both models' logits as (..., classes), or for sigmoid labels as (..., labels, 2)."""
        check_logit_shapes(self.name, tuple(teacher.shape), tuple(student.shape))
        widths = {student.shape[-1], teacher.shape[-1]}
        if widths == {1, 2}:
            student, teacher = (
                _two_classes(x[..., 0]) if x.shape[-1] == 1 else x for x in (student, teacher)
            )
        elif widths == {1} or (self.head or head) == "sigmoid":
            student, teacher = _two_classes(student), _two_classes(teacher)
        teacher = ops.where(_students_classes(student), teacher, IMPOSSIBLE)
        kept = possible_classes(teacher)
        return self.standardized(student, kept), self.standardized(teacher, kept)

    def standardized(self, logits: Tensor, kept: Tensor) -> Tensor:
        """The z-scores of the logits that are `kept`, if the loss was asked for them."""
        if not self.standardize:
            return logits
        if logits.shape[-1] < 3:
            raise ValueError(
                f"`standardize` of '{self.name}' needs a softmax over three classes or more: two "
                "z-scores are always 1 and -1, so the student would learn nothing. Leave it out."
            )
        scores = maps.unit_vectors(centred(logits, kept), axis=-1) * ops.sqrt(count_of(kept))
        return ops.where(kept, scores, IMPOSSIBLE)


def select_classes(teacher: Tensor, classes: Sequence[int] | None) -> Tensor:
    if classes is None:
        return teacher
    if max(classes) >= teacher.shape[-1]:
        raise ValueError(
            f"`classes` must be numbers of the teacher's classes, 0 to {teacher.shape[-1] - 1}. "
            f"Received: {max(classes)}"
        )
    return ops.take(teacher, np.array(classes, "int32"), axis=-1)


def with_rest_like(teacher: Tensor, student: Tensor) -> Tensor:
    """Shares the probability of the teacher's least likely classes out as the student does.

    A student that is right on the other classes then has no loss, at any temperature.
    """
    rest = teacher <= ops.min(teacher, axis=-1, keepdims=True)
    student = ops.stop_gradient(student)

    def log_sum(logits: Tensor) -> Tensor:
        return ops.logsumexp(ops.where(rest, logits, IMPOSSIBLE), axis=-1, keepdims=True)

    return ops.where(rest, student - log_sum(student) + log_sum(teacher), teacher)


def possible_classes(teacher: Tensor) -> Tensor:
    """False where a logit rules its class out. NaN stays in, so that it is noticed."""
    return ops.logical_not(teacher < RULED_OUT)


def count_of(kept: Tensor) -> Tensor:
    """How many classes are kept, or 1 if there are none, with the last axis left in place."""
    return ops.maximum(ops.sum(ops.cast(kept, "float32"), axis=-1, keepdims=True), 1.0)


def centred(x: Tensor, kept: Tensor) -> Tensor:
    """`x` minus its mean over the classes that are kept, and 0 at the others."""
    x = ops.where(kept, x, 0.0)
    return ops.where(kept, x - ops.sum(x, axis=-1, keepdims=True) / count_of(kept), 0.0)


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """`KL(p || q)` over the last axis."""
    p = ops.exp(log_p)
    # A class that is ruled out with a logit of -inf adds 0, not NaN.
    return ops.sum(p * ops.where(ops.equal(p, 0), 0.0, log_p - log_q), axis=-1)


def softmax_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """`kl_divergence` from logits, written so that its gradient, q - p, needs no further sum."""
    (v, exp_v, sum_v), (z, _, sum_z) = exponentials(teacher), exponentials(student)
    gaps = ops.sum(exp_v * ops.where(ops.equal(exp_v, 0), 0.0, v - z), axis=-1)
    return gaps / sum_v + ops.log(sum_z / sum_v)


def exponentials(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits minus their largest, the exponentials of those, and their sum."""
    shifted = logits - ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True))
    powers = ops.exp(shifted)
    return shifted, powers, ops.sum(powers, axis=-1)


def mean_over_labels(values: Tensor, student: Tensor) -> Tensor:
    """Averages the axis of sigmoid labels, if `class_logits` left one."""
    if len(values.shape) < len(student.shape):
        return values
    return ops.sum(values / count_of(_students_classes(student)), axis=-1)


def same_classes(teacher: Shape, student: Shape) -> bool:
    """Whether both score the same classes at the same positions. One logit stands for two."""
    sizes = [set(pair) for pair in zip(teacher[1:], student[1:], strict=False)]
    if sizes[-1] == {1, 2}:
        sizes.pop()
    return len(teacher) == len(student) and all(len(pair - {None}) < 2 for pair in sizes)


def check_logit_shapes(name: str, teacher: Shape, student: Shape) -> None:
    if not same_classes(teacher, student):
        raise ValueError(
            f"Loss '{name}' needs the same classes and positions from both models. If the "
            "student has some of the teacher's classes, name them, as in `Blend(classes=[3, 1, 4])`"
            ". For values or embeddings, use `Hint()`. "
            f"Received: teacher {teacher}, student {student}"
        )


def _students_classes(student: Tensor) -> Tensor:
    return student > _STUDENT_RULES_OUT


def _two_classes(logits: Tensor) -> Tensor:
    return ops.stack([ops.zeros_like(logits), logits], axis=-1)
