"""Pins each private name in `keras_kd.common.private_api`."""

import keras
import numpy as np
import tensorflow as tf
from helpers import CLASSES, assert_close, from_logits, integers, normal
from keras import layers

from keras_kd.common import private_api

X, Y = normal(4, 6), integers(CLASSES, 4)


class Hooked(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.events = layers.Dense(CLASSES), []

    def call(self, x):
        return {"a": self.dense(x), "b": x}

    @private_api.before_callbacks
    def see(self, data):
        data.dataset = data.dataset.map(lambda x, y: (0 * x, y))
        self.events += [data.from_arrays, data.dataset.element_spec[0].shape[-1]]


def test_sublayers_of_a_plain_layer():
    inner = layers.Dense(2)
    assert private_api.sublayers(layers.TimeDistributed(inner)) == [inner]


def test_tracked_layers_include_those_outside_a_models_graph():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, layers.Dense(2)(inputs))
    model.aside = layers.Rescaling(2.0)
    assert set(private_api.tracked_layers(model)) == {model, *model.layers, model.aside}


def test_masks_are_read_and_seen_by_losses():
    embedded = layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert private_api.mask_of(embedded).numpy().tolist() == [[True, False]]
    output = tf.constant([[[1.0], [9.0]]])
    private_api.attach_mask(output, private_api.mask_of(embedded))
    assert keras.losses.MeanAbsoluteError()(0 * output, output) == 1


def test_logits_behind_a_softmax():
    assert_close(private_api.logits_of(keras.activations.softmax(tf.constant(X))), X)


def test_the_list_of_added_losses():
    layer = layers.ActivityRegularization(l1=1.0)
    layer(X)
    assert len(layer.losses) == 1
    private_api.added_losses(layer).clear()
    assert layer.losses == []


def test_the_hook_sees_the_data_before_any_callback():
    model = Hooked()
    model.compile("sgd", {"a": from_logits()})
    began = keras.callbacks.LambdaCallback(on_train_begin=lambda _: model.events.append("began"))
    model.fit(X, {"a": Y, "b": X}, batch_size=2, callbacks=[began], verbose=0)
    assert model.events == [True, 6, "began"]
    assert model.evaluate(X, {"a": Y, "b": X}) == model.evaluate(9 * X, {"a": Y, "b": X})
    model.evaluate(tf.data.Dataset.from_tensors((X, {"a": Y, "b": X})))
    assert model.events[-2:] == [False, 6]


def test_a_trace_is_called_with_its_captures():
    scale = tf.Variable(2.0)
    traced = tf.function(lambda x: {"y": scale * x}).get_concrete_function(X)
    assert_close(private_api.flat_call(traced)([tf.constant(X)]), {"y": 2 * X})


def test_labels_are_matched_and_metrics_kept_apart():
    model, y = Hooked(), {"a": tf.constant(Y), "b": tf.constant(X)}
    losses, weights = {"a": from_logits(), "b": "mse"}, {"a": 1.0, "b": 0.5}
    model.compile("sgd", losses, weights, metrics={"b": "mae"})
    outputs, compiled = model(X), private_api.Compiled(model)
    first, second = compiled.match_labels(y, outputs, None)
    assert (first.name, first.loss, second.weight) == ("a", losses["a"], 0.5)
    assert first.y_true is y["a"] and second.y_pred is outputs["b"]
    compiled.build_metrics(y, outputs)
    compiled.update_metrics(y, outputs, None)
    assert [metric.result() for metric in compiled.metrics] == [{"b_mae": 0}]
    assert compiled.needs_labels
    compiled.forget()
    assert not compiled.needs_labels and compiled.match_labels(y, outputs, None) == []
