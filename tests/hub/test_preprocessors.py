"""A KerasHub task is read as its `predict` reads it, with its `preprocessor`."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import assert_close, compiled, fit, logs_of
from hub import tiny
from hub.tiny import TEXTS

import keras_kd as kd

X = tiny.IMAGES[:8]


def bare(seed, x):
    return tiny.resnet(None, seed)(x)


@pytest.mark.parametrize(
    ("own", "given", "applied"),
    [(0.02, None, 0.02), (0.02, lambda x: x / 100, 0.01), (None, None, 1)],
)
def test_each_model_gets_its_own_preprocessor_unless_another_is_given(own, given, applied):
    distiller = compiled(tiny.resnet(own, 1), tiny.resnet(0.005, 2), teacher_preprocessing=given)
    expected = oracle.soft_target(bare(2, 0.005 * X), bare(1, applied * X)).mean()
    assert_close(distiller.predict(X, verbose=0), bare(2, 0.005 * X))
    assert_close(logs_of(distiller, X)["loss"], expected, 1e-4)


def test_compare_and_ensembles_apply_it_too():
    task = tiny.text_classifier()
    probabilities = keras.ops.softmax(task(task.preprocessor(TEXTS)))
    assert_close(kd.Ensemble([task])(tf.constant(TEXTS)), probabilities)
    figures = kd.compare(
        {"task": task}, tf.constant(TEXTS), np.argmax(probabilities, -1), verbose=False
    )
    assert figures.to_dict()["task"]["accuracy"] == 1


@pytest.mark.parametrize("given", [False, True])
def test_a_shared_preprocessor_is_saved_whole(tmp_path, given):
    teacher, student = (tiny.text_classifier(seed=seed, num_layers=1) for seed in (1, 2))
    student.preprocessor = shared = teacher.preprocessor
    options = dict.fromkeys(["teacher_preprocessing", "student_preprocessing"] * given, shared)
    compiled(teacher, student, **options).save(tmp_path / "run.keras")
    expected = oracle.soft_target(student(shared(TEXTS)), teacher(shared(TEXTS))).mean()
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert_close(logs_of(loaded, tf.constant(TEXTS))["loss"], expected)


def test_tokens_pass_it_and_other_data_that_does_not_fit_names_it():
    distiller = compiled(*(tiny.text_classifier(seed=seed, num_layers=1) for seed in (1, 2)))
    tokens = distiller.student.preprocessor(TEXTS)
    assert_close(logs_of(distiller, tokens), logs_of(distiller, TEXTS))
    with pytest.raises((TypeError, ValueError), match="set the model's `preprocessor` to None"):
        fit(distiller, {"words": np.array(TEXTS)})


def test_raw_text_trains_where_keras_would_choose_xla_and_is_served(tmp_path):
    teacher, student = (tiny.text_classifier(seed=seed, num_layers=1) for seed in (1, 2))
    distiller, texts = compiled(teacher, student, compile={"jit_compile": True}), tf.constant(TEXTS)
    before = logs_of(distiller, texts)["loss"]
    fit(distiller, texts)
    assert logs_of(distiller, texts)["loss"] < before
    distiller.export(tmp_path, verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    assert_close(served.serve(texts), student(student.preprocessor(TEXTS)))


def test_a_language_models_padding_is_left_out():
    teacher, student = tiny.llama(), tiny.lively(tiny.llama(), seed=2)
    expected = oracle.soft_target(student(tiny.TOKENS), teacher(tiny.TOKENS))[tiny.REAL].mean()
    assert_close(logs_of(compiled(teacher, student), tiny.TOKENS)["loss"], expected)
