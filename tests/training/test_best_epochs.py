"""Callbacks find the best epoch, whatever weights and temperatures do meanwhile."""

import keras
import numpy as np
import pytest
from helpers import CLASSES, assert_close, compiled, fit, from_logits, integers, mlp, normal
from keras import callbacks
from keras.optimizers.schedules import PolynomialDecay

import keras_kd as kd
from keras_kd.objective import auto_weights

X, Y = normal(16, 6), integers(CLASSES, 16)


def warming_up():
    return compiled(mlp(1), mlp(2), kd.losses.SoftTarget(weight=PolynomialDecay(0.0, 2, 1.0)))


def learn_and_unlearn(distiller, keeper, **kwargs):
    """Learns for four steps, an epoch each, and then unlearns. Returns each epoch's student."""
    students = []
    rate = callbacks.LearningRateScheduler(lambda epoch: 0.01 if epoch < 4 else -0.01)
    record = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: students.append(distiller.student.get_weights())
    )
    fit(distiller, X, epochs=9, callbacks=[rate, record, keeper], **kwargs)
    return students


@pytest.mark.parametrize("validation", [{}, {"validation_data": (X,)}], ids=["loss", "val_loss"])
def test_the_best_student_is_not_the_one_from_before_a_warm_up(tmp_path, validation):
    checkpoint = kd.callbacks.StudentCheckpoint(tmp_path / "s.keras")
    students = learn_and_unlearn(warming_up(), checkpoint, **validation)
    # A training loss is taken before its step, so it trails by one epoch.
    best = students[3 if validation else 4]
    assert_close(keras.saving.load_model(tmp_path / "s.keras").get_weights(), best, 0)


def test_early_stopping_waits_out_a_warm_up_and_then_stops():
    distiller, stopping = (
        warming_up(),
        callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    )
    students = learn_and_unlearn(distiller, stopping, validation_data=(X,))
    assert len(students) == 6
    assert_close(distiller.student.get_weights(), students[3], 0)


def test_a_diverged_student_is_never_the_best(tmp_path):
    distiller = warming_up()
    rate = callbacks.LearningRateScheduler(lambda epoch: np.inf if epoch else 0.0)
    checkpoint = kd.callbacks.StudentCheckpoint(tmp_path / "s.keras")
    history = fit(distiller, X, epochs=2, validation_data=(X,), callbacks=[rate, checkpoint])
    assert np.isnan(history["val_loss"][-1])
    assert_close(keras.saving.load_model(tmp_path / "s.keras").get_weights(), mlp(2).get_weights())


def test_the_rate_is_not_cut_when_an_auto_weight_settles(monkeypatch):
    monkeypatch.setattr(auto_weights, "SETTLING_STEPS", 2)
    hint = kd.losses.Hint("hidden", "hidden", weight="auto")
    distiller = compiled(mlp(1), mlp(2), hint, from_logits(), keras.optimizers.SGD(0.01))
    distiller._auto_weights.assign([1e-3], steps=0)  # As a new adapter's large gradient gives.
    plateau = callbacks.ReduceLROnPlateau(patience=1, min_delta=0)
    history = fit(distiller, X, Y, epochs=5, validation_data=(X, Y), callbacks=[plateau])
    assert history["val_loss"][2] > history["val_loss"][1]
    assert_close(history["learning_rate"], [0.01] * 5)


@pytest.mark.parametrize("scheduled", ["temperature", "weight"])
def test_a_term_is_compared_by_one_formula(tmp_path, scheduled):
    loss = kd.losses.SoftTarget(**{scheduled: PolynomialDecay(0.1, 20, 4.0)})
    checkpoint = callbacks.ModelCheckpoint(
        tmp_path / "{epoch}.keras", "val_soft_target", save_best_only=True
    )
    learn_and_unlearn(compiled(mlp(1), mlp(2), loss), checkpoint, validation_data=(X,))
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("as_list", [False, True], ids=["list", "CallbackList"])
def test_a_checkpoint_that_spans_two_fits_follows_a_weight_set_by_hand(tmp_path, as_list):
    distiller = compiled(mlp(1), mlp(2))
    checkpoint = kd.callbacks.StudentCheckpoint(tmp_path / "s.keras")
    given = callbacks.CallbackList([checkpoint], add_history=True, model=distiller)
    losses = []
    for weight in 1.0, 10.0:
        distiller.distillation_losses[0].weight = weight
        distiller.compile("sgd")
        losses.append(fit(distiller, X, callbacks=given if as_list else [checkpoint])["loss"][-1])
    assert np.diff(losses) > 0
    saved = keras.saving.load_model(tmp_path / "s.keras")
    assert_close(saved.get_weights(), distiller.student.get_weights(), 0)


@pytest.mark.parametrize("scheduled", ["student_loss_weight", "weight", "temperature"])
@pytest.mark.parametrize("ends", [(0.9, 0.1), (0.1, 0.9)], ids=["falling", "rising"])
def test_a_schedule_that_lasts_the_run_works_as_a_constant(tmp_path, scheduled, ends):
    setting = {scheduled: PolynomialDecay(ends[0], 9, ends[1])}
    alpha = {"student_loss_weight": setting.pop("student_loss_weight", 0.5)}
    distiller = compiled(mlp(1), mlp(2), kd.losses.SoftTarget(**setting), from_logits(), **alpha)
    stopping, labels = callbacks.EarlyStopping(patience=2), np.argmax(mlp(1)(X), -1)
    keepers = [stopping, kd.callbacks.StudentCheckpoint(tmp_path / "s.keras")]
    students = learn_and_unlearn(distiller, keepers, y=labels, validation_data=(X, labels))
    assert len(students) == 6
    assert stopping.best == distiller.history.history["val_loss"][3]
    assert_close(keras.saving.load_model(tmp_path / "s.keras").get_weights(), students[3], 0)


@pytest.mark.parametrize("file", ["s.keras", "s.weights.h5", "s-{epoch:02d}.keras"])
@pytest.mark.parametrize("monitor", [None, "val_agreement"])
def test_a_restart_replaces_the_student_only_with_a_better_one(tmp_path, file, monitor):
    def run(student, weight):
        loss = kd.losses.SoftTarget(weight=weight)
        distiller = compiled(mlp(1), student, loss, optimizer=keras.optimizers.SGD(0.0))
        options = {"save_weights_only": file.endswith(".h5")}
        checkpoint = kd.callbacks.StudentCheckpoint(tmp_path / file, monitor, **options)
        fit(distiller, X, validation_data=(X,), callbacks=[checkpoint])
        (path,) = tmp_path.iterdir()
        (stored := mlp(0)).load_weights(path)
        return stored.get_weights()

    near = mlp(1)
    near.weights[-1].assign_add(np.array([1, 0, 0, 0, 0], "float32"))
    assert_close(run(near, 1.0), near.get_weights(), 0)
    with pytest.warns(UserWarning, match="still holds the student of an earlier run"):
        assert_close(run(mlp(2), 1e-3), near.get_weights(), 0)
    assert_close(run(mlp(1), 1.0), mlp(1).get_weights(), 0)


def test_a_student_of_another_size_starts_a_new_contest(tmp_path):
    for student in mlp(1), mlp(2, width=3):
        checkpoint = kd.callbacks.StudentCheckpoint(tmp_path / "s.keras")
        fit(compiled(mlp(1), student), X, callbacks=[checkpoint])
    assert keras.saving.load_model(tmp_path / "s.keras").count_params() == student.count_params()
