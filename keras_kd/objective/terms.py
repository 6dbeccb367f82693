"""A loss joined to the tensors that it compares."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.types import Tensor, Tree
from keras_kd.losses.base import DistillationLoss
from keras_kd.losses.logits import LogitLoss, check_logit_shapes
from keras_kd.objective import reduction as weighting
from keras_kd.objective.reduction import Sum
from keras_kd.probing.heads import Head
from keras_kd.probing.probe import Port, Reader, Readings, masks_of
from keras_kd.probing.votes import Votes, mix


@dataclasses.dataclass
class Term:
    """One loss on one set of taps. `teacher` and `student` are each a port or a tuple of ports."""

    loss: DistillationLoss
    teacher: Port | tuple[Port, ...]
    student: Port | tuple[Port, ...]
    head: str | None = None  # "softmax" or "sigmoid", where the taps score classes.
    summarizes_late: bool = False

    def build(self) -> None:
        """Builds the loss from the taps' shapes, which also lets it check them."""
        if isinstance(self.loss, LogitLoss):
            check_logit_shapes(self.loss.name, self.ports[0].shape, self.ports[1].shape)
        student, teacher = (
            tree.map_structure(lambda port: keras.KerasTensor(port.shape), side)
            for side in (self.student, self.teacher)
        )
        summary = _traced_shapes(self.loss.summarize, teacher)
        values = self.loss(student, summary)
        if tree.is_nested(values) or not values.shape:
            raise ValueError(
                f"Loss '{self.loss.name}' must return one value for each example or position; "
                f"the Distiller reduces them. Received: {values}"
            )
        # A loss that pools over positions needs the padding of both models and of the sample
        # weights, which the teacher's pass alone does not know.
        padded = any(port.masked or len(port.shape) == 3 for port in self.ports)
        pools = len(values.shape) < max(len(port.shape) for port in self.ports) - 1
        # Nor does it know the step, and so the temperature at which to mix an ensemble.
        scheduled = self._votes is not None and schedules.is_schedule(self.loss.temperature)
        self.summarizes_late = (padded and pools) or scheduled

    @property
    def ports(self) -> list[Port]:
        return tree.flatten((self.teacher, self.student))

    def target(self, readings: Readings) -> Tree:
        """The teacher's half of the term."""
        if self._votes:
            summary = readings[self.ports[0].key].votes
        else:
            summary = self._features(self.teacher, readings)
        if not self.summarizes_late:
            summary = self.loss.summarize(self._mixed(summary, step=0))
        return {"summary": summary, "masks": masks_of(self.teacher, readings)}

    def evaluate(
        self,
        readings: Readings,
        target: Tree,
        weights: Tensor | None,
        labels: Tensor | None,
        step: Tensor,
        share: Tensor,
    ) -> Sum:
        """The term on this replica's rows. `share` is 0 where they are copies of another's."""
        student, summary = self._features(self.student, readings), target["summary"]
        positions = tree.flatten(student)[0][..., 0]
        masks = [*masks_of(self.student, readings), *target["masks"]]
        padding = masks if weights is None or weights.shape.rank < 2 else [*masks, weights]
        if self.summarizes_late:
            summary = self._mixed(summary, step)
            student, summary = tree.map_structure(lambda x: _zero(x, padding), (student, summary))
            summary = self.loss.summarize(summary)
        call = functools.partial(self._call, step)
        if self.loss.compares_rows:
            padding = [*masks, weights, tf.fill(tf.shape(positions)[:1], share)]
            call = functools.partial(distribute.on_global_batch, call)
        values = call(student, summary, weighting.joint_mask(padding, positions), labels)
        return weighting.reduce(values, masks, weights)

    def _call(
        self, step: Tensor, student: Tree, summary: Tree, mask: Tensor | None, labels: Tensor | None
    ) -> Tensor:
        offered = {"step": step, "mask": mask, "head": self.head, "labels": labels}
        taken = inspect.signature(self.loss.call).parameters
        return self.loss(student, summary, **{k: v for k, v in offered.items() if k in taken})

    @property
    def _votes(self) -> Votes | None:
        """How the teacher is mixed, where a loss on logits meets an ensemble."""
        return self.ports[0].votes if isinstance(self.loss, LogitLoss) else None

    def _mixed(self, features: Tree, step: Tensor) -> Tree:
        """An ensemble's votes as logits for this loss's temperature; other features as they are."""
        if not self._votes:
            return features
        teacher, student = self.ports
        # Two classes count as a sigmoid where the student has one unit, but are a softmax.
        sigmoid = self.head == "sigmoid" and (teacher.shape[-1], student.shape[-1]) != (2, 1)
        temperature = schedules.value_at(self.loss.temperature, step)
        return mix(self._votes._replace(logits=features), temperature, sigmoid)

    def _feature(self, port: Port, readings: Readings) -> Tensor:
        """The port's feature. Scores of classes come as logits, whatever the model ends in."""
        # Inside a model, a softmax or a sigmoid is an activation like any other.
        is_head = port.output_index is not None or isinstance(self.loss, LogitLoss)
        scores_classes = is_head and (self.head or port.head is Head.SOFTMAX)
        return (port.logits if scores_classes else port.feature)(readings[port.key])

    def _features(self, ports: Tree, readings: Readings) -> Tree:
        return tree.map_structure(lambda port: self._feature(port, readings), ports)


def connect(losses: Sequence[DistillationLoss], teacher: Reader, student: Reader) -> list[Term]:
    """Gives each loss its ports, and builds it. A loss with no taps gets a term for each output."""
    terms = []
    for loss in losses:
        if loss.teacher_layer is None and loss.student_layer is None:
            pairs = paired_outputs(teacher, student)
            if not pairs:
                raise ValueError(
                    f"Loss '{loss.name}' cannot tell which outputs belong together: the teacher "
                    f"has {_names(teacher)} and the student has {_names(student)}. Name the two "
                    'that it should compare, as in `SoftTarget(output=("a", "b"))`.'
                )
        else:
            pairs = [(_ports(teacher, loss.teacher_layer), _ports(student, loss.student_layer))]
        terms += [Term(loss, *pair) for pair in pairs]
    for term in terms:
        term.build()
    return terms


def paired_outputs(teacher: Reader, student: Reader) -> list[tuple[Port, Port]]:
    """Each output of the student with the teacher's of that name, or else of that position."""
    by_name = {port.name: port for port in teacher.outputs}
    keyed = [isinstance(x.output_specs, Mapping) and len(x.outputs) > 1 for x in (teacher, student)]
    same_count = len(teacher.outputs) == len(student.outputs)
    unique = len(by_name) == len(teacher.outputs)
    if unique and all(port.name in by_name for port in student.outputs):
        return [(by_name[port.name], port) for port in student.outputs]
    if same_count and not any(keyed):
        return list(zip(teacher.outputs, student.outputs, strict=True))
    return []


def _ports(reader: Reader, taps: Tree) -> Tree:
    if isinstance(taps, tuple):
        return tuple(_ports(reader, tap) for tap in taps)
    if taps is not None:
        return reader.ports[taps]
    if len(reader.outputs) > 1:
        raise ValueError(
            f"The {reader.role} has several outputs, {_names(reader)}. Name one in place of None."
        )
    return reader.outputs[0]


def _names(reader: Reader) -> list[str]:
    return [port.name for port in reader.outputs]


def _zero(feature: Tensor, masks: Sequence[Tensor]) -> Tensor:
    keep = weighting.joint_mask(masks, feature[..., 0])
    return feature if keep is None else tf.where(keep[..., None], feature, 0.0)


def _traced_shapes(function: Callable, inputs: Tree) -> Tree:
    specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
    outputs = tf.function(function, autograph=False).get_concrete_function(specs).structured_outputs
    return tree.map_structure(lambda x: keras.KerasTensor(tuple(x.shape), x.dtype.name), outputs)
