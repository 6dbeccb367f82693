"""An ensemble predicts, and teaches, the mean of its members' distributions."""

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
    feature,
    fit,
    integers,
    logs_of,
    mlp,
    normal,
)
from keras import layers
from scipy.special import expit, logit, softmax

import keras_kd as kd
from keras_kd.losses import Hint, LogitMatching, SoftTarget

X, WEIGHTS = normal(12, 6), np.array([0.5, 0.3, 0.2])


def by_hand(logits):
    return keras.ops.exp(logits) / keras.ops.sum(keras.ops.exp(logits), -1, keepdims=True)


def members():
    """Three widths and three heads. The same seeds without a head give `member_logits`."""
    return [mlp(1, 4), mlp(2, 9, activation="softmax"), mlp(3, after=[layers.Lambda(by_hand)])]


def member_logits():
    return oracle.f64([model(X) for model in (mlp(1, 4), mlp(2, 9), mlp(3))])


def mean_at(temperature, mean):
    p = softmax(member_logits() / temperature, axis=-1)
    if mean == "arithmetic":
        return np.average(p, axis=0, weights=WEIGHTS)
    product = np.prod(p ** WEIGHTS[:, None, None], axis=0)
    return product / product.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("mean", ["arithmetic", "geometric"])
def test_it_predicts_and_teaches_the_mean_at_each_temperature(mean):
    ensemble, student = kd.Ensemble(members(), [5, 3, 2], mean), mlp(4)
    assert_close([ensemble(X), ensemble.predict(X, verbose=0)], [mean_at(1, mean)] * 2)
    losses = [SoftTarget(2.0, name="cold"), SoftTarget(7.0, name="hot"), LogitMatching()]
    logs = logs_of(compiled(ensemble, student, losses), X)
    for name, t in ("cold", 2), ("hot", 7):
        expected = oracle.soft_target(student(X), t * np.log(mean_at(t, mean)), t)
        assert_close(logs[name], expected.mean())
    mean_logits = np.average(member_logits(), axis=0, weights=WEIGHTS)
    assert_close(logs["logit_matching"], oracle.logit_matching(student(X), mean_logits).mean())


def test_a_scheduled_temperature_works_from_the_cache_and_through_a_wrapper():
    teacher = keras.Sequential([keras.Input((6,)), kd.Ensemble(members(), WEIGHTS)])
    cooling = keras.optimizers.schedules.PolynomialDecay(6.0, 2, 2.0)
    student = mlp(4)
    distiller = compiled(teacher, student, SoftTarget(cooling), optimizer=keras.optimizers.SGD(0.0))
    expected = [
        oracle.soft_target(student(X), t * np.log(mean_at(t, "arithmetic")), t).mean()
        for t in (6, 4, 2)
    ]
    assert_close(fit(distiller, X, epochs=3)["soft_target"], expected)
    assert distiller.teacher_cache.hits == 2 * len(X)


@pytest.mark.parametrize("labels", [1, 3])
def test_sigmoid_members_are_averaged_label_by_label(labels):
    ensemble = kd.Ensemble([mlp(1, classes=labels), mlp(2, classes=labels, activation="sigmoid")])
    logits, student = (
        oracle.f64([mlp(i, classes=labels)(X) for i in (1, 2)]),
        mlp(3, classes=labels),
    )
    assert_close(ensemble(X), expit(logits).mean(axis=0))
    expected = oracle.bernoulli_soft_target(student(X), 4 * logit(expit(logits / 4).mean(axis=0)))
    assert_close(logs_of(compiled(ensemble, student, SoftTarget()), X)["loss"], expected.mean())


def test_regression_follows_from_the_members_compiled_loss_or_is_asked_for():
    first, second, student = (mlp(seed, classes=2) for seed in (1, 2, 3))
    with pytest.raises(ValueError, match='task="regression"'):
        fit(compiled(kd.Ensemble([first, second]), student, Hint(), "mse"), X, X[:, :2])
    first.compile(loss="mse")
    ensemble, mean = kd.Ensemble([first, second]), (first(X) + second(X)) / 2
    assert_close(ensemble(X), mean)
    assert_close(
        logs_of(compiled(ensemble, student, Hint()), X)["hint"], np.mean((student(X) - mean) ** 2)
    )


def test_padding_stays_out():
    def tagger(seed):
        stack = layers.Embedding(4, 3, mask_zero=True), layers.Dense(CLASSES)
        return chain((None,), *stack, seed=seed, dtype="int32")

    student = chain((None,), layers.Embedding(4, CLASSES), dtype="int32")
    distiller = compiled(kd.Ensemble([tagger(1), tagger(2)]), student)
    tokens = 1 + integers(3, 4, 5)
    assert_close(logs_of(distiller, np.pad(tokens, [(0, 0), (0, 4)])), logs_of(distiller, tokens))


def test_taps_reach_into_members_even_if_they_share_a_name():
    first, second, student = mlp(1), mlp(2), mlp(3)
    first.name = second.name = "twin"
    ensemble = kd.Ensemble([first, second])
    assert kd.list_taps(ensemble)["member_1/twin/hidden"] == (None, 8)
    logs = logs_of(compiled(ensemble, student, Hint("member_1/twin/hidden", "hidden")), X)
    expected = oracle.hint(feature(student, "hidden", X), feature(second, "hidden", X))
    assert_close(logs["hint"], expected.mean())


def test_subclassed_members_are_built_on_first_use():
    class Member(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(CLASSES)

        def call(self, x):
            return tf.nn.softmax(self.head(x))

    ensemble = kd.Ensemble([Member(), Member()], [1, 0])
    assert_close(ensemble(X), ensemble.members[0](X))


def test_it_saves_loads_and_exports(tmp_path):
    ensemble = kd.Ensemble(members()[:2], [1, 3])
    distiller = compiled(ensemble, mlp(4))
    ensemble.save(tmp_path / "ensemble.keras")
    distiller.save(tmp_path / "distiller.keras")
    ensemble.export(tmp_path / "served", verbose=False)
    assert_close(keras.saving.load_model(tmp_path / "ensemble.keras")(X), ensemble(X))
    served = tf.saved_model.load(tmp_path / "served")
    assert_close(served.serve(X), ensemble(X))
    loaded = keras.saving.load_model(tmp_path / "distiller.keras")
    assert_close(logs_of(loaded, X), logs_of(distiller, X))


def two_outputs():
    x = keras.Input((6,))
    return keras.Model(x, [layers.Dense(2)(x), layers.Dense(2)(x)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kd.Ensemble([]), "`members` must be a list"),
        (lambda: kd.Ensemble([mlp(1), 3]), "`member_1` must be a `keras.Model`"),
        (lambda: kd.Ensemble([mlp(1)], [1, 2]), r"must be 1 numbers.*\[1, 2\]"),
        (lambda: kd.Ensemble([mlp(1), mlp(2)], [2, -1]), "of at least 0"),
        (lambda: kd.Ensemble([mlp(1)], mean="median"), "'geometric'.*mean='median'"),
        (lambda: kd.Ensemble([mlp(1), mlp(2, classes=3)]), r"\(None, 5\), \(None, 3\)"),
        (lambda: kd.Ensemble([two_outputs()]), "must have one output"),
        (
            lambda: kd.Ensemble([mlp(1, activation=x) for x in ("softmax", "sigmoid")]),
            "different tasks",
        ),
        (lambda: kd.Ensemble([mlp(1, classes=1, activation="tanh")]), "logits or probabilities"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
