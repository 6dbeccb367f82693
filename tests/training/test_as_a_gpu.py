"""If both models run alone on a GPU, they distil there, with the cache on."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from as_a_gpu import Waits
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
    mlp,
    normal,
    padded_tokens,
    texts,
    transformer,
)
from keras import layers

import keras_kd as kd
from keras_kd.common.graphs import operation_types
from keras_kd.probing import projection

pytestmark = pytest.mark.gpu

X, Y, IMAGES = normal(32, 6), integers(CLASSES, 32), normal(8, 8, 8, 3)


def without_xla(*models, **options):
    return compiled(*models, compile={"jit_compile": False}, **options)


@pytest.mark.parametrize("role", ["teacher", "student"])
def test_preprocessing_runs_outside_xla(role):
    resize = layers.Resizing(8, 8, interpolation="bicubic", antialias=True)
    options = {f"{role}_preprocessing": lambda x: resize(x[:, 1:])}
    distiller, plain = compiled(cnn(1), cnn(2), **options), without_xla(cnn(1), cnn(2), **options)
    assert distiller.jit_compile
    assert_close(fit(distiller, IMAGES, epochs=2), fit(plain, IMAGES, epochs=2))
    assert_close(distiller.predict(IMAGES, verbose=0), plain.predict(IMAGES, verbose=0))
    assert distiller.teacher_cache.hit_rate == 0.5


def test_masks_pass_preprocessing_that_runs_before_the_step():
    x = {"rows": normal(4, 3, 6) * (np.arange(3)[:, None] != integers(3, 4, 1, 1))}
    x["padding_mask"] = np.arange(3) < [[1], [2], [3], [3]]
    options = {
        "teacher_preprocessing": lambda x: x["rows"],
        "student_preprocessing": lambda x, masking=layers.Masking(): masking(x["rows"]),  # noqa: B008
    }
    found, expected = (
        logs_of(make(mlp(1, shape=(3, 6)), mlp(2, shape=(3, 6)), **options), x)
        for make in (compiled, without_xla)
    )
    assert_close(found, expected)


class OwnStep(kd.Distiller):
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.parametrize(("kind", "role"), [(kd.Distiller, 0), (OwnStep, 0), (kd.Distiller, 1)])
def test_each_model_runs_as_it_would_alone(kind, role):
    def models():
        pair = [cnn(1), cnn(2)]
        pair[role] = chain((8, 8, 3), layers.Resizing(8, 8, interpolation="area"), pair[role])
        pair[role].compile(jit_compile=False)
        return pair

    distiller = kind(*models(), kd.losses.SoftTarget())
    distiller.compile(keras.optimizers.SGD(0.1))
    assert distiller.jit_compile == (role == 0)
    assert_close(fit(distiller, IMAGES), fit(without_xla(*models()), IMAGES))


@pytest.mark.parametrize("first", ["predict_on_batch", "train_on_batch"])
def test_strings_in_the_first_call(first):
    def model(seed):
        lengths = layers.Lambda(
            lambda x: tf.cast(tf.strings.length(x), "float32")[:, None] / 9, (1,)
        )
        return chain((), lengths, layers.Dense(CLASSES), seed=seed, dtype="string")

    found, expected = (
        getattr(make(model(1), model(2)), first)(texts()) for make in (compiled, without_xla)
    )
    assert_close(found, expected)


def test_rounding_leaves_folding_and_the_cache_on():
    distiller = compiled(cnn(1, norm=True), cnn(2))
    fit(distiller, IMAGES, epochs=2)
    assert distiller._plan._teacher.shortcuts.fold
    assert distiller.teacher_cache.hit_rate == 0.5
    teacher = mlp(1, width=64)
    assert np.abs(teacher(X)[:1] - teacher(X[:1])).max() > 1e-4 or tf.config.get_visible_devices(
        "GPU"
    )


def test_rows_that_interact_faintly_are_still_caught():
    teacher = mlp(1, after=[layers.Lambda(lambda x: x + 1e-2 * keras.ops.mean(x, axis=0))])
    distiller = compiled(teacher, mlp(2))
    fit(distiller, X)
    assert "depends on the other rows" in distiller.teacher_cache.status


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_recurrent_teacher_is_cached(kind):
    teacher = chain((5,), layers.Embedding(7, 4, mask_zero=True), kind(CLASSES), dtype="int32")
    graph = tf.function(teacher).get_concrete_function(tf.TensorSpec((None, 5), "int32")).graph
    assert "CudnnRNNV3" in operation_types(graph)
    distiller = compiled(teacher, transformer(2))
    fit(distiller, padded_tokens(8, 5), epochs=2)
    assert distiller.teacher_cache.hit_rate == 0.5


def test_partial_hits_run_the_teacher_at_two_sizes(monkeypatch):
    distiller, sizes = compiled(mlp(1), mlp(2)), set()
    logs_of(distiller, X)
    source = distiller._plan._source
    compute = source._compute
    monkeypatch.setattr(source, "_compute", lambda x: sizes.add(len(x[0])) or compute(x))
    for new in 1, 2, 3, 5, 9, 17, 31:
        x = X + new * (np.arange(32) < new)[:, None].astype("float32")
        logs = logs_of(distiller, x)
    assert sizes == {8, 32}
    assert_close(logs, logs_of(without_xla(mlp(1), mlp(2), teacher_cache=False), x))


def test_other_teachers_wide_heads_and_cut_students(monkeypatch):
    teacher = mlp(1, width=16)
    student = kd.shrink(teacher, X, cost=0.6, verbose=False)
    distiller = compiled(teacher.predict_on_batch, student, loss=from_logits())
    assert np.diff(fit(distiller, X, Y, epochs=2)["loss"]) < 0
    assert distiller.teacher_cache.hit_rate == 0.5

    monkeypatch.setattr(projection, "WIDE", 7)
    tokens = padded_tokens(8, 5)
    distiller = compiled(*(transformer(i, causal=True) for i in (1, 2)), loss=from_logits())
    assert np.diff(fit(distiller, tokens, tokens, epochs=2)["loss"]) < 0
    assert distiller._plan.objective.wide and distiller.teacher_cache.hit_rate == 0.5


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_later_epoch_has_no_trace_compilation_or_copy_to_the_host(replicas, steps):
    strategy = tf.distribute.get_strategy()
    if replicas > 1:
        devices = ["CPU:1", "CPU:2"]
        strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        options = {"metrics": ["accuracy"], "steps_per_execution": steps}
        distiller = compiled(mlp(1), mlp(2), None, from_logits(), compile=options)
    with tf.device("CPU:0"):
        data = tf.data.Dataset.from_tensor_slices((X[:26], Y[:26])).shuffle(26).batch(3)
    with Waits().watching() as waits:
        fit(distiller, data, epochs=3, callbacks=[waits])
    assert waits.counts == {"checks of the teacher": 1}
    calls = sum(count for name, count in waits.calls.items() if "next_rows" not in name)
    assert calls == (9 if steps == 1 else 3)


def test_the_count_does_see_those_of_a_first_epoch():
    with Waits().watching() as waits:
        fit(compiled(mlp(1), mlp(2)), X, callbacks=[waits])
    assert waits.counts.keys() > {"traces", "compilations", "copies"}


def test_loading_weights_keeps_no_copy_on_the_device(tmp_path, monkeypatch):
    distiller = compiled(mlp(1), mlp(2))
    distiller.save_weights(tmp_path / "run.weights.h5")

    def look(self, *_, **__):
        held.extend(x for x in gc.get_objects() if isinstance(x, tf.Tensor) and id(x) not in before)

    held, old = [], [x for x in gc.get_objects() if isinstance(x, tf.Tensor)]
    before = set(map(id, old))
    monkeypatch.setattr(keras.Model, "load_weights", look)
    distiller.load_weights(tmp_path / "run.weights.h5")
    assert held == []
