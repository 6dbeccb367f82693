"""Pins each private name in `keras_kd.common.private_api`."""

import weakref

import keras
import numpy as np
import tensorflow as tf
from helpers import CLASSES, assert_close, from_logits, integers, mirrored, normal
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


def test_attached_logits_are_seen_by_losses():
    probabilities = tf.fill((4, 6), 1 / 6)
    private_api.attach_logits(probabilities, tf.constant(X))
    assert_close(
        keras.losses.SparseCategoricalCrossentropy()(Y, probabilities), from_logits()(Y, X)
    )


def test_the_result_inside_a_called_function():
    inner = tf.function(tf.sigmoid)
    (result,) = tf.function(lambda x: inner(x)).get_concrete_function(X).outputs
    inside = private_api.result_inside(result.op.inputs[0])
    assert inside.op.inputs[0].op.type == "Sigmoid"


def test_the_default_strategy_and_the_global_seed():
    assert private_api.default_strategy() is tf.distribute.get_strategy()
    keras.utils.set_random_seed(7)
    assert private_api.global_seed() == 7


def test_a_callback_asks_the_judge():
    model, stopping = Hooked(), keras.callbacks.EarlyStopping("loss", patience=2)
    model.compile("sgd", {"a": from_logits()})
    with private_api.judging(stopping, lambda test, new, old: old is None):
        assert len(model.fit(X, {"a": Y, "b": X}, epochs=5, callbacks=[stopping]).epoch) == 3
    assert len(model.fit(X, {"a": Y, "b": X}, epochs=5, callbacks=[stopping]).epoch) == 5


def test_the_stages_of_a_data_set():
    stages = list(private_api.stages(tf.data.Dataset.range(4).shuffle(4, 3).map(tf.square)))
    assert list(map(private_api.shuffle_seeds, stages)) == [None, (0, 3), None]
    (graph,) = private_api.mapped_graphs(stages[0])
    assert "Square" in [op.type for op in graph.get_operations()]


def test_a_graph_runs_as_in_keras_without_keeping_its_tensors():
    def note(x):
        made.append(weakref.ref(x))
        alive.append(sum(ref() is not None for ref in made))
        return x + 1

    made, alive = [], []
    model = keras.Sequential([keras.Input((6,)), *(layers.Lambda(note, (6,)) for _ in range(9))])
    with private_api.freeing_tensors([model]):
        assert_close(model(X), X + 9)
    assert max(alive) <= 3
    model(X)
    assert max(alive) >= 9


def test_the_parts_of_attention_and_lambda_layers():
    for layer in layers.MultiHeadAttention(2, 3), layers.GroupQueryAttention(3, 2, 1):
        layer(X[None], X[None])
        names = [x.name for x in private_api.attention_projections(layer)]
        assert names == ["query", "key", "value", "attention_output"]
    assert private_api.lambda_arguments(layers.Lambda(abs, (6,))) == (abs, (6,), None, {})


def test_the_device_scope():
    with tf.device("CPU:2"):
        assert private_api.device_scope().endswith("CPU:2")
        with tf.device(None):
            assert private_api.device_scope() is None


def test_merge_calls_are_off_inside_the_block_only():
    needs_none = tf.__internal__.distribute.strategy_supports_no_merge_call
    with (strategy := mirrored(3)).scope():
        with private_api.without_merge_calls(strategy):
            assert needs_none()
        assert not needs_none()
