"""Checks of what the Distiller is given, before any step."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common import repairs
from keras_kd.common.interception import all_layers
from keras_kd.common.types import Tree
from keras_kd.losses import DistillationLoss
from keras_kd.losses.default import Default
from keras_kd.objective.terms import Term
from keras_kd.teachers.cache.store import TeacherCache
from keras_kd.teachers.external import kinds
from keras_kd.teachers.keras_model import NoTeacher
from keras_kd.training.setup import Setup

RESERVED_LOGS = ("loss", "student_loss", "agreement")


def check_models(teacher: keras.Model, student: Any) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            "keras_kd needs Keras's TensorFlow back end: set KERAS_BACKEND=tensorflow before "
            f"importing Keras. Received: '{keras.backend.backend()}'"
        )
    if not isinstance(student, keras.Model):
        raise TypeError(
            f"`student` must be a `keras.Model` of Keras 3. Received: student={student!r}"
        )
    if teacher is student:
        raise ValueError(
            f"`teacher` and `student` are the same model, '{teacher.name}'. Make the student with "
            "`keras.models.clone_model`."
        )
    _check_nothing_shared(teacher, student)
    if type(student).train_step is not keras.Model.train_step:
        warnings.warn(
            "The student's own `train_step` is not used: the Distiller only calls the student. Its "
            "`compute_loss` and the losses that it adds with `add_loss` do count.",
            stacklevel=3,
        )


def check_built(setup: Setup, losses: Sequence[DistillationLoss]) -> None:
    """The checks that need the models' and the metrics' variables."""
    _check_nothing_shared(**setup.models)
    metrics = setup.compiled.metrics
    distribute.check(setup.strategy, setup.models | {f"metric '{m.name}'": m for m in metrics})
    logged = [inner.name for m in metrics for inner in getattr(m, "metrics", None) or [m]]
    _check_log_keys({loss.name for loss in losses}, logged)


def _check_nothing_shared(teacher: keras.Model, student: keras.Model) -> None:
    """Raises if training the student would change the teacher."""
    teachers = {id(weight) for weight in teacher.weights}
    for layer in [student, *all_layers(student)][::-1]:
        if any(id(weight) in teachers for weight in layer.trainable_weights):
            raise ValueError(
                f"The teacher and the student share the trainable layer '{layer.name}', so "
                "training would change the teacher. Freeze it, or give the student its own copy."
            )


def check_cache(teacher: kinds.AnyModel, cache: TeacherCache) -> None:
    if cache.folder:
        kinds.check_versions(teacher)


def check_layout(teacher: kinds.AnyModel, terms: Sequence[Term]) -> None:
    """Raises if a function's or a file's map may have its channels first, as PyTorch's do."""
    if all(host.data_format for host in kinds.hosts(teacher)):
        return
    for tap in tree.flatten([term.teacher for term in terms]):
        if len(tap.shape) > 3 and tap.shape[1] != tap.shape[2]:  # Only a square map shows it.
            raise ValueError(
                f"The teacher's '{tap.name}' may have its channels first or last. Say which, with "
                "the `data_format` of `kd.teachers.Function` or `kd.teachers.File`. Received: a "
                f"map of shape {tap.shape}"
            )


def check_preprocessing(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"`{name}` must be a function, a layer or None. Received: {name}={value!r}")


def named_losses(given: Any, teacher: kinds.AnyModel) -> list[DistillationLoss]:
    """The losses as a list, with repeated names numbered so that each has its own log."""
    if given is None:
        return [Default()]
    losses = list(given) if isinstance(given, Sequence) else [given]
    missing = not losses and not isinstance(teacher, NoTeacher)
    if missing or not all(isinstance(loss, DistillationLoss) for loss in losses):
        raise TypeError(
            "`distillation_losses` must be a loss from `kd.losses`, such as "
            f"`kd.losses.SoftTarget()`, or a list of them. Received: distillation_losses={given!r}"
        )
    if len(set(losses)) < len(losses):
        raise ValueError("`distillation_losses` holds one loss object twice. Raise its `weight`.")
    taken: set[str] = set()
    for loss in losses:
        stem, number = loss.name, 0
        while loss.name in taken:
            number += 1
            loss.name = f"{stem}_{number}"
        taken.add(loss.name)
    _check_log_keys(taken, RESERVED_LOGS)
    return losses


def _check_log_keys(ours: set[str], others: Sequence[str]) -> None:
    if clashes := sorted(ours.intersection(others)):
        raise ValueError(
            f"Two logs would be called '{clashes[0]}'. Give the loss or the metric another `name`."
        )


def check_labels(y: Any, argument: str) -> None:
    if y is None:
        raise ValueError(
            f"A `loss` or `metrics` were compiled, but {argument} has no labels. Give batches of "
            "`(x, y)`, or call `compile()` without them to learn from the teacher alone."
        )


def with_labels(
    setup: Setup, y: Tree, sample_weight: Tree, validation: Tree = None
) -> tuple[Tree, Tree]:
    """`y` and the validation data: checked if labels are needed, and else fit for Keras."""
    if setup.compiled.needs_labels and setup.student.preprocessor is None:  # That may make them.
        if validation is not None:
            _check_validation_labels(validation)
        return y, validation
    if isinstance(validation, tuple | list) and len(validation) == 3:
        x, labels, weights = validation
        validation = x, with_labels(setup, labels, weights)[0], weights
    unlabelled = y is None and sample_weight is not None
    return repairs.empty_labels(sample_weight) if unlabelled else y, validation


def _check_validation_labels(data: Any) -> None:
    """Raises now, not after the first epoch, for data that shows its form without being read."""
    source, y, _ = keras.utils.unpack_x_y_sample_weight(data)
    if isinstance(source, tf.data.Dataset):
        check_labels(
            keras.utils.unpack_x_y_sample_weight(source.element_spec)[1], "`validation_data`"
        )
    elif all(hasattr(leaf, "shape") for leaf in tree.flatten(source)):
        check_labels(y, "`validation_data`")
