"""The model that computes what the Distiller's `predict` does, with nothing of the teacher."""

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.graphs import operation_types
from keras_kd.common.specs import any_batch_like
from keras_kd.common.types import Tree
from keras_kd.probing.preprocessing import Pipeline, own_preprocessor
from keras_kd.probing.taps import declared_inputs
from keras_kd.training.setup import Setup


def served_model(setup: Setup, student: Pipeline, input_signature: Tree) -> keras.Model:
    """The student, behind its preprocessing if it has any."""
    if not student.preprocesses:
        return student.model
    inputs = _inputs(setup, input_signature)
    graph = student.traced_inputs(any_batch_like(inputs)).graph
    if any("PyFunc" in kind for kind in operation_types(graph)):
        raise ValueError(
            "The student's preprocessing calls Python, which no exported file can hold. Write it "
            "with TensorFlow's operations, or export the bare model with "
            "`distiller.student.export` and preprocess where you serve it."
        )
    outputs = student.model(_Preprocessing(student)(inputs), training=False)
    return keras.Model(inputs, outputs, name=student.model.name)


def signature_of(model: keras.Model, seen: Tree) -> Tree:
    """The specs of the model's input, if it declares one or has `seen` one."""

    def declared(x: keras.KerasTensor) -> tf.TensorSpec:
        return tf.TensorSpec((None, *x.shape[1:]), x.dtype, x.name)

    def as_keras_would(x: tf.TensorSpec) -> tf.TensorSpec:
        return x if x.dtype == tf.string else tf.TensorSpec(x.shape, model.input_dtype)

    if (inputs := declared_inputs(model)) is not None:
        return tree.map_structure(declared, inputs)
    return tree.map_structure(as_keras_would, seen, none_is_leaf=False)


class _Preprocessing(keras.Layer):
    def __init__(self, student: Pipeline) -> None:
        super().__init__(autocast=False)
        self._student = student
        # As an attribute, its weights and vocabularies are exported.
        self.preprocessing = student.preprocessing or own_preprocessor(student.model)

    def call(self, x: Tree) -> Tree:
        return self._student.inputs(x)


def _inputs(setup: Setup, input_signature: Tree) -> Tree:
    """Symbolic inputs like the Distiller's `x`, named by their keys or as the student's are."""
    specs = input_signature[0] if input_signature else setup.data.x_spec
    if specs is None and not setup.teacher.preprocesses:
        specs = declared_inputs(setup.teacher.saved_model)  # It takes `x` as it is.
    declared = declared_inputs(setup.student.model)
    if (specs := declared if specs is None else specs) is None:
        raise ValueError(
            "The Distiller has seen no data, so the export's inputs are unknown. Pass "
            "`input_signature`, or call `predict` on a batch first."
        )
    inputs = []
    for path, spec in tree.flatten_with_path(specs):
        name = "_".join(map(str, path)) if path else getattr(declared, "name", "x")
        name = (input_signature and spec.name) or (name if name[0].isalpha() else f"x_{name}")
        inputs.append(
            keras.Input(tuple(spec.shape[1:]), None, tf.as_dtype(spec.dtype).name, name=name)
        )
    return tree.pack_sequence_as(specs, inputs)
