"""Keras's metrics, perplexity and the likeness of embeddings, against NumPy and plain Keras."""

import keras
import numpy as np
import pytest
from helpers import CLASSES, from_logits, integers, mlp, normal
from scipy.spatial.distance import pdist
from scipy.special import log_softmax

import keras_kd as kd


def figures(models, *data, **options):
    return kd.compare(models, *data, **{"batch_size": 7, "verbose": False, **options}).to_dict()


def test_metrics_are_kerass_for_each_model_alone():
    x, y, weights = normal(30, 6), integers(CLASSES, 30), np.abs(normal(30))
    top = keras.metrics.SparseTopKCategoricalAccuracy(2, name="top_2")
    models = {"a": mlp(1), "b": mlp(2)}
    found = figures(models, iter([(x, y, weights)]), metrics=[top, "accuracy"])
    assert top.result() == 0
    for name, model in models.items():
        model.compile(loss=from_logits(), weighted_metrics=[type(top)(2, "top_2"), "accuracy"])
        expected = model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True)
        assert found[name]["top_2"] == pytest.approx(expected["top_2"])
        assert found[name]["accuracy_metric"] == pytest.approx(expected["accuracy"])
    assert "top_2" in str(kd.compare(models, x, y, metrics=[top], verbose=False))
    with pytest.raises(ValueError, match="need labels"):
        figures(models, x, metrics=["accuracy"])


def test_perplexity_and_metrics_leave_void_positions_out():
    model, x, y = mlp(1, shape=(4, 6)), normal(20, 4, 6), integers(CLASSES, 20, 4)
    y[::2, 2:] = -100
    surprise = -np.take_along_axis(log_softmax(model(x), -1), np.maximum(y, 0)[..., None], -1)
    metric = keras.metrics.SparseCategoricalCrossentropy("surprise", from_logits=True)
    found = figures({"m": model}, x, y, metrics=[metric])["m"]
    assert found["perplexity"] == pytest.approx(np.exp(surprise[y >= 0].mean()))
    assert found["surprise"] == pytest.approx(surprise[y >= 0].mean(), 1e-5)


def test_embeddings_of_two_widths_are_compared_by_their_similarities():
    x, models = normal(30, 6), {"wide": mlp(1, classes=9), "narrow": mlp(2, classes=3)}
    expected = np.corrcoef([pdist(model(x), "cosine") for model in models.values()])[0, 1]
    comparison = kd.compare(models, x, batch_size=7, verbose=False)
    found = [own["similarity_correlation"] for own in comparison.to_dict().values()]
    assert found == pytest.approx([1, expected], 1e-5)
    assert "Similarity correlation" in str(comparison) and comparison.plot().axes


def test_labels_may_be_nested_lists():
    x, y = normal(9, 6), np.eye(CLASSES)[integers(CLASSES, 9)]
    found, expected = (figures({"m": mlp(1)}, x, labels)["m"] for labels in (y.tolist(), y))
    assert found["calibration_error"] == expected["calibration_error"]
