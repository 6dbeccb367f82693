"""Tell the kinds of teacher apart, and find the external ones in a model."""

import os
from typing import Any

import keras

from keras_kd.common.types import Tree
from keras_kd.probing.preprocessing import without
from keras_kd.teachers.composite import Composite
from keras_kd.teachers.external.base import External, StandIn
from keras_kd.teachers.external.file import File
from keras_kd.teachers.external.function import Function
from keras_kd.teachers.external.hosted import Hosted
from keras_kd.teachers.external.stored import Stored

type AnyModel = keras.Model | External


def as_teacher(name: str, given: Any) -> AnyModel:
    """The argument `name`, with a path or a function wrapped."""
    if isinstance(given, str | os.PathLike):
        given = File(given)
    # One from a saved Distiller stays shut: the student must load, whatever has become of it.
    if isinstance(given, File) and given.sha256 is None:
        given.open()
    if isinstance(given, keras.Model | External):
        return given
    # These are callable, but not on NumPy arrays, or not in inference mode.
    is_network = hasattr(given, "state_dict") or hasattr(given, "trainable_weights")
    if callable(given) and not (is_network or isinstance(given, type)):
        return Function(given)
    raise TypeError(
        f"`{name}` must be a `keras.Model` of Keras 3, a model's path, a function of NumPy arrays, "
        "or one of `kd.teachers`. For any other model, write a function that calls it, such as "
        f"`lambda x: model(torch.from_numpy(x))`. Received: {type(given).__name__}"
    )


def model_of(teacher: AnyModel) -> keras.Model:
    return teacher.model if isinstance(teacher, External) else teacher


def externals(teacher: AnyModel) -> list[External]:
    """The teacher if it is external, or else the external models that it hands its input to."""
    if isinstance(teacher, StandIn):
        return [teacher.source]
    if isinstance(teacher, Composite):
        return [found for inner in teacher.members_on_input for found in externals(inner)]
    holds_keras = isinstance(teacher, File) and teacher.holds_keras
    return [teacher] if isinstance(teacher, External) and not holds_keras else []


def check_versions(teacher: AnyModel) -> None:
    """For a cache folder, which outlives the function that filled it."""
    for host in hosts(teacher):
        if isinstance(host, Function) and host.version is None:
            raise ValueError(
                "A `teacher_cache` folder must know when the teacher's answers change. Pass "
                f'`kd.teachers.Function(function, version="1")`. Received: {host}, with no version'
            )


def hosts(teacher: AnyModel) -> list[Hosted]:
    return list(dict.fromkeys(x for x in externals(teacher) if isinstance(x, Hosted)))


def stored_keys(teacher: AnyModel) -> frozenset[str]:
    """The entries of `x` that are the teacher's answers, and no model's input."""
    return frozenset(key for x in externals(teacher) if isinstance(x, Stored) for key in x.keys)


def meet(teacher: AnyModel, inputs: Tree) -> None:
    """Shows real rows to the external models, which cannot be traced or checked without."""
    for external in externals(teacher):
        if isinstance(external, Stored):
            external.meet(inputs)
        elif isinstance(external, Hosted):
            external.meet(without(stored_keys(teacher), inputs))


def consult(teacher: AnyModel, inputs: Tree) -> list[Tree]:
    """The answers of each of `hosts`."""
    return [host.consult(without(stored_keys(teacher), inputs)) for host in hosts(teacher)]
