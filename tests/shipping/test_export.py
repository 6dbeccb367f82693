"""An exported file computes what `predict` does."""

import re

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close, chain, cnn, compiled, fit, mlp, normal, text_model, texts
from keras import layers

import keras_kd as kd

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


NAMES = {"tf_saved_model": "file", "litert": "file.tflite", "onnx": "file.onnx"}


def two_ways(keyed):
    a, b = keras.Input((6,), name="Z-rows"), keras.Input((6,), dtype="int32", name="a.ids")
    first = layers.Dense(5, "gelu")(a) + layers.Embedding(3, 5)(b)[:, 0]
    outputs = [first, layers.Dense(5)(first)]
    if keyed:
        return keras.Model({"p": a, "q": b}, dict(zip("yx", outputs, strict=True)))
    return keras.Model([a, b], outputs)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("format", NAMES)
def test_several_inputs_and_outputs_and_gelu_pass_the_check(tmp_path, capsys, format, keyed):
    kd.Distiller(two_ways(keyed), two_ways(keyed)).export(tmp_path / NAMES[format], format)
    assert "It gives what `predict` does" in capsys.readouterr().out


class Subclassed(keras.Model):
    """With `drift`, it computes something else in a graph, as a faulty converter would."""

    def __init__(self, drift=0.0):
        super().__init__()
        self.inner, self.drift = mlp(2), drift

    def call(self, x):
        return self.inner(x) + (0.0 if tf.executing_eagerly() else self.drift)


@pytest.mark.parametrize("format", NAMES)
def test_a_file_that_does_not_match_leaves_the_last_good_one(tmp_path, format):
    path = tmp_path / NAMES[format]
    good, bad = (compiled(mlp(1), Subclassed(drift)) for drift in (0.0, 0.05))
    for distiller in good, bad:
        fit(distiller, X)
    good.export(path, format, verbose=False)
    with pytest.raises(ValueError, match=r"was not written.*differ from `predict`'s"):
        bad.export(path, format)
    assert list(tmp_path.iterdir()) == [path]
    assert_close(kd.teachers.File(path)(X), good.predict(X, verbose=0))


def test_a_file_that_needs_tensorflow_is_reported(tmp_path):
    student = chain((3, 6), layers.LSTM(5))
    distiller = compiled(chain((3, 6), layers.LSTM(5)), student)
    with pytest.raises(ValueError, match=r"TensorFlow's own operations.*TensorList.*fixed batch"):
        distiller.export(tmp_path / "s.tflite", "litert")
    distiller.export(tmp_path / "s.tflite", "litert", False, [tf.TensorSpec((1, 3, 6))])
    x = normal(4, 3, 6)
    assert_close(kd.teachers.File(tmp_path / "s.tflite")(x), student(x))


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_a_format_without_strings_points_to_a_saved_model(tmp_path, format):
    vectorize, *rest = text_model(2, 9).layers
    student = chain((9,), *rest, dtype="int32")
    distiller = compiled(text_model(1, 9), student, student_preprocessing=vectorize)
    with pytest.raises(ValueError, match='format="tf_saved_model"'):
        distiller.export(tmp_path / NAMES[format], format)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_int8_has_integer_kernels_and_prints_its_agreement(tmp_path, capsys, format):
    x, path = normal(100, 8, 8, 3), tmp_path / NAMES[format]
    distiller = compiled(cnn(1), cnn(2, norm=True))
    distiller.test_on_batch(x)
    distiller.export(path, format, quantize="int8", data=x)
    if format == "onnx":
        types = {x.data_type for x in onnx.load(path).graph.initializer if len(x.dims) > 1}
        assert types == {onnx.TensorProto.INT8}
    else:
        types = [x["dtype"] for x in Interpreter(str(path)).get_tensor_details()]
        assert types.count(np.float32) == 2  # The input and the output.
    agreement = np.mean(kd.teachers.File(path)(x).argmax(1) == np.argmax(distiller.student(x), 1))
    assert agreement > 0.9
    assert re.search(f"100 rows.*agreement with it is {agreement:.1%}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "openvino"}, "format"),
        ({"format": "onnx", "quantize": "int4", "data": X}, "quantize"),
        ({"format": "onnx", "quantize": "int8"}, "`data`"),
        ({"quantize": "int8", "data": X}, "litert"),
        ({"data": X[:, :3]}, "inputs like the file's"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        compiled(mlp(1), mlp(2)).export(tmp_path / "s", **options)
