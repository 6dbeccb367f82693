"""The recipe that a Distiller uses when no losses are named."""

import keras
import numpy as np
import oracle
import pytest
import sklearn.datasets
from helpers import CLASSES, assert_close, fit, from_logits, integers, logs_of, mlp, normal
from keras import layers
from keras.optimizers import SGD, Adam

import keras_kd as kd


def test_it_is_its_documented_formula_at_any_batch_size():
    x, y, teacher, student = normal(12, 6), integers(CLASSES, 12), mlp(1), mlp(2)
    distiller = kd.Distiller(teacher, student)
    distiller.compile("sgd", from_logits())
    term = oracle.blend(student(x), teacher(x)).mean()
    expected = 0.1 * oracle.cross_entropy(student(x), y).mean() + 0.9 * term
    for batch_size in 1, 5:
        logs = logs_of(distiller, x, y, batch_size=batch_size)
        assert_close([logs["blend"], logs["loss"]], [term, expected])


def test_its_second_part_is_dists_where_the_answers_are_not_flat():
    student, teacher = 30 * normal(4, 1000, seed=1), 30 * normal(4, 1000, seed=2)
    second = kd.losses.Blend()(student, teacher) - kd.losses.Blend(4.0, 0.0)(student, teacher)
    np.testing.assert_allclose(second, oracle.dist(student, teacher, g=0) / 4, rtol=0.01)


@pytest.mark.parametrize("optimizer", [lambda: SGD(0.05, 0.9), lambda: Adam(0.01)])
@pytest.mark.parametrize(
    ("units", "activation", "loss"),
    [
        (10, "softmax", "sparse_categorical_crossentropy"),
        (3, "softmax", None),
        (2, "softmax", "sparse_categorical_crossentropy"),
        (1, "sigmoid", "binary_crossentropy"),
        (4, "sigmoid", None),
    ],
)
def test_a_student_that_starts_flat_learns_a_sure_teacher(units, activation, loss, optimizer):
    x = sklearn.datasets.load_digits().data.astype("float32") / 16
    centred = layers.Normalization(mean=x.mean(axis=0), variance=np.ones(64))
    head = layers.Dense(units, activation, kernel_initializer=keras.initializers.RandomNormal(0, 3))
    teacher = keras.Sequential([keras.Input((64,)), centred, head])
    head = layers.Dense(units, activation, kernel_initializer="zeros")
    student = keras.Sequential([keras.Input((64,)), layers.Dense(32, "relu"), head])
    answers = teacher(x).numpy()
    y = answers.argmax(axis=1) if activation == "softmax" else answers.round()
    distiller = kd.Distiller(teacher, student)
    distiller.compile(optimizer(), loss)
    assert fit(distiller, x, y if loss else None, epochs=10)["agreement"][-1] > 0.85
