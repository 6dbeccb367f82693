"""Callbacks, saving, resuming and export."""

import csv
import signal

import keras
import numpy as np
import onnxruntime
import pytest
import resumable
import tensorflow as tf
from helpers import (
    CLASSES,
    ROOT,
    assert_close,
    chain,
    cnn,
    compiled,
    finish,
    fit,
    from_logits,
    integers,
    logs_of,
    mixed_losses,
    mlp,
    normal,
    seeded,
    start,
)
from keras import layers

import keras_kd as kd

X, IMAGES, Y = normal(16, 6), normal(16, 8, 8, 3), integers(CLASSES, 16)


def stateful_distiller():
    """One with every kind of state: Adam, adapters, schedules, BatchNorm and dropout."""
    keras.utils.set_random_seed(0)
    ramp = keras.optimizers.schedules.PolynomialDecay(0.9, 6, 0.2)
    return compiled(
        cnn(1, 6),
        chain((8, 8, 3), layers.Dropout(0.3), cnn(2, norm="plain"), seed=2),
        [kd.losses.SoftTarget(ramp, weight=ramp), *mixed_losses()[2:]],
        from_logits(),
        keras.optimizers.Adam(0.01),
        {"metrics": ["accuracy"]},
        student_loss_weight=ramp,
        teacher_preprocessing=layers.Rescaling(0.5),
    )


@pytest.mark.parametrize("file", ["whole.keras", "only.weights.h5"])
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_two_and_two_epochs_equal_four(tmp_path, file):
    straight = stateful_distiller()
    expected = fit(straight, IMAGES, Y, batch_size=8, epochs=4)
    first = stateful_distiller()
    fit(first, IMAGES, Y, batch_size=8, epochs=2)
    if file.endswith(".keras"):
        first.save(tmp_path / file)
        second = keras.saving.load_model(tmp_path / file)
    else:
        first.save_weights(tmp_path / file)
        second = stateful_distiller()
        seeded(second.teacher, 9)
        second.load_weights(tmp_path / file)
    history = fit(second, IMAGES, Y, batch_size=8, epochs=2)
    assert_close(history, {key: values[2:] for key, values in expected.items()})
    assert_close(second.get_weights(), straight.get_weights())


@keras.saving.register_keras_serializable("tests")
class Bag(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.head = layers.Embedding(9, 3, name="embed"), layers.Dense(CLASSES)

    def call(self, tokens):
        return self.head(keras.ops.mean(self.embed(tokens), axis=1))


def test_subclassed_models_resume_without_being_built_first(tmp_path):
    def new():
        return compiled(Bag(), Bag(), None, from_logits(), "adam")

    tokens, first, second = integers(9, 16, 4), new(), new()
    fit(first, tokens, Y)
    first.save(tmp_path / "bag.keras")
    second.load_weights(tmp_path / "bag.keras")
    third = keras.saving.load_model(tmp_path / "bag.keras")
    expected, *resumed = (fit(x, tokens, Y, epochs=2) for x in (first, second, third))
    assert_close(resumed, [expected] * 2)


def test_a_distiller_can_be_saved_before_it_has_seen_data(tmp_path):
    distiller = compiled(mlp(1), mlp(2), kd.losses.Hint("hidden", "hidden"), teacher_cache=False)
    distiller.save(tmp_path / "new.keras")
    loaded = keras.saving.load_model(tmp_path / "new.keras")
    assert_close(logs_of(loaded, X), logs_of(distiller, X))
    assert loaded.teacher_cache.status == "turned off"


@pytest.mark.parametrize("source", ["another student", "another teacher", "a plain model"])
def test_weights_of_the_wrong_model_raise_and_change_nothing(tmp_path, source):
    other = {
        "another student": kd.Distiller(mlp(3), mlp(4, after=[layers.Dense(CLASSES)])),
        "another teacher": kd.Distiller(mlp(3, width=9), mlp(4)),
        "a plain model": mlp(4),
    }[source]
    other.save_weights(tmp_path / "other.weights.h5")
    distiller = kd.Distiller(mlp(1), mlp(2))
    with pytest.raises(ValueError, match=r"another (student|teacher)|holds no Distiller"):
        distiller.load_weights(tmp_path / "other.weights.h5")
    assert_close(distiller.teacher.get_weights(), mlp(1).get_weights(), 0)
    assert_close(distiller.student.get_weights(), mlp(2).get_weights(), 0)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_one(tmp_path):
    finish(start(ROOT / "tests/resumable.py", tmp_path, 5), -signal.SIGKILL)
    strategy = tf.distribute.get_strategy()
    resumed, epochs = resumable.run(tmp_path, strategy, dropout=0.3)
    (tmp_path / "straight").mkdir()
    straight, _ = resumable.run(tmp_path / "straight", strategy, dropout=0.3)
    assert epochs == 2
    assert_close(resumed.get_weights(), straight.get_weights(), 1e-6)


@pytest.mark.parametrize(
    ("monitor", "best"), [("val_agreement", max), ("soft_target", min), ("val_student_loss", min)]
)
def test_stock_callbacks_work_and_need_no_mode(tmp_path, monitor, best):
    stopping = keras.callbacks.EarlyStopping(monitor, patience=9, restore_best_weights=True)
    plateau = keras.callbacks.ReduceLROnPlateau(monitor, patience=1, min_delta=9)
    checkpoint = keras.callbacks.ModelCheckpoint(
        tmp_path / "best.keras", monitor, save_best_only=True
    )
    writers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    distiller = compiled(mlp(1), mlp(2), loss=from_logits(), optimizer=keras.optimizers.SGD(0.5))
    callbacks = [stopping, plateau, checkpoint, *writers]
    many = normal(400, 6), integers(CLASSES, 400)
    history = fit(distiller, X, Y, epochs=4, validation_data=many, callbacks=callbacks)
    assert len(set(history[monitor])) > 1
    assert stopping.best == checkpoint.best == best(history[monitor])
    assert history["learning_rate"][-1] < 0.5
    with (tmp_path / "log.csv").open() as file:
        assert [float(row[monitor]) for row in csv.DictReader(file)] == history[monitor]
    assert list(tmp_path.glob("train/events*"))
    assert_close(
        keras.saving.load_model(tmp_path / "best.keras").get_weights(), distiller.get_weights()
    )


@pytest.mark.parametrize("save_best_only", [True, False])
@pytest.mark.parametrize("validation", [{}, {"validation_data": (X,), "validation_freq": 2}])
def test_the_student_checkpoint_keeps_the_best_or_the_latest(tmp_path, save_best_only, validation):
    students = []
    distiller = compiled(mlp(1), mlp(2))
    callbacks = [
        # Each epoch is worse than the one before.
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.0),
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: distiller.student.weights[-1].assign_add([3, 0, 0, 0, 0]),
            on_epoch_end=lambda *_: students.append(distiller.student.get_weights()),
        ),
        kd.callbacks.StudentCheckpoint(tmp_path / "new" / "s.keras", save_best_only=save_best_only),
    ]
    fit(distiller, X, epochs=5, callbacks=callbacks, **validation)
    saved = keras.saving.load_model(tmp_path / "new" / "s.keras")
    assert type(saved) is keras.Sequential
    assert_close(saved.get_weights(), students[len(validation) // 2 if save_best_only else -1], 0)


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_saving_keeps_permissions_and_follows_a_link(tmp_path, suffix):
    (tmp_path / "elsewhere").mkdir()
    file, link = tmp_path / f"elsewhere/file{suffix}", tmp_path / f"link{suffix}"
    file.touch(0o600)
    link.symlink_to(file)
    distiller = compiled(mlp(1), mlp(2))
    (distiller.save if suffix == ".keras" else distiller.save_weights)(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    (other := compiled(mlp(3), mlp(4))).load_weights(file)
    assert_close(other.student.get_weights(), mlp(2).get_weights(), 0)
    assert {x.name for x in tmp_path.rglob("*")} == {"elsewhere", file.name, link.name}


KILLED_WHILE_WRITING = """
import os, signal, sys
from helpers import *

distiller = compiled(mlp(1), mlp(2))
checkpoint = kd.callbacks.StudentCheckpoint(sys.argv[1] + "/student.keras", save_best_only=False)
fit(distiller, normal(4, 6), callbacks=[checkpoint])
np.savez(sys.argv[1] + "/good.npz", *distiller.student.get_weights())
distiller.student.layers[-1].save_own_variables = lambda _: os.kill(os.getpid(), signal.SIGKILL)
fit(distiller, normal(4, 6), callbacks=[checkpoint])
"""


@pytest.mark.slow
def test_a_kill_during_the_write_leaves_the_last_good_student(tmp_path):
    finish(start("-c", KILLED_WHILE_WRITING, tmp_path), -signal.SIGKILL)
    saved = keras.saving.load_model(tmp_path / "student.keras")
    assert_close(saved.get_weights(), list(np.load(tmp_path / "good.npz").values()), 0)


@pytest.fixture
def trained():
    inputs = keras.Input((6,), name="measurements")
    student = keras.Model(inputs, layers.Dense(CLASSES)(layers.Dense(3, name="hidden")(inputs)))
    losses = [kd.losses.SoftTarget(), kd.losses.Hint("hidden", "hidden")]
    distiller = compiled(mlp(1, width=512), student, losses, optimizer="adam")
    fit(distiller, X)
    return distiller


def test_the_saved_model_holds_the_student_alone(trained, tmp_path):
    trained.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    (output,) = served.signatures["serving_default"](measurements=X).values()
    assert_close(output, trained.student(X))
    stored = tf.train.list_variables(str(tmp_path / "served/variables/variables"))
    assert {tuple(shape) for _, shape in stored} == {(), (6, 3), (3,), (3, CLASSES), (CLASSES,)}


def test_export_to_litert(trained, tmp_path):
    trained.export(tmp_path / "student.tflite", format="litert", verbose=False)
    runner = tf.lite.Interpreter(str(tmp_path / "student.tflite")).get_signature_runner()
    (output,) = runner(measurements=X).values()
    assert_close(output, trained.student(X))
    assert (tmp_path / "student.tflite").stat().st_size < 512 * 6 * 4


def test_export_to_onnx(trained, tmp_path):
    trained.export(tmp_path / "student.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "student.onnx")
    assert_close(session.run(None, {"measurements": X})[0], trained.student(X))
    assert (tmp_path / "student.onnx").stat().st_size < 512 * 6 * 4
