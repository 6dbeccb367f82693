"""An exported file computes what `predict` does."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from helpers import assert_close, chain, compiled, fit, mlp, normal, text_model, texts
from keras import layers

X = normal(8, 6)


def served(distiller, path, x, **options):
    distiller.export(path, verbose=False, **options)
    loaded = tf.saved_model.load(str(path))
    return loaded.serve(x).numpy()


@pytest.mark.parametrize("format", ["tf_saved_model", "litert", "onnx"])
def test_each_format_holds_the_preprocessing(tmp_path, format):
    normalization = layers.Normalization()
    normalization.adapt(5 * X + 2)
    inputs = keras.Input((6,), name="rows")
    student = keras.Model(inputs, mlp(2)(inputs))
    distiller = compiled(mlp(1), student, student_preprocessing=normalization)
    fit(distiller, X)
    path = str(tmp_path / ("file.tflite" if format == "litert" else "file"))
    distiller.export(path, format, verbose=False)
    if format == "onnx":
        (output,) = onnxruntime.InferenceSession(path).run(None, {"rows": X})
    elif format == "litert":
        (output,) = tf.lite.Interpreter(path).get_signature_runner()(rows=X).values()
    else:
        (output,) = tf.saved_model.load(path).signatures["serving_default"](rows=X).values()
    assert_close(output, student(normalization(X)))


def test_a_function_of_a_dict_and_the_bare_student(tmp_path):
    distiller = compiled(
        mlp(1),
        mlp(2),
        teacher_preprocessing=lambda x: x["a"],
        student_preprocessing=lambda x: x["a"] - tf.cast(x["b"], "float32"),
    )
    x = {"a": X, "b": np.ones((8, 1), "uint8")}
    fit(distiller, x)
    assert_close(served(distiller, tmp_path / "whole", x), distiller.student(X - 1))
    assert_close(served(distiller.student, tmp_path / "bare", X), distiller.student(X))


def test_a_vocabulary_is_exported(tmp_path):
    vectorize, *rest = text_model(2, 9).layers
    student = chain((9,), *rest, dtype="int32")
    distiller = compiled(text_model(1, 9), student, student_preprocessing=vectorize)
    fit(distiller, texts())
    assert_close(served(distiller, tmp_path, texts()), student(vectorize(texts())))


def pooling_distiller():
    teacher = chain((None, 6), layers.GlobalMaxPooling1D(), mlp(1))
    return compiled(teacher, mlp(2), student_preprocessing=layers.GlobalAveragePooling1D())


@pytest.mark.parametrize("source", ["the data", "a saved run", "the teacher", "input_signature"])
def test_the_files_inputs_follow_from(tmp_path, source):
    distiller, options = pooling_distiller(), {}
    if source == "input_signature":
        options = {source: [tf.TensorSpec((None, 7, 6))]}
    elif source != "the teacher":
        for length in 2, 3:
            fit(distiller, normal(4, length, 6))
    if source == "a saved run":
        distiller.save(tmp_path / "run.keras")
        distiller = keras.saving.load_model(tmp_path / "run.keras")
    x = normal(3, 7, 6)
    assert_close(served(distiller, tmp_path / "s", x, **options), distiller.student(x.mean(axis=1)))


def test_preprocessing_that_calls_python_is_refused(tmp_path):
    def through_python(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], "float32"), x.shape)

    with pytest.raises(ValueError, match=r"calls Python.*distiller\.student\.export"):
        compiled(mlp(1), mlp(2), student_preprocessing=through_python).export(tmp_path / "s")
    assert list(tmp_path.iterdir()) == []
