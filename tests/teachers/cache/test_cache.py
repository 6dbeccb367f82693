"""The cache saves the teacher's work and never changes a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    cnn,
    compiled,
    fit,
    from_logits,
    integers,
    logs_of,
    mixed_losses,
    mlp,
    normal,
    seeded,
    text_model,
    texts,
    trained,
)
from keras import layers, ops

import keras_kd as kd
from keras_kd.teachers.cache.source import TargetSource

X, Y = normal(20, 6), integers(CLASSES, 20)


def reshuffled(*arrays, batch=6):
    return tf.data.Dataset.from_tensor_slices(arrays).shuffle(99, seed=0).batch(batch)


def same_with_and_without(run):
    """Calls `run(teacher_cache)`, which returns a trained Distiller, both ways."""
    distillers = []
    for setting in "auto", False:
        keras.utils.set_random_seed(0)
        distillers.append(run(setting))
    cached, uncached = distillers
    assert_close(cached.get_weights(), uncached.get_weights())
    assert_close(cached.history.history, uncached.history.history)
    return cached.teacher_cache


@pytest.fixture
def teacher_rows(monkeypatch):
    """The size of each batch that a teacher is run on."""
    sizes, construct = [], TargetSource.__init__

    def spied(self, *args):
        construct(self, *args)
        compute = self._compute
        self._compute = lambda inputs: sizes.append(len(inputs[0])) or compute(inputs)

    monkeypatch.setattr(TargetSource, "__init__", spied)
    return sizes


@pytest.mark.parametrize(
    "mode", [{}, {"jit_compile": True}, {"steps_per_execution": 2}, {"run_eagerly": True}], ids=str
)
def test_several_losses_are_cached_in_every_mode_for_training_and_validation(mode):
    images = normal(26, 8, 8, 3)

    def run(cache):
        teacher = cnn(1, 6, norm="plain")
        distiller = compiled(
            teacher, cnn(2), mixed_losses(), from_logits(), None, mode, teacher_cache=cache
        )
        data = reshuffled(images[:20], Y, batch=10)
        fit(distiller, data, epochs=3, validation_data=(images[20:], Y[:6]))
        return distiller

    cache = same_with_and_without(run)
    assert (cache.misses, cache.hits, cache.rows) == (26, 52, 26)


def test_nested_and_string_inputs():
    def model(seed):
        inputs = {
            "row": keras.Input((6,), name="row"),
            "text": keras.Input((), dtype="string", name="text"),
        }
        return seeded(
            keras.Model(inputs, mlp(seed)(inputs["row"]) + text_model(seed, 9)(inputs["text"])),
            seed,
        )

    # Rows that share one input and differ in the other must not be confused.
    x = {"row": X[np.arange(20) % 2], "text": tf.gather(texts(), np.arange(20) // 2)}
    cache = same_with_and_without(
        lambda c: trained(model(1), model(2), reshuffled(x), teacher_cache=c)
    )
    assert cache.rows == 20


def test_rows_of_the_same_bytes_and_another_shape_are_told_apart():
    def run(cache):
        def batches():
            yield from [(X.reshape(20, 2, 3, 1),), (X.reshape(20, 3, 2, 1),)]

        data = tf.data.Dataset.from_generator(
            batches, output_signature=(tf.TensorSpec((20, None, None, 1)),)
        )
        models = (
            chain((None, None, 1), layers.Conv2D(3, 2, padding="same"), seed=s) for s in (1, 2)
        )
        return trained(*models, data, teacher_cache=cache)

    assert same_with_and_without(run).rows == 40


@pytest.mark.parametrize(("xla", "expected"), [(False, [10, 2]), (True, [10, 3])])
def test_the_teacher_runs_on_the_new_rows_alone(teacher_rows, xla, expected):
    teacher = mlp(1)
    teacher.compile(jit_compile=xla)
    distiller = compiled(teacher, mlp(2), compile={"jit_compile": xla})
    logs = [logs_of(distiller, X[start : start + 10]) for start in (0, 2, 1)]
    assert teacher_rows == expected
    assert_close(logs[1], logs_of(compiled(mlp(1), mlp(2), teacher_cache=False), X[2:12]))


def nudge(teacher):
    bias = teacher.weights[-1]
    return lambda *_, **__: bias.assign(bias + np.arange(CLASSES, dtype="float32") / 9)


@pytest.mark.parametrize(
    ("hook", "status"),
    [
        ("on_epoch_begin", "on"),
        ("on_epoch_end", "on"),
        ("on_train_batch_end", "off, because the teacher keeps changing"),
    ],
)
def test_a_callback_that_changes_the_teacher(hook, status):
    def run(cache):
        teacher = mlp(1)
        callback = keras.callbacks.LambdaCallback(**{hook: nudge(teacher)})
        data = reshuffled(np.tile(X[:5], (4, 1)))
        return trained(teacher, mlp(2), data, epochs=5, callbacks=[callback], teacher_cache=cache)

    cache = same_with_and_without(run)
    assert cache.status == status
    assert cache.hits > 50 if status == "on" else cache.misses > 0


def test_a_teacher_that_averages_the_student_inside_the_step():
    class MeanTeacher(kd.Distiller):
        def train_step(self, data):
            logs = super().train_step(data)
            for old, new in zip(self.teacher.weights, self.student.weights, strict=True):
                old.assign(0.9 * old + 0.1 * new)
            return logs

    def run(cache):
        distiller = MeanTeacher(mlp(1), mlp(2), teacher_cache=cache)
        distiller.compile("sgd")
        fit(distiller, reshuffled(X), epochs=2, validation_data=(np.tile(X, (2, 1)),))
        return distiller

    # Only validation uses it: each pass starts afresh, and finds the rows of its second batch.
    cache = same_with_and_without(run)
    assert cache.status.startswith("on, but off in the subclass's `train_step`")
    assert (cache.hits, cache.misses) == (16, 64)


@pytest.mark.parametrize("change", ["weights", "losses", "preprocessing"])
def test_a_change_between_two_fits(change):
    def run(cache):
        teacher, scale = mlp(1), tf.Variable(1.0)
        loss = kd.losses.SoftTarget()
        distiller = trained(
            teacher, mlp(2), X, loss, teacher_preprocessing=lambda x: scale * x, teacher_cache=cache
        )
        if change == "weights":
            nudge(teacher)()
        elif change == "losses":
            loss.top_k = 2
            distiller.compile("sgd")
        else:
            scale.assign(2.0)
        fit(distiller, X, epochs=2)
        return distiller

    assert same_with_and_without(run).hits == 60


class Noisy(layers.Dropout):
    def call(self, x):
        return super().call(x, training=True)


def after(function):
    return lambda: mlp(1, after=[layers.Lambda(function)])


@pytest.mark.parametrize(
    ("teacher", "reason"),
    [
        (lambda: mlp(1, after=[Noisy(0.5, seed=1)]), "random or keeps state"),
        (after(lambda z: z + tf.random.normal(tf.shape(z), seed=1)), "random or keeps state"),
        (after(lambda z: z + tf.random.stateless_normal(tf.shape(z), (1, 2))), "the other rows"),
        (after(lambda z: z - ops.mean(z, axis=0)), "the other rows"),
        (after(lambda z: z / ops.max(z)), "the other rows"),
        (after(lambda z: ops.cumsum(z, axis=0)), "the other rows"),
    ],
)
def test_it_steps_aside_for_a_teacher_that_is_no_function_of_the_row(teacher, reason):
    cache = same_with_and_without(
        lambda c: trained(teacher(), mlp(2), reshuffled(X), teacher_cache=c)
    )
    assert reason in cache.status
    assert cache.hits == cache.nbytes == 0


def test_it_steps_aside_where_text_is_padded_to_the_longest_of_the_batch():
    def run(cache):
        return trained(
            text_model(1, None), text_model(2, 9), reshuffled(texts()), teacher_cache=cache
        )

    assert "the other rows" in same_with_and_without(run).status


def fresh_rows(repeat_after):
    rows = tf.data.Dataset.range(repeat_after).repeat()
    return rows.map(lambda i: tf.random.stateless_normal((6,), (i, 0))).batch(10)


def test_inputs_that_never_repeat_give_the_memory_back_and_validation_stays():
    distiller = compiled(mlp(1), mlp(2))
    fit(distiller, fresh_rows(10**6), steps_per_epoch=5, epochs=4, validation_data=(X,))
    cache = distiller.teacher_cache
    assert (cache.status, cache.rows, cache.hits) == ("the inputs do not repeat", 20, 60)


def test_inputs_that_repeat_slowly_are_cached_after_all():
    def run(cache):
        distiller = compiled(mlp(1), mlp(2), teacher_cache=cache)
        fit(distiller, fresh_rows(100), steps_per_epoch=2, epochs=20)
        return distiller

    cache = same_with_and_without(run)
    assert (cache.status, cache.rows) == ("on", 100)
    assert cache.hits > 150


@pytest.mark.parametrize(("limit", "status"), [(2000, "full"), (200, "the rows do not fit")])
def test_memory_is_bounded(limit, status):
    def run(cache):
        cache = cache and kd.TeacherCache(max_bytes=limit)
        return trained(mlp(1), mlp(2), reshuffled(X), teacher_cache=cache)

    cache = same_with_and_without(run)
    assert cache.status == status
    assert (0 < cache.nbytes <= limit) if status == "full" else cache.nbytes == 0


def test_memory_grows_with_the_rows_and_top_k_shrinks_it():
    def size(rows, top_k=None):
        models = (mlp(seed, classes=2000) for seed in (1, 2))
        loss = kd.losses.SoftTarget(top_k=top_k)
        return trained(*models, normal(rows, 6), loss, epochs=1).teacher_cache.nbytes

    assert size(100) == 10 * size(10) > 300 * size(10, top_k=8)
