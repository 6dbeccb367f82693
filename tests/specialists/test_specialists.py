"""Clusters, specialists, and the combination against a numerical optimiser."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import assert_close, chain, compiled, fit, from_logits, integers, logs_of, mlp, normal
from keras import layers
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from keras_kd import Ensemble
from keras_kd.losses import SoftTarget
from keras_kd.specialists import Combined, cluster_classes, make_specialist
from keras_kd.specialists.consensus import consensus

X, Y = normal(40, 6), np.arange(40) % 8


def generalist(**kwargs):
    return mlp(1, classes=8, **kwargs)


def best_distribution(general, special, clusters):
    """Minimises the paper's objective for one row."""

    def objective(z):
        log_q = z - logsumexp(z)
        value = -softmax(general) @ log_q
        for logits, cluster in zip(special, clusters, strict=True):
            folded = [*log_q[cluster], logsumexp(np.delete(log_q, cluster))]
            value -= softmax(logits) @ folded
        return value

    start = np.zeros(len(general))
    return softmax(minimize(objective, start, jac="3-point", options={"gtol": 1e-9}).x)


def test_clusters_are_the_classes_that_are_confused():
    groups = [[0, 3, 7], [1, 5], [2, 4, 6, 8]]
    logits = normal(300, 9)
    for row, group in enumerate(integers(3, 300)):
        logits[row, groups[group]] += 8
    model = chain((9,), layers.Softmax())
    stream = tf.data.Dataset.from_tensor_slices((logits, logits[:, 0])).batch(7)
    for data in logits, stream:
        assert cluster_classes(model, data, 3, verbose=False) == groups


def test_no_cluster_is_empty_even_if_all_classes_look_alike():
    clusters = cluster_classes(chain((6,), layers.Softmax()), np.zeros((5, 6)), 4, verbose=False)
    assert all(clusters) and len(clusters) == 4
    assert sorted(np.concatenate(clusters)) == list(range(6))


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_a_specialist_starts_as_the_generalist_and_leaves_it_alone(activation):
    model = generalist(activation=activation)
    before, p = model.get_weights(), softmax(oracle.f64(generalist()(X)), axis=-1)
    specialist = make_specialist(model, [5, 2], Y)
    logits = specialist(X)
    expected = np.stack([p[:, 5], p[:, 2], 1 - p[:, 5] - p[:, 2]], axis=-1)
    assert_close(softmax(specialist.corrected(logits), axis=-1), expected)
    assert_close(np.array(specialist.corrected(logits) - logits)[0], np.log([1, 1, 3]))

    distiller = compiled(make_specialist(model, [5, 2], Y), specialist, SoftTarget(), from_logits())
    data = specialist.half_and_half(X, Y).batch(4)
    assert_close(logs_of(distiller, data)["soft_target"], 0)
    fit(distiller, data)
    assert not np.allclose(specialist(X), logits)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize("form", ["integers", "one-hot", "dataset"])
def test_half_of_the_data_is_its_own(form):
    specialist, rows = make_specialist(generalist(), [5, 2], Y), np.arange(40)
    arguments = {
        "integers": (rows, Y),
        "one-hot": (rows, np.eye(8)[Y]),
        "dataset": (tf.data.Dataset.from_tensor_slices((rows, Y)).shuffle(40),),
    }
    data = specialist.half_and_half(*arguments[form])
    (first, labels), (second, _) = (np.array(list(data.as_numpy_iterator())).T for _ in "ab")
    assert list(labels) == [{5: 0, 2: 1}.get(label, 2) for label in Y[first]]
    assert sorted(first[::2]) == list(rows[np.isin(Y, [5, 2])])
    assert list(labels[1::2]) == [2] * 10
    assert set(first[1::2]) != set(second[1::2])


def test_the_correction_restores_the_natural_shares():
    y = np.repeat([0, 1, 2], [4, 12, 24])
    specialist = make_specialist(chain((1,), layers.Dense(3)), [0], y)
    specialist.compile(keras.optimizers.SGD(1.0), from_logits())
    fit(specialist, specialist.half_and_half(np.zeros((40, 1), "float32"), y).repeat(60).batch(8))
    assert_close(
        softmax(specialist.corrected(specialist(np.zeros((1, 1))))), np.array([[0.1, 0.9]])
    )


@pytest.mark.parametrize("scale", [1, 6])
def test_the_consensus_matches_an_optimiser(scale):
    clusters = [[0, 1, 2], [2, 3], [6, 4]]
    general = scale * normal(8, 8)
    special = [scale * normal(8, len(x) + 1, seed=1 + i) for i, x in enumerate(clusters)]
    active = np.unpackbits(np.arange(8, dtype="uint8")[:, None], axis=1)[:, -3:] > 0
    q = np.exp(consensus(tf.constant(general), special, active, clusters))
    for row, on in enumerate(map(np.flatnonzero, active)):
        answers = [oracle.f64(special[m][row]) for m in on]
        expected = best_distribution(oracle.f64(general[row]), answers, [clusters[m] for m in on])
        assert_close(q[row], expected, 1e-4)


def test_a_dustbin_counts_against_a_generalist_that_is_sure():
    q = np.exp(consensus(tf.constant([[900.0, 0, 0]]), [[[-900.0, 0]]], [[True]], [[0]]))
    assert_close(q, np.array([[0.5, 0.25, 0.25]]))


def team(top_n=1):
    model, clusters = generalist(), [[0, 1, 2], [3, 4], [6]]
    specialists = [make_specialist(model, cluster, Y) for cluster in clusters]
    for seed, specialist in enumerate(specialists):
        specialist.set_weights(mlp(5 + seed, classes=8).get_weights())
    return Combined(model, specialists, top_n)


@pytest.mark.parametrize("top_n", [1, 3])
def test_the_combined_model_asks_the_specialists_of_the_top_classes(top_n):
    combined = team(top_n)
    expected = []
    for x, general in zip(X[:6], oracle.f64(combined.generalist(X[:6])), strict=True):
        top = set(np.argsort(-general)[:top_n])
        active = [model for model in combined.specialists if top & set(model.classes)]
        answers = [oracle.f64(model.corrected(model(x[None]))[0]) for model in active]
        expected.append(best_distribution(general, answers, [list(m.classes) for m in active]))
    outputs = [combined(X[:6]), combined.predict(X[:6], batch_size=4, verbose=0)]
    assert_close(outputs, [np.array(expected)] * 2, 1e-4)


def test_a_specialist_runs_only_on_its_rows():
    class Counter(keras.Layer):
        def build(self, shape):
            self.rows = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            self.rows.assign_add(tf.cast(tf.shape(x)[0], "float32"))
            return x

    model = keras.Sequential([keras.Input((8,)), Counter(), layers.Softmax()])
    specialists = [make_specialist(model, cluster, Y) for cluster in ([0, 1], [2], [7])]
    Combined(model, specialists).predict(np.eye(8)[[0, 1, 1, 2, 5]], verbose=0)
    assert [x.get_weights()[0] for x in specialists] == [3, 1, 0]


def test_the_combined_model_saves_and_teaches_through_the_cache(tmp_path):
    combined, student = team(2), mlp(9, classes=8)
    combined.save(tmp_path / "combined.keras")
    loaded = keras.saving.load_model(tmp_path / "combined.keras")
    distiller = compiled(loaded, student, SoftTarget(), compile={"jit_compile": True})
    expected = oracle.soft_target(student(X), np.log(combined(X))).mean()
    assert_close([logs_of(distiller, X)["loss"] for _ in "ab"], [expected] * 2)
    assert distiller.teacher_cache.hits == len(X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cluster_classes(generalist(), X, 9), "from 1 to the generalist's 8.*clusters=9"),
        (lambda: cluster_classes(generalist(activation="sigmoid"), X, 2), "one class out of"),
        (lambda: cluster_classes(mlp(1, 1, 20_000), X, 2), "16,384 classes. Received: 20,000"),
        (lambda: make_specialist(generalist(), [1, 1], Y), "different class numbers"),
        (lambda: make_specialist(generalist(), [], Y), "different class numbers"),
        (lambda: make_specialist(generalist(), [1, 8], Y), r"of 0 to 7.*\[1, 8\]"),
        (lambda: make_specialist(generalist(), range(8), Y), "but not all"),
        (lambda: make_specialist(generalist(), [1], Y).half_and_half(X, Y[:9]), "each row of `x`"),
        (lambda: Combined(generalist(), [generalist()]), "from `make_specialist`"),
        (lambda: team(top_n=9), "top_n=9"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("kind", ["specialist", "combined", "ensemble"])
def test_the_metrics_of_a_compiled_model_inside_stay_out_of_the_logs(kind, trained):
    x, y, inner = normal(8, 6), np.arange(8) % 3, mlp(1)
    inner.compile("adam", from_logits(), metrics=["sparse_top_k_categorical_accuracy"])
    if trained:
        fit(inner, x, y)
    model = make_specialist(inner, [0, 1], y)
    if kind != "specialist":
        combined = Combined(inner, [model])
        model = combined if kind == "combined" else Ensemble([inner, mlp(2)])
    model.compile("adam", "sparse_categorical_crossentropy")
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    assert_close(logs, {"loss": np.mean(keras.losses.sparse_categorical_crossentropy(y, model(x)))})
