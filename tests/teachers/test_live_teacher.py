"""The shortcuts for a teacher that has to run leave its answers as they are."""

import threading

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import CLASSES, assert_close, chain, cnn, compiled, feature, fit, logs_of, mlp, normal
from keras import layers

import keras_kd as kd
from keras_kd.teachers.cache.source import TargetSource
from keras_kd.teachers.passes import folding

IMAGES = normal(12, 8, 8, 3)


def normalised_teacher():
    return chain(
        (8, 8, 3),
        layers.Conv2D(4, 3, use_bias=False, name="convolution"),
        layers.BatchNormalization(name="norm"),
        layers.DepthwiseConv2D(2, depth_multiplier=2),
        layers.BatchNormalization(center=False),
        layers.Conv2D(2, 1, activation="tanh"),  # These two cannot be folded.
        layers.BatchNormalization(),
        layers.Conv2D(2, 1),
        layers.BatchNormalization(axis=1),
        layers.Flatten(),
        layers.Dense(CLASSES),
        layers.BatchNormalization(scale=False),
    )


def test_folding_changes_no_target_and_follows_the_weights(monkeypatch):
    folded, fold = set(), folding._folded
    monkeypatch.setattr(folding, "_folded", lambda *args: folded.add(args[1]) or fold(*args))
    teacher, student = normalised_teacher(), cnn(2)
    taps = "convolution", "norm"
    losses = [kd.losses.SoftTarget(), *(kd.losses.MMD(tap, "first", name=tap) for tap in taps)]
    distiller = compiled(teacher, student, losses, teacher_cache=False)
    for _ in range(2):
        logs, ours = logs_of(distiller, IMAGES), feature(student, "first", IMAGES)
        expected = {tap: oracle.mmd(ours, feature(teacher, tap, IMAGES)).mean() for tap in taps}
        expected["soft_target"] = oracle.soft_target(student(IMAGES), teacher(IMAGES)).mean()
        assert_close({key: logs[key] for key in expected}, expected)
        teacher.get_layer("norm").gamma.assign_add(np.ones(4))
    assert len(folded) == 3
    folded.clear()
    logs_of(distiller, IMAGES[:5])  # A new trace folds too, so the trial on real rows passed.
    assert len(folded) == 3


def test_a_fold_that_differs_from_the_teacher_is_not_used(monkeypatch):
    fold = folding._folded
    monkeypatch.setattr(folding, "_folded", lambda *args: 1.01 * fold(*args))
    teacher, student = normalised_teacher(), cnn(2)
    expected = oracle.soft_target(student(IMAGES), teacher(IMAGES)).mean()
    assert_close(logs_of(compiled(teacher, student), IMAGES)["loss"], expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_teacher_is_close_and_can_be_cached(dtype):
    distillers = [compiled(cnn(1, norm="plain"), cnn(2), teacher_dtype=x) for x in (dtype, None)]
    reduced, exact = (fit(distiller, IMAGES, epochs=2)["loss"] for distiller in distillers)
    assert reduced != exact
    assert_close(reduced, exact, 0.03)
    assert distillers[0].teacher_cache.hits == 12


def test_a_precision_in_which_the_teacher_overflows_is_refused():
    with pytest.raises(ValueError, match="teacher_dtype='float16'"):
        fit(compiled(cnn(1), cnn(2), teacher_dtype="float16"), 1e5 * IMAGES)


def test_the_teacher_stops_at_the_last_tap_that_is_needed():
    check = layers.Lambda(lambda x: tf.gather(x, [99], axis=1), output_shape=(1,))
    teacher = chain((6,), layers.Dense(4, name="hidden"), check)  # Fails whenever it is run.
    history = fit(compiled(teacher, mlp(2), kd.losses.Hint("hidden", "hidden")), normal(8, 6))
    assert history["loss"][0] > 0


@pytest.mark.not_on_gpu("XLA ignores the seed of `tf.random`.")
def test_working_ahead_changes_nothing_and_never_crosses_an_epoch(monkeypatch):
    threads, fetch = [], TargetSource.fetch
    monkeypatch.setattr(
        TargetSource, "fetch", lambda *args: threads.append(threading.get_ident()) or fetch(*args)
    )

    def train(**hooks):
        teacher = mlp(1, after=[layers.Lambda(lambda z: z + tf.random.normal(tf.shape(z), seed=1))])
        bias = teacher.weights[-1]
        callback = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: bias.assign(2 * bias), **hooks
        )
        keras.utils.set_random_seed(0)
        distiller = compiled(teacher, mlp(2))
        data = tf.data.Dataset.from_tensor_slices(normal(60, 6)).batch(4)
        threads.clear()
        history = fit(distiller, data, epochs=3, steps_per_epoch=4, callbacks=[callback])
        return (history, distiller.get_weights(), len(threads)), len(set(threads))

    (ahead, two), (in_turn, one) = train(), train(on_train_batch_begin=lambda *_, **__: None)
    assert (two, one) == (2, 1)
    assert_close(ahead, in_turn, 0)


def test_an_error_in_the_data_that_is_read_ahead_reaches_the_caller():
    x = normal(40, 6)
    x[30] = np.nan
    batches = tf.data.Dataset.from_tensor_slices(x).batch(4)
    distiller = compiled(mlp(1), mlp(2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
        fit(distiller, batches.map(lambda rows: tf.debugging.check_numerics(rows, "a bad row")))
    assert distiller.optimizer.iterations == 7
    fit(distiller, batches.take(5))
    assert distiller.optimizer.iterations == 12
