"""Each fault that the package repairs is still there. When a test here fails, delete its repair."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    compiled,
    finish,
    fit,
    mirrored,
    mlp,
    normal,
    start,
)
from keras import layers

from keras_kd.common.private_api import mask_of

X = normal(8, 6)


def element_specs(monkeypatch, model, *data, **options):
    """The spec and the autotuning of each data set that `fit` iterates over."""
    iterated, start = [], tf.data.Dataset.__iter__
    monkeypatch.setattr(tf.data.Dataset, "__iter__", lambda x: iterated.append(x) or start(x))
    fit(model, *data, **options)
    return [(x.element_spec, x.options().autotune.enabled) for x in iterated]


def plain(model, optimizer="sgd"):
    model.compile(optimizer, "mse")
    return model


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_a_recurrent_layer_drops_its_mask():
    embedded = layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert mask_of(layers.LSTM(2, return_sequences=True)(embedded)) is None


def test_arrays_without_labels_lose_their_weights():
    assert not keras.tree.is_nested(keras.utils.pack_x_y_sample_weight(X, None, np.ones(8)))


def test_arrays_are_sliced_with_the_autotuner(monkeypatch):
    theirs = element_specs(monkeypatch, plain(mlp(1)), X, normal(8, CLASSES))
    ours = element_specs(monkeypatch, compiled(mlp(1), mlp(2)), X)
    assert [{tuned for _, tuned in found} for found in (theirs, ours)] == [{None}, {False}]


def test_arrays_get_one_order_in_all_epochs():
    model = mlp(1)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    losses = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    fit(model, X, normal(8, CLASSES), batch_size=1, epochs=2, shuffle=True, callbacks=[record])
    assert losses[:8] == losses[8:]


def test_onnx_export_makes_inputs_of_a_layers_constants(tmp_path):
    model = chain((6,), layers.Normalization(mean=X[0], variance=X[1] ** 2))
    model(X)
    model.export(tmp_path / "model.onnx", "onnx", verbose=False)
    assert len(onnx.load(tmp_path / "model.onnx").graph.input) > 1


def test_compiling_without_a_loss_keeps_the_last_one():
    model = plain(mlp(1))
    model.compile("sgd")
    assert model.loss == "mse"


def test_a_layer_that_two_models_hold_cannot_be_loaded(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Pair(keras.Model):
        def __init__(self, first, second):
            super().__init__()
            self.first, self.second, self.built = first, second, True

        def get_config(self):
            return keras.saving.serialize_keras_object({"first": self.first, "second": self.second})

        @classmethod
        def from_config(cls, config):
            return cls(**keras.saving.deserialize_keras_object(config))

    shared = layers.Dense(6)
    Pair(chain((6,), shared), chain((6,), shared)).save(tmp_path / "pair.keras")
    with pytest.raises(ValueError, match="could not be loaded"):
        keras.saving.load_model(tmp_path / "pair.keras")


def test_each_replica_clips_its_own_gradient():
    with mirrored(2).scope():
        weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0, clipvalue=1.0)
        optimizer.build([weight])
    tf.function(lambda: mirrored(2).run(lambda: optimizer.apply([tf.constant(5.0)], [weight])))()
    assert weight.numpy() == -2


def test_each_replica_keeps_its_own_batch_statistics():
    with mirrored(2).scope():
        norm = layers.BatchNormalization(momentum=0.0)
        norm.build((None, 1))

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return norm(tf.fill((2, 1), tf.cast(replica, "float32")), training=True)

    tf.function(lambda: mirrored(2).run(step))()
    assert_close([copy[0] for copy in norm.moving_mean.value.values], [0.0, 1.0])


@pytest.mark.slow
def test_tf2onnx_has_no_rule_for_erfc():
    script = "from tf2onnx import handler, tfonnx; print(handler.tf_op.get_opsets())"
    rules = finish(start("-c", script))
    assert "'Erf'" in rules and "'Erfc'" not in rules
