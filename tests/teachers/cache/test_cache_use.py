"""The cache among other Distillers, threads, callbacks and subclasses."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    compiled,
    fit,
    integers,
    logs_of,
    mlp,
    normal,
    trained,
)
from keras import layers, ops

import keras_kd as kd
from keras_kd.teachers.base import UnsafeToCache
from keras_kd.teachers.cache import store
from keras_kd.teachers.cache.codec import RowCodec
from keras_kd.teachers.cache.fingerprint import GraphFingerprint
from keras_kd.teachers.cache.section import Budget

X = normal(40, 6)
ROW = 4 * CLASSES + 4 + 160  # Logits, the top class, and Python's overhead.


@pytest.mark.not_on_gpu("The imitation's device is the default of one thread only.")
def test_two_threads_that_share_a_cache_get_their_own_teachers_answers():
    cache, x = kd.TeacherCache(), normal(2000, 6)
    distillers = [compiled(mlp(seed), mlp(2), teacher_cache=cache) for seed in (1, 3)]
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda d: [logs_of(d, x)["loss"] for _ in "ab"], distillers))
    assert_close(
        found, [[oracle.soft_target(mlp(2)(x), mlp(seed)(x)).mean()] * 2 for seed in (1, 3)]
    )
    assert (cache.hits, cache.misses) == (4000, 4000)


def test_a_sweep_shares_one_budget_and_the_latest_run_gets_it(monkeypatch):
    monkeypatch.setattr(store, "_PROCESS_BUDGET", Budget(100 * ROW))
    caches = [trained(mlp(seed), mlp(2), X, epochs=2).teacher_cache for seed in range(4)]
    assert [cache.rows for cache in caches] == [0, 20, 40, 40]
    assert [cache.hit_rate for cache in caches] == [0.5] * 4


HOOK = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)


@pytest.mark.parametrize(
    "steps",
    [
        lambda d, x: fit(d, x, batch_size=4, callbacks=[HOOK]),
        lambda d, x: [d.train_on_batch(x) for _ in range(10)],
    ],
    ids=["hook", "train_on_batch"],
)
def test_a_teacher_that_is_slow_to_check_is_not_checked_at_each_step(monkeypatch, steps):
    def network(words):
        stack = layers.Embedding(words, 8), layers.Flatten(), layers.Dense(CLASSES)
        return chain((2,), *stack, dtype="int32")

    calls, original = [], GraphFingerprint.__call__
    slow = lambda *args, **kwargs: calls.append(time.sleep(0.2)) or original(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(GraphFingerprint, "__call__", slow)
    distiller = compiled(network(50_000), network(9))
    steps(distiller, integers(9, 40, 2))
    assert len(calls) == 2
    assert "less time to run this teacher" in distiller.teacher_cache.status
    fit(distiller, integers(9, 40, 2), epochs=2)
    assert distiller.teacher_cache.status == "on"
    assert distiller.teacher_cache.hits >= 40


@pytest.mark.parametrize("step", [fit, kd.Distiller.train_on_batch])
def test_chunks_in_turn_hit(step):
    distiller = compiled(mlp(1), mlp(2))
    for chunk in np.split(X, 4) * 3:
        step(distiller, chunk)
    assert (distiller.teacher_cache.hits, distiller.teacher_cache.misses) == (80, 40)


def test_new_data_takes_the_room_of_old():
    distiller = trained(mlp(1), mlp(2), X, teacher_cache=kd.TeacherCache(max_bytes=40 * ROW))
    before = distiller.teacher_cache.hits
    fit(distiller, X + 1, epochs=5)
    assert distiller.teacher_cache.hits - before == 80


def test_a_folder_that_other_data_has_filled_serves_both(tmp_path):
    def counts(x):
        cache = kd.TeacherCache(tmp_path, max_bytes=40 * ROW)
        distiller = trained(mlp(1), mlp(2), x, epochs=2, teacher_cache=cache)
        assert_close(distiller.get_weights(), trained(mlp(1), mlp(2), x, epochs=2).get_weights())
        return cache.hits, cache.misses

    assert [counts(X), counts(X + 1), counts(np.r_[X, X + 1])] == [(40, 40), (40, 40), (160, 0)]


def test_single_steps_write_few_files_and_lose_no_row(tmp_path):
    distiller = compiled(mlp(1), mlp(2), teacher_cache=tmp_path)
    for rows in np.split(X, 20):
        distiller.train_on_batch(rows)
    assert trained(mlp(1), mlp(2), X, teacher_cache=tmp_path).teacher_cache.misses == 0
    assert 1 <= len(list(tmp_path.glob("v1/*/*"))) <= 2


def test_a_disk_too_full_for_the_subfolder(tmp_path, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", no_space)
    with pytest.warns(UserWarning, match="No space left"):
        assert trained(mlp(1), mlp(2), X, teacher_cache=tmp_path).teacher_cache.hits == 80


def test_a_row_of_two_gibibytes_turns_the_cache_off():
    with pytest.raises(UnsafeToCache, match="2 GiB"):
        RowCodec((), tf.zeros((0, 2**29)))


@pytest.mark.parametrize("value", ["off", "None", "gs://bucket/cache"])
def test_a_word_or_an_address_is_no_folder(value):
    with pytest.raises(ValueError, match=f"False, or a local folder.*{value}"):
        kd.Distiller(mlp(1), mlp(2)).teacher_cache = value


@pytest.mark.parametrize(
    "mixing",
    [
        lambda z: z - ops.mean(z, axis=0) + np.array([0, 0, 0, 0, -1e9], "float32"),
        lambda z: z * ops.where(ops.arange(ops.shape(z)[0])[:, None] < 16, 1.0, 0.0),
    ],
    ids=["behind a logit of -1e9", "past a capacity of 16 rows"],
)
def test_rows_that_interact_are_noticed(mixing):
    distiller = trained(mlp(1, after=[layers.Lambda(mixing)]), mlp(2), X)
    assert "depends on the other rows" in distiller.teacher_cache.status
    assert distiller.teacher_cache.hits == 0


def test_a_subclass_learns_why_its_step_has_no_cache_and_what_keeps_it():
    class InTheStep(kd.Distiller):
        def train_step(self, data):
            return super().train_step((2 * data[0],))

    class InTheHook(kd.Distiller):
        def transform_batch(self, data, training):
            return (2 * data[0],) if training else data

    first, second = (kind(mlp(1), mlp(2)) for kind in (InTheStep, InTheHook))
    for distiller in first, second:
        distiller.compile("sgd")
        fit(distiller, X, epochs=2)
    assert "subclass's `train_step`" in first.teacher_cache.status
    assert "`transform_batch`" in first.teacher_cache.status
    assert (second.teacher_cache.status, second.teacher_cache.hits) == ("on", 40)
    assert_close(second.get_weights(), first.get_weights())
    assert_close(logs_of(second, X), logs_of(first, X))
