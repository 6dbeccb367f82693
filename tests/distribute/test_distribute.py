"""Many devices and many workers give the result of one device."""

import functools
import json
import pickle
import signal
import socket

import keras
import numpy as np
import pytest
import resumable
import scenarios
import tensorflow as tf
from helpers import (
    ROOT,
    assert_close,
    cnn,
    compiled,
    finish,
    fit,
    from_logits,
    mirrored,
    mlp,
    normal,
    start,
)
from scenarios import X, Y

import keras_kd as kd


@functools.cache
def on_one_device(name):
    return scenarios.run(name, tf.distribute.get_strategy())


@pytest.mark.parametrize(
    # Two workers run every scenario too.
    ("name", "devices"),
    [*((name, 3) for name in scenarios.SCENARIOS), ("sequences", 2)],
)
@pytest.mark.slow
def test_mirrored_devices_match_one(name, devices):
    assert_close(scenarios.run(name, mirrored(devices)), on_one_device(name))


def test_the_one_device_strategy():
    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    assert_close(scenarios.run("options", strategy), on_one_device("options"))


def test_an_overflow_skips_the_step_and_halves_the_scale():
    assert on_one_device("overflow")["scale"] == 2**14


def test_an_empty_replica_leaves_plain_batch_norm_finite():
    with mirrored(3).scope():
        distiller = compiled(cnn(1), cnn(2, norm="plain"))
    data = tf.data.Dataset.from_tensor_slices(normal(16, 8, 8, 3)).batch(12)
    assert np.isfinite(fit(distiller, data)["loss"]).all()
    copies = [copy for weight in distiller.weights for copy in weight.value.values]
    assert all(np.isfinite(copy).all() for copy in copies)


def test_plain_batch_norm_ends_with_the_mean_of_the_replicas_statistics():
    with mirrored(2).scope():
        norm = keras.layers.BatchNormalization(momentum=0.5)
        distiller = compiled(mlp(1), keras.Sequential([keras.Input((6,)), norm, mlp(2)]))
    fit(distiller, X[:14])
    assert_close(list(norm.moving_mean.value.values), [X[:14].mean(axis=0) / 2] * 2)


def test_a_mirrored_run_resumes_from_a_saved_distiller(tmp_path):
    def new():
        losses = [kd.losses.SoftTarget(), kd.losses.Hint("hidden", "head")]
        keras.utils.set_random_seed(0)
        return compiled(mlp(1), mlp(2), losses, from_logits(), "adam", {"metrics": ["accuracy"]})

    straight = new()
    fit(straight, X, Y, epochs=2)
    with mirrored(2).scope():
        first = new()
        fit(first, X, Y)
        first.save(tmp_path / "half.keras")
        second = keras.saving.load_model(tmp_path / "half.keras")
    second.train_on_batch(X, Y)
    assert_close(second.get_weights(), straight.get_weights())


@pytest.mark.parametrize("outside", ["teacher", "student", "optimizer", "metric"])
def test_a_part_made_outside_the_scope_is_refused(outside):
    makers = {
        "teacher": lambda: mlp(1),
        "student": lambda: mlp(2),
        "optimizer": keras.optimizers.SGD,
        "metric": keras.metrics.SparseCategoricalAccuracy,
    }
    stray = makers.pop(outside)()
    with mirrored(2).scope(), pytest.raises(ValueError, match=rf"The {outside}.*strategy.scope"):
        parts = {name: make() for name, make in makers.items()} | {outside: stray}
        fit(compiled(compile={"metrics": [parts.pop("metric")]}, **parts), X, Y)


def test_a_distiller_made_outside_the_scope_is_refused():
    with mirrored(2).scope():
        teacher, student = mlp(1), mlp(2)
    with pytest.raises(ValueError, match=r"strategy\.scope"):
        kd.Distiller(teacher, student)


def test_unsupported_strategies_are_refused():
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with central.scope(), pytest.raises(ValueError, match=r"use one of those.*CentralStorage"):
        kd.Distiller(mlp(1), mlp(2))


def start_workers(script, *arguments_of_each):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]}
    return [
        start(
            ROOT / "tests" / script,
            *arguments,
            WORKER=str(index),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
        )
        for index, arguments in enumerate(arguments_of_each)
    ]


def finish_all(workers):
    try:
        for worker in workers:
            finish(worker)
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
def test_two_workers_match_one_device_and_only_the_chief_writes(tmp_path):
    finish_all(start_workers("scenarios.py", [tmp_path], [tmp_path]))
    expected = {name: on_one_device(name) for name in scenarios.SCENARIOS}
    for worker in "01":
        assert_close(pickle.loads((tmp_path / worker / "results").read_bytes()), expected)
    # With unsynchronised BatchNorm, the workers still end with one model.
    assert_close(*(dict(np.load(tmp_path / f"{worker}.npz")) for worker in "01"), 0)
    written = [{path.name for path in (tmp_path / worker).iterdir()} for worker in "01"]
    assert written == [{"results", "student.keras", "distiller.keras", "served"}, {"results"}]


@pytest.mark.slow
def test_two_workers_resume_after_one_is_killed(tmp_path):
    chief, victim = start_workers("resumable.py", [tmp_path, -1], [tmp_path, 5])
    try:
        finish(victim, -signal.SIGKILL)
    finally:
        chief.kill()  # As a scheduler does before it restarts the job.
        chief.communicate()
    finish_all(start_workers("resumable.py", [tmp_path, -1], [tmp_path, -1]))

    (tmp_path / "straight").mkdir()
    straight, _ = resumable.run(tmp_path / "straight", tf.distribute.get_strategy())
    for worker in "01":
        epochs, *weights = np.load(tmp_path / f"weights-{worker}.npz").values()
        assert epochs == 2
        assert_close(weights, straight.get_weights())
    saved = keras.saving.load_model(tmp_path / "distiller.keras")
    assert_close(saved.get_weights(), straight.get_weights())
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + 3


def test_one_batch_is_dealt_out_and_not_given_to_every_replica():
    def step(strategy):
        with strategy.scope():
            distiller = compiled(mlp(1), mlp(2), loss=from_logits(reduction="sum"))
        return distiller.train_on_batch(X, Y), distiller.get_weights()

    assert_close(step(mirrored(2)), step(tf.distribute.get_strategy()))
