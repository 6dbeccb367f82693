"""`compare` is right on untidy labels, models and names, or says what is wrong."""

import tracemalloc

import numpy as np
import pytest
from helpers import CLASSES, assert_close, chain, from_logits, integers, mlp, normal
from keras import layers

import keras_kd as kd
from keras_kd.shipping import costs

X, Y = normal(40, 6), integers(CLASSES, 40)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(costs, "_ROUNDS", 1)


def figures(model, *data, **options):
    return kd.compare({"m": model}, *data, batch_size=16, verbose=False, **options).to_dict()["m"]


def test_linear_outputs_without_labels_are_plain_values():
    found = kd.compare({"a": mlp(1), "b": mlp(2)}, X, verbose=False).to_dict()["b"]
    assert "agreement" not in found
    assert_close(found["distance"], np.sqrt(np.mean((mlp(1)(X) - mlp(2)(X)) ** 2)))


@pytest.mark.parametrize("head", [(1, "sigmoid"), (1, None), (2, "softmax")], ids=str)
def test_labels_of_minus_one_and_one_are_refused_even_when_sorted(head):
    model, y = mlp(1, classes=head[0], activation=head[1]), np.repeat([1, -1], 20)
    with pytest.raises(ValueError, match="labels in `y` are -1 and 1"):
        figures(model, X, y)
    assert (
        figures(model, X, y, ignore_class=-1)["accuracy"]
        == figures(model, X[:20], y[:20])["accuracy"]
    )


def test_an_empty_one_hot_row_has_no_label():
    y = np.eye(CLASSES)[Y] * (np.arange(40) % 4 > 0)[:, None]
    right = np.argmax(mlp(1)(X), -1) == Y
    assert_close(figures(mlp(1), X, y)["accuracy"], right[y.any(axis=1)].mean())


def test_labels_that_refute_the_first_batch_are_refused():
    y = np.eye(CLASSES)[Y]
    y[30] = 1
    with pytest.raises(ValueError, match=r"name the `task`.*no distribution"):
        figures(mlp(1), X, y)
    with pytest.raises(ValueError, match=r"name the `task`.*0\.25"):
        figures(mlp(1, classes=1), X, np.r_[np.zeros(39), 0.25])


def test_void_pixels():
    model, x, y = chain((4, 4, 3), layers.Dense(CLASSES)), normal(8, 4, 4, 3), integers(6, 8, 4, 4)
    y = np.where(y == CLASSES, 255, y).astype("uint8")
    expected = (np.argmax(model(x), -1) == y)[y != 255].mean()
    with pytest.raises(ValueError, match=r"`ignore_class`.*255"):
        figures(model, x, y)
    assert_close(figures(model, x, y, ignore_class=255)["accuracy"], expected)
    assert_close(figures(model, [(x, y, y != 255)].__iter__())["accuracy"], expected)
    model.compile(loss=from_logits(ignore_class=255))
    assert_close(figures(model, x, y)["accuracy"], expected)


@pytest.mark.parametrize("head", [None, "softmax", "sigmoid"])
def test_a_model_that_gives_nan_is_named(head):
    broken = mlp(2, activation=head)
    broken.weights[-1].assign(np.full(CLASSES, np.nan))
    with pytest.raises(ValueError, match="Model 'broken' gives NaN"):
        kd.compare({"sound": mlp(1, activation=head), "broken": broken}, X, verbose=False)


def test_data_of_which_no_row_counts_is_refused():
    with pytest.raises(ValueError, match="No row of the data counts"):
        figures(mlp(1), X, np.full(40, -1))


def test_many_classes_need_no_copy_of_a_batchs_logits():
    models, x = {seed: mlp(seed, classes=50_000) for seed in (1, 2)}, normal(256, 6)
    tracemalloc.start()
    kd.compare(models, x, integers(50_000, 256), batch_size=256, verbose=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * 256 * 50_000 * 4


def test_any_name_is_shown_as_text():
    names = ["red\x1b[31m\r\nline\u202e", "long" * 400]
    comparison = kd.compare(dict.fromkeys(names, mlp(1)), X, Y, verbose=False)
    _, _, first, second, *_ = str(comparison).splitlines()
    assert first.startswith(r"red\x1b[31m\r\nline\u202e")
    assert second.startswith(names[1]) and second.split()[1:3] == first.split()[1:3]
    assert "…" not in str(comparison) and "\x1b" not in comparison._repr_html_()
    texts = [text.get_text() for text in comparison.plot().legends[0].get_texts()]
    assert all(text.isprintable() and len(text) <= 40 for text in texts)
