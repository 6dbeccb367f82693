"""`weight="auto"` gives a term half the main loss's gradient, once."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import CLASSES, assert_close, chain, compiled, fit, from_logits, integers, mlp, normal
from keras import layers

from keras_kd.losses import Hint, SoftTarget

X, Y = normal(16, 6), integers(CLASSES, 16)


def hinted(weight="auto", student=None, teacher=None, **kwargs):
    hint = Hint("hidden", "hidden", weight=weight)
    return compiled(teacher or mlp(1), student or mlp(2), hint, from_logits(), **kwargs)


@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}, {"jit_compile": True}])
def test_the_gradient_is_half_the_main_one_and_the_weight_stays(mode):
    teacher, student = mlp(1), mlp(2)
    hidden, x = student.get_layer("hidden"), X[:8]
    with tf.GradientTape(persistent=True) as tape:
        main = 0.1 * from_logits()(Y[:8], student(x))
        term = 0.9 * tf.reduce_mean((hidden(x) - teacher.get_layer("hidden")(x)) ** 2)
    norms = [tf.linalg.global_norm(tape.gradient(loss, hidden.weights)) for loss in (main, term)]
    history = fit(hinted(compile=mode), X, Y, batch_size=8, epochs=2)
    assert_close(history["hint_weight"], [0.5 * norms[0] / norms[1]] * 2)


def test_measuring_changes_no_statistic_seed_or_log():
    def run(weight):
        stack = (
            layers.Dense(8, name="hidden"),
            layers.BatchNormalization(),
            layers.Dropout(0.5, seed=1),
        )
        student = chain((6,), *stack, layers.Dense(CLASSES), seed=2)
        distiller = hinted(weight, student, compile={"metrics": ["accuracy"]})
        return fit(distiller, X, Y, batch_size=8), student.get_weights()

    automatic = run("auto")
    (weight,) = automatic[0].pop("hint_weight")
    assert_close(automatic, run(weight))


def test_it_waits_while_the_student_is_a_copy_of_the_teacher():
    weights = fit(hinted(student=mlp(1)), X, Y, epochs=3)["hint_weight"]
    assert weights[0] == 0 < weights[1] == weights[2]


def test_it_is_saved(tmp_path):
    first = hinted()
    weight = fit(first, X, Y)["hint_weight"]
    first.save(tmp_path / "run.keras")
    first.save_weights(tmp_path / "run.weights.h5")
    fresh = hinted()
    fresh.load_weights(tmp_path / "run.weights.h5")
    for twin in fresh, keras.saving.load_model(tmp_path / "run.keras"):
        assert fit(twin, X, Y)["hint_weight"] == weight


def test_a_float16_student_gets_about_the_same_weight():
    students = mlp(2), mlp(2, dtype="mixed_float16")
    assert_close(*(fit(hinted(student=x), X, Y)["hint_weight"] for x in students), 1e-2)


def test_another_term_can_be_the_main_loss_but_there_must_be_one():
    losses = [SoftTarget(), Hint("hidden", "hidden", weight="auto")]
    assert np.all(np.array(fit(compiled(mlp(1), mlp(2), losses), X)["hint_weight"]) > 0)
    with pytest.raises(ValueError, match="needs a main loss"):
        fit(compiled(mlp(1), mlp(2), losses[1:]), X)


def test_a_hand_written_loop_is_told_to_set_it_first():
    with pytest.raises(RuntimeError, match="Call `train_on_batch` once"):
        hinted().train_step((X, Y))
