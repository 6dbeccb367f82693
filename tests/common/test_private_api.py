"""Pins each private Keras name in `keras_kd.internals`."""

import keras
import numpy as np
import tensorflow as tf
from helpers import CLASSES, assert_close, from_logits, integers, normal
from keras import layers

from keras_kd.common import private_api as internals

X, Y = normal(4, 6), integers(CLASSES, 4)


class Hooked(internals.ModelWithHooks):
    def __init__(self):
        super().__init__()
        self.dense, self.events = layers.Dense(CLASSES), []

    def call(self, x):
        return {"a": self.dense(x), "b": x}

    def before_callbacks(self, batch_spec):
        self.events.append(batch_spec[0].shape.as_list())


def test_sublayers_of_a_plain_layer():
    inner = layers.Dense(2)
    assert internals.sublayers(layers.TimeDistributed(inner)) == [inner]


def test_tracked_layers_include_those_outside_a_models_graph():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, layers.Dense(2)(inputs))
    model.aside = layers.Rescaling(2.0)
    assert set(internals.tracked_layers(model)) == {model, *model.layers, model.aside}


def test_masks_are_read_and_seen_by_losses():
    embedded = layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert internals.mask_of(embedded).numpy().tolist() == [[True, False]]
    output = tf.constant([[[1.0], [9.0]]])
    internals.attach_mask(output, internals.mask_of(embedded))
    assert keras.losses.MeanAbsoluteError()(0 * output, output) == 1


def test_logits_behind_a_softmax():
    assert_close(internals.logits_of(keras.activations.softmax(tf.constant(X))), X)


def test_the_list_of_added_losses():
    layer = layers.ActivityRegularization(l1=1.0)
    layer(X)
    assert len(layer.losses) == 1
    internals.added_losses(layer).clear()
    assert layer.losses == []


def test_the_hook_sees_the_data_before_any_callback():
    model = Hooked()
    model.compile("sgd", {"a": from_logits()})
    began = keras.callbacks.LambdaCallback(on_train_begin=lambda _: model.events.append("began"))
    model.fit(X, {"a": Y, "b": X}, batch_size=2, callbacks=[began], verbose=0)
    assert list(keras.tree.flatten(model.events)) == [2, 6, "began"]


def test_arrays_are_sliced_without_the_autotuner(monkeypatch):
    iterated, start = [], tf.data.Dataset.__iter__
    monkeypatch.setattr(tf.data.Dataset, "__iter__", lambda x: iterated.append(x) or start(x))
    model = Hooked()
    model.compile("sgd", {"a": from_logits()})
    model.fit(X, {"a": Y, "b": X}, verbose=0)
    assert {dataset.options().autotune.enabled for dataset in iterated} == {False}


def test_labels_are_matched_and_metrics_kept_apart():
    model, y = Hooked(), {"a": tf.constant(Y), "b": tf.constant(X)}
    losses, weights = {"a": from_logits(), "b": "mse"}, {"a": 1.0, "b": 0.5}
    model.compile("sgd", losses, weights, metrics={"b": "mae"})
    outputs = model(X)
    first, second = model.match_labels(y, outputs, None)
    assert (first.name, first.loss, second.weight) == ("a", losses["a"], 0.5)
    assert first.y_true is y["a"] and second.y_pred is outputs["b"]
    model.build_compiled_metrics(y, outputs)
    model.update_compiled_metrics(y, outputs, None)
    assert [metric.result() for metric in model.metrics_besides_losses()] == [{"b_mae": 0}]
    assert model.needs_labels
    model.forget_compiled()
    assert not model.needs_labels and model.match_labels(y, outputs, None) == []
