"""`weight="auto"` gives a term a gradient as large as the main loss's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import CLASSES, assert_close, chain, compiled, fit, from_logits, integers, mlp, normal
from keras import layers

from keras_kd.losses import Hint, SoftTarget
from keras_kd.objective import auto_weights

X, Y = normal(16, 6), integers(CLASSES, 16)


def hinted(weight="auto", student=None, teacher=None, **kwargs):
    hint = Hint("hidden", "hidden", weight=weight)
    return compiled(teacher or mlp(1), student or mlp(2), hint, from_logits(), **kwargs)


def ratio_of_gradients(student):
    teacher, hidden = mlp(1), student.get_layer("hidden")
    with tf.GradientTape(persistent=True) as tape:
        main = 0.1 * from_logits()(Y, student(X))
        term = 0.9 * tf.reduce_mean((hidden(X) - teacher.get_layer("hidden")(X)) ** 2)
    norms = [tf.linalg.global_norm(tape.gradient(loss, hidden.weights)) for loss in (main, term)]
    return norms[0] / norms[1]


@pytest.fixture
def settles_at_step_3(monkeypatch):
    monkeypatch.setattr(auto_weights, "SETTLING_STEPS", 3)


@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}, {"jit_compile": True}])
def test_it_is_measured_at_first_and_once_more_and_then_stays(mode, settles_at_step_3):
    distiller = hinted(compile=mode)
    for steps in 3, 4:
        expected = ratio_of_gradients(distiller.student)
        assert_close(fit(distiller, X, Y, epochs=steps)["hint_weight"], [expected] * steps)


def test_a_last_measurement_without_gradients_keeps_the_first(settles_at_step_3):
    distiller = hinted()
    weight = fit(distiller, X, Y, epochs=3)["hint_weight"][-1]
    assert fit(distiller, X, Y, sample_weight=np.zeros(16))["hint_weight"] == [weight]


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


def test_it_is_saved_with_the_steps_until_it_settles(tmp_path, settles_at_step_3):
    first = hinted()
    fit(first, X, Y, epochs=2)
    first.save(tmp_path / "run.keras")
    first.save_weights(tmp_path / "run.weights.h5")
    fresh = hinted()
    fresh.load_weights(tmp_path / "run.weights.h5")
    expected = fit(first, X, Y, epochs=3)["hint_weight"]
    assert expected[0] != expected[1] == expected[2]
    for twin in fresh, keras.saving.load_model(tmp_path / "run.keras"):
        assert_close(fit(twin, X, Y, epochs=3)["hint_weight"], expected)


def test_it_can_be_chosen_after_the_distiller_was_made():
    distiller = hinted(1.0)
    distiller.distillation_losses[0].weight = "auto"
    distiller.compile("sgd", from_logits())
    assert_close(fit(distiller, X, Y)["hint_weight"], [ratio_of_gradients(mlp(2))])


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
