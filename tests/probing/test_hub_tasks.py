"""A KerasHub task is read as its `predict` reads it, with its `preprocessor`."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import assert_close, compiled, fit, logs_of, mlp, normal, texts
from keras import layers

import keras_kd as kd

X = normal(12, 6)


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    """The part of `keras_hub.models.Task` that matters here: a call skips the preprocessor."""

    def __init__(self, backbone, preprocessor):
        inputs = keras.Input((6,))
        super().__init__(inputs, backbone(inputs))
        self.backbone, self.preprocessor = backbone, preprocessor

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return self.preprocessor(x)

    def get_config(self):
        return {"backbone": self.backbone, "preprocessor": self.preprocessor}

    @classmethod
    def from_config(cls, config):
        return cls(**keras.saving.deserialize_keras_object(config))


def task(seed, scale):
    return Task(mlp(seed), scale and layers.Rescaling(scale))


@pytest.mark.parametrize(
    ("own", "given", "applied"), [(3.0, None, 3), (3.0, lambda x: 2 * x, 2), (None, None, 1)]
)
def test_each_model_gets_its_own_preprocessor_unless_another_is_given(own, given, applied):
    distiller = compiled(task(1, own), task(2, 0.5), teacher_preprocessing=given)
    expected = oracle.soft_target(mlp(2)(0.5 * X), mlp(1)(applied * X)).mean()
    assert_close(distiller.predict(X, verbose=0), mlp(2)(0.5 * X))
    assert_close(fit(distiller, X)["loss"], [expected])


def test_a_preprocessor_that_an_ordinary_model_calls_itself_runs_once():
    rescale = layers.Rescaling(3.0)
    teacher = keras.Sequential([keras.Input((6,)), rescale, mlp(1)])
    teacher.preprocessor = rescale
    expected = oracle.soft_target(mlp(2)(X), mlp(1)(3 * X)).mean()
    assert_close(logs_of(compiled(teacher, mlp(2)), X)["loss"], expected)


def test_compare_and_ensembles_apply_it_too():
    probabilities = keras.ops.softmax(mlp(1)(3 * X))
    assert_close(kd.Ensemble([task(1, 3.0)])(X), probabilities)
    figures = kd.compare({"task": task(1, 3.0)}, X, np.argmax(probabilities, -1), verbose=False)
    assert figures.to_dict()["task"]["accuracy"] == 1
    assert (np.argmax(mlp(1)(X), -1) != np.argmax(probabilities, -1)).any()


@pytest.mark.parametrize("given", [False, True])
def test_a_shared_preprocessor_is_saved_whole(tmp_path, given):
    shared = layers.Normalization()
    shared.adapt(3 * X + 1)
    options = dict.fromkeys(["teacher_preprocessing", "student_preprocessing"] * given, shared)
    distiller = compiled(Task(mlp(1), shared), Task(mlp(2), shared), **options)
    distiller.save(tmp_path / "run.keras")
    expected = oracle.soft_target(mlp(2)(shared(X)), mlp(1)(shared(X))).mean()
    assert_close(logs_of(keras.saving.load_model(tmp_path / "run.keras"), X)["loss"], expected)


@pytest.mark.parametrize("preprocessor", [lambda x: (x, x, x), tf.strings.length])
def test_one_that_makes_labels_or_does_not_fit_the_data_is_named(preprocessor):
    with pytest.raises((TypeError, ValueError), match="set the model's `preprocessor` to None"):
        fit(compiled(Task(mlp(1), preprocessor), mlp(2)), X)


def test_raw_text_trains_where_keras_would_choose_xla():
    def tokenize(text):
        return tf.one_hot(tf.strings.length(text) % 6, 6)

    models = (Task(mlp(seed), tokenize) for seed in (1, 2))
    distiller, tokens = compiled(*models, compile={"jit_compile": True}), tokenize(texts())
    expected = oracle.soft_target(mlp(2)(tokens), mlp(1)(tokens)).mean()
    assert_close(fit(distiller, texts())["loss"], [expected])
