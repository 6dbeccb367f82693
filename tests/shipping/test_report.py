"""The comparison's figures against NumPy and scikit-learn, and the ways to show them."""

import json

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
    from_logits,
    integers,
    mlp,
    normal,
)
from keras import layers
from scipy.sparse import coo_array
from scipy.special import expit, softmax
from scipy.stats import entropy
from sklearn import metrics

import keras_kd as kd
from keras_kd.shipping import costs

X, Y = normal(50, 6), integers(CLASSES, 50)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(costs, "_ROUNDS", 1)


def compare(teacher, student, *data, **kwargs):
    models = {"teacher": teacher, "student": student}
    return kd.compare(models, *data, **{"batch_size": 16, "verbose": False, **kwargs})


def quality(*args, **kwargs):
    figures = compare(*args, **kwargs).to_dict()["student"]
    prices = "parameters", "size_bytes", "latency_ms", "throughput"
    return {key: value for key, value in figures.items() if key not in prices}


def calibration_error(confidence, right):
    bins = np.digitize(confidence, np.linspace(0, 1, 16)[1:-1])
    gaps = [abs(confidence[bins == i].mean() - right[bins == i].mean()) for i in np.unique(bins)]
    return np.average(gaps, weights=np.unique(bins, return_counts=True)[1])


def expected_for(p, q, y):
    top = q.argmax(-1)
    recalls = metrics.recall_score(y, top, labels=np.unique(y), average=None)
    return {
        "accuracy": metrics.accuracy_score(y, top),
        "agreement": np.mean(top == p.argmax(-1)),
        "kl": entropy(p, q, axis=-1).mean(),
        "calibration_error": calibration_error(q.max(-1), top == y),
        "recall": dict(zip(np.unique(y).tolist(), recalls, strict=True)),
    }


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return X[10 * index :][:10], Y[10 * index :][:10]


@pytest.mark.parametrize(
    "source", ["arrays", "one-hot", "list", "SciPy", "sparse", "tf.data", "PyDataset", "endless"]
)
def test_classification_from_every_source(source):
    data = {
        "arrays": (X, Y),
        "one-hot": (X.astype("float64"), np.eye(CLASSES)[Y]),
        "list": (X, Y.tolist()),
        "SciPy": (coo_array(X), Y),
        "sparse": (tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(X), Y)).batch(7),),
        "tf.data": (tf.data.Dataset.from_tensor_slices((X, Y[:, None])).batch(7),),
        "PyDataset": (Batches(),),
        "endless": ((Batches()[i % 5] for i in range(10**9)),),
    }[source]
    steps = 5 if source == "endless" else None
    p, q = (softmax(oracle.f64(mlp(seed)(X)), axis=-1) for seed in (1, 2))
    actual = quality(mlp(1, activation="softmax"), mlp(2), *data, steps=steps)
    assert_close(actual, expected_for(p, q, Y))


def test_sizes_and_speeds():
    figures = compare(mlp(1, 2000), mlp(2), X, task="softmax").to_dict()
    assert [(x["parameters"], x["size_bytes"]) for x in figures.values()] == [
        (24005, 96020),
        (101, 404),
    ]
    assert all(x["latency_ms"] > 0 and x["throughput"] > 0 for x in figures.values())
    assert "accuracy" not in json.loads(json.dumps(figures))["student"]
    assert (figures["teacher"]["agreement"], figures["teacher"]["kl"]) == (1, 0)


@pytest.mark.parametrize("teacher_units", [1, 2])
def test_one_unit_counts_as_two_classes(teacher_units):
    teacher, student = mlp(1, classes=teacher_units), mlp(2, classes=1, activation="sigmoid")
    p = softmax(np.pad(oracle.f64(teacher(X)), [(0, 0), (2 - teacher_units, 0)]), axis=-1)
    q = np.hstack([1 - student(X), student(X)])
    assert_close(quality(teacher, student, X, Y % 2), expected_for(p, q, Y % 2))


def test_independent_labels():
    y, (p, q) = integers(2, 50, CLASSES), (expit(oracle.f64(mlp(seed)(X))) for seed in (1, 2))
    flat = (np.stack([1 - x.ravel(), x.ravel()], axis=-1) for x in (p, q))
    recalls = dict(enumerate(metrics.recall_score(y, q > 0.5, average=None)))
    assert_close(
        quality(mlp(1), mlp(2), X, y), expected_for(*flat, y.ravel()) | {"recall": recalls}
    )


@pytest.mark.parametrize("units", [1, 3])
def test_regression(units):
    teacher, student = (mlp(seed, classes=units) for seed in (1, 2))
    y = normal(50, units, seed=3).squeeze()
    expected = {
        "mae": metrics.mean_absolute_error(y, student(X)),
        "rmse": metrics.mean_squared_error(y, student(X)) ** 0.5,
        "distance": metrics.mean_squared_error(teacher(X), student(X)) ** 0.5,
    }
    assert_close(quality(teacher, student, X, y), expected)


def test_padding_ignored_labels_and_weights():
    teacher, student = (
        chain((None,), layers.Embedding(9, CLASSES, mask_zero=True), seed=seed, dtype="int32")
        for seed in (1, 2)
    )
    tokens, y = integers(9, 20, 6), integers(CLASSES + 1, 20, 6, seed=1) - 1
    weights = integers(3, 20, seed=2)
    counts = (weights[:, None] * (tokens > 0) * (y >= 0)).ravel()
    p, q = (
        softmax(oracle.f64(model(tokens)), -1).reshape(-1, CLASSES).repeat(counts, axis=0)
        for model in (teacher, student)
    )
    data = tf.data.Dataset.from_tensor_slices((tokens, y, weights)).batch(8)
    labels = y.ravel().repeat(counts)
    perplexity = np.exp(-np.log(q[np.arange(len(q)), labels]).mean())
    expected = expected_for(p, q, labels) | {"perplexity": perplexity}
    assert_close(quality(teacher, student, data), expected)


def two_heads(seed):
    x = keras.Input((6,))
    return keras.Model(x, {"age": mlp(seed, classes=1)(x), "kind": mlp(seed)(x)})


def test_one_of_several_outputs():
    actual = quality(two_heads(1), two_heads(2), X, {"age": X[:, 0], "kind": Y}, output="kind")
    assert_close(actual, quality(mlp(1), mlp(2), X, Y))


def test_names_stay_text(tmp_path):
    name, names = "[bold]<b>$\\oops$ & co", [f"<i>$\\{letter}$" for letter in "abcde"]
    teacher = mlp(1)
    y = np.argmax(teacher(X), axis=-1)
    comparison = kd.compare({name: teacher, "_small": mlp(2)}, X, y, class_names=names)
    recalls = comparison.to_dict()["_small"]["recall"]
    worst = min(recalls, key=recalls.get)
    assert name in str(comparison)
    assert f"{names[worst]} ({100 * (recalls[worst] - 1):+.1f})" in str(comparison)
    page = comparison._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "<i>" not in page
    figure = comparison.plot()
    figure.savefig(tmp_path / "plot.png")
    assert [x.get_text() for x in figure.legends[0].get_texts()] == [name, "_small"]
    assert figure.axes[1].get_yticklabels()[0].get_text() == names[worst]


def test_the_history_has_a_panel_for_each_log():
    distiller = compiled(mlp(1), mlp(2), kd.losses.SoftTarget(), from_logits())
    history = distiller.fit(X, Y, epochs=4, validation_split=0.2, validation_freq=2, verbose=0)
    panels = {axes.get_title(): axes.lines for axes in kd.plot_history(history).axes}
    assert panels.keys() == {"loss", "student_loss", "soft_target", "agreement"}
    training, validation = panels["agreement"]
    assert list(training.get_ydata()) == history.history["agreement"]
    assert list(validation.get_xdata()) == [2, 4]


def test_the_summary_before_and_after_training():
    losses = [kd.losses.SoftTarget(), kd.losses.Hint("hidden", "hidden", weight="auto")]
    distiller, texts = compiled(mlp(1, 12), mlp(2), losses), []
    distiller.summary(print_fn=texts.append)
    (weight,) = fit(distiller, X)["hint_weight"]
    distiller.summary(print_fn=texts.append)
    before, after = (" ".join(text.split()) for text in texts)
    assert " 149 student " in before
    assert "hint hidden (None, 12) hidden (None, 8) 108 auto Alpha" in before
    assert f"108 auto: {weight:.3g}" in after


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kd.compare([mlp(1)], X), "`models` must map names"),
        (lambda: compare(mlp(1), mlp(2, classes=3), X, Y), r"'student': \(None, 3\)"),
        (lambda: compare(mlp(1), mlp(2), X, Y[:9]), "same length"),
        (lambda: compare(mlp(1), mlp(2), X, Y + 1), "may go up to 4.*Received: 5"),
        (lambda: compare(mlp(1), mlp(2), X, X), "does not fit"),
        (lambda: compare(mlp(1), mlp(2), X[:0]), "no examples"),
        (lambda: compare(mlp(1), mlp(2), X, class_names="ab"), "must name 5 classes"),
        (lambda: compare(mlp(1), mlp(2), tf.data.Dataset.from_tensors(X).repeat()), "`steps`"),
        (lambda: compare(two_heads(1), two_heads(2), X), "Choose one with `output=`"),
        (lambda: kd.plot_history([1.0]), "the result of `fit`"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
