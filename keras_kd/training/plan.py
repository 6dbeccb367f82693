"""All that is worked out from the first batch, and every check that needs data."""

import dataclasses
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common import schedules
from keras_kd.common.private_api import LabelMatch
from keras_kd.common.specs import spec_of
from keras_kd.common.types import Tree
from keras_kd.losses import DistillationLoss, LogitLoss
from keras_kd.losses.logits import same_classes
from keras_kd.objective.agreement import Agreement
from keras_kd.objective.auto_weights import AutoWeights, is_auto
from keras_kd.objective.labels import LabelLoss
from keras_kd.objective.objective import Objective
from keras_kd.objective.terms import Term, connect, paired_outputs
from keras_kd.probing import taps
from keras_kd.probing.gradient_reach import read_differentiably, weights_beyond
from keras_kd.probing.heads import Head
from keras_kd.probing.probe import Port, Reader
from keras_kd.probing.tasks import settle_task
from keras_kd.teachers.keras_model import FrozenPass


@dataclasses.dataclass
class Side:
    """A model and what feeds it."""

    model: keras.Model
    preprocessing: Callable | None


class Wiring:
    """Both models traced for an input spec, and the losses built on their taps."""

    def __init__(
        self,
        teacher: Side,
        student: Side,
        losses: Sequence[DistillationLoss],
        x_spec: Tree,
        teacher_dtype: str | None,
    ) -> None:
        teacher_taps = tree.flatten([loss.teacher_layer for loss in losses])
        student_taps = tree.flatten([loss.student_layer for loss in losses])
        self.teacher = Reader("teacher", teacher.model, teacher.preprocessing, teacher_taps)
        self.student = Reader("student", student.model, student.preprocessing, student_taps)
        self.frozen_pass = FrozenPass(self.teacher, teacher_dtype)
        student_pass = tf.function(lambda x: read_differentiably(self.student, x), autograph=False)
        self.teacher_spec = _trace(self.teacher, self.frozen_pass.traced, x_spec)
        self.student_spec = _trace(self.student, student_pass, x_spec)
        self.terms = connect(losses, self.teacher, self.student)


class Plan:
    """What each step computes, and which weights it leaves alone.

    Args:
        wiring: The traced models.
        batch: The first batch, as `(x, y, sample_weight)`.
        match_labels: Pairs the compiled losses with labels and outputs.
        alpha: The label loss's weight, if there is a label loss.
        auto_weights: The terms' weights.
    """

    def __init__(
        self,
        wiring: Wiring,
        batch: Tree,
        match_labels: Callable[[Tree, Tree, Tree], list[LabelMatch]],
        alpha: schedules.Schedulable,
        auto_weights: AutoWeights,
    ) -> None:
        x, y, sample_weight = batch
        self.wiring, self.student = wiring, wiring.student
        label_losses = _label_losses(match_labels, y, wiring.student, sample_weight)
        if not (label_losses or wiring.terms):
            raise ValueError("With no teacher, `compile()` needs a `loss`.")
        self._label_losses = label_losses
        alpha = alpha if label_losses else 0.0
        if alpha == 0 and all(is_auto(term.loss) for term in wiring.terms):
            raise ValueError(
                '`weight="auto"` needs a main loss to be measured against: a compiled `loss` with '
                "`student_loss_weight` above 0, or another distillation loss with a number as its "
                "`weight`."
            )
        used = [port for term in wiring.terms for port in term.ports]
        features_only = alpha == 0 and not any(map(_scores_classes, wiring.terms))

        self._settle_heads(x, used, features_only)
        for label in label_losses:
            label.check()
        for term in filter(_scores_classes, wiring.terms):
            if len(term.ports) == 2:
                settle_task(term, self._label_loss(term.ports[1]))
        agreement = None if features_only else self._agreement()
        self.objective = Objective(wiring.terms, label_losses, alpha, auto_weights, agreement)

        # Without this, weight decay, regularisers and BatchNorm would move the unused layers.
        idle: list[keras.Variable] = []
        if features_only:
            ports = [port for port in wiring.student.ports.values() if port in used]
            idle = weights_beyond(wiring.student, ports, wiring.student_spec)
        self._idle = set(map(id, idle))
        self.idle_statistics = [weight for weight in idle if not weight.trainable]
        self.label_index = self._label_index(agreement.student, y) if agreement else None

    def active(self, weights: Sequence[keras.Variable]) -> list[keras.Variable]:
        """Those of `weights` that are to be trained."""
        return [weight for weight in weights if id(weight) not in self._idle]

    def _label_loss(self, port: Port) -> LabelLoss | None:
        return next((label for label in self._label_losses if label.is_on(port)), None)

    def _label_index(self, port: Port, y: Tree) -> int | None:
        """Where the labels for `port` are in the flattened `y`, if it has them."""
        if label := self._label_loss(port):
            return label.label_index
        return None if y is None or tree.is_nested(y) else 0

    def _settle_heads(self, x: Tree, used: Sequence[Port], features_only: bool) -> None:
        scored = [p for term in filter(_scores_classes, self.wiring.terms) for p in term.ports]
        for reader in self.wiring.teacher, self.wiring.student:
            outputs = [port for port in reader.outputs if port in used or not features_only]
            reader.settle_heads(x, [p for p in reader.ports.values() if p in scored + outputs])

    def _agreement(self) -> Agreement | None:
        """The first pair of taps or outputs that is known to score the same classes."""
        for term in self.wiring.terms:
            if isinstance(term.loss, LogitLoss):
                return _agreement_of(term.ports[0], term.ports[1], term.head)
        for teacher, student in paired_outputs(self.wiring.teacher, self.wiring.student):
            label = self._label_loss(student)
            task = label.task if label else None
            if task is None and Head.SOFTMAX in (teacher.head, student.head):
                task = "softmax"
            if task in ("softmax", "sigmoid") and same_classes(teacher.shape, student.shape):
                return _agreement_of(teacher, student, task)
        return None


def _scores_classes(term: Term) -> bool:
    """Whether the term reads logits or an output of the student, not just inner features."""
    outputs = [port for port in tree.flatten(term.student) if port.output_index is not None]
    return isinstance(term.loss, LogitLoss) or bool(outputs)


def _agreement_of(teacher: Port, student: Port, head: str | None) -> Agreement:
    one_width = teacher.shape[-1] == student.shape[-1]
    return Agreement(teacher, student, multi_label=head == "sigmoid" and one_width)


def _trace(reader: Reader, forward: Callable, x_spec: Tree) -> Tree:
    """Builds the reader's model and traces it, which finds its ports. Returns its input's spec."""
    spec = x_spec
    if reader.preprocesses:
        prepare = tf.function(reader.inputs, autograph=False)
        spec = spec_of(prepare.get_concrete_function(x_spec).structured_outputs)
    try:
        taps.build(reader.model, spec)
        forward.get_concrete_function(spec)  # type: ignore[attr-defined]
    except (KeyError, TypeError, ValueError) as error:
        if not isinstance(error, taps.TapError):
            shapes = tree.map_structure(lambda x: str(x.shape), spec, none_is_leaf=False)
            error.add_note(
                f"This is the {reader.role}, on inputs of shape {shapes}. If it needs another "
                f"size, type or set of keys, pass `{reader.role}_preprocessing`."
            )
        raise
    return spec


def _label_losses(
    match_labels: Callable, y: Tree, student: Reader, sample_weight: Tree
) -> list[LabelLoss]:
    found: list[LabelLoss] = []

    def probe(y: Tree, y_pred: Tree, sample_weight: Tree) -> None:
        found.clear()  # A trace that creates variables runs twice.
        outputs, labels = ({id(x): i for i, x in enumerate(tree.flatten(t))} for t in (y_pred, y))
        for match in match_labels(y, y_pred, sample_weight):
            output = student.ports.get(outputs.get(id(match.y_pred), -1))
            label_index = labels.get(id(match.y_true))
            found.append(LabelLoss(match.name, match.loss, match.weight, output, label_index))

    tf.function(probe, autograph=False).get_concrete_function(
        y, student.output_specs, sample_weight
    )
    return found
