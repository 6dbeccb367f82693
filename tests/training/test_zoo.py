"""Whatever plain Keras can fit, the Distiller can distil: the kinds that Keras's guides teach."""

import keras
import numpy as np
import oracle
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    compiled,
    fit,
    from_logits,
    integers,
    logs_of,
    mlp,
    normal,
    seeded,
)
from keras import layers, ops

import keras_kd as kd

X, Y, TOKENS = normal(8, 6), integers(CLASSES, 8), integers(9, 8, 5)


def classifier(shape, *stack, dtype=None):
    return lambda seed: chain(
        shape,
        *[make() for make in stack],
        layers.Flatten(),
        layers.Dense(CLASSES),
        seed=seed,
        dtype=dtype,
    )


def transformer(seed):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x)]))
    return seeded(
        keras.Model(tokens, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x))), seed
    )


def optional_input(seed):
    class Either(layers.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((6,), name="b", optional=True)}
    return keras.Model(inputs, mlp(seed)(Either()(inputs["a"], inputs["b"])))


def sparse_input(seed):
    inputs = keras.Input((6,), sparse=True)
    return seeded(keras.Model(inputs, layers.Dense(CLASSES)(inputs)), seed)


def ragged_input(seed):
    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight(shape=(9, CLASSES))

        def call(self, tokens):
            return tf.reduce_sum(tf.gather(self.table, tokens), axis=1)

    return seeded(Bag(), seed)


def fixed_batch(seed):
    class Fixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = mlp(seed)

        def call(self, x):
            return self.inner(ops.reshape(x, (x.shape[0], 6)))

    return Fixed()


def changed(change):
    def make(seed):
        model = mlp(seed)
        change(model)
        return model

    return make


class Block(layers.Layer):
    def __init__(self, inner):
        super().__init__(name="block")
        self.inner = inner

    def call(self, x):
        return 2 * self.inner(x)


def rematerialised(seed, mode="full"):
    inner = layers.Dense(4, name="inner")
    with keras.RematScope(mode=mode):
        block = Block(inner)
    return chain((6,), block, layers.Dense(CLASSES), seed=seed)


def adapted():
    layer = layers.Normalization()
    layer.adapt(X)
    return layer


MODELS = {
    "transformer": (transformer, TOKENS),
    "bidirectional": (
        classifier(
            (5,),
            lambda: layers.Embedding(9, 3, mask_zero=True),
            lambda: layers.Bidirectional(layers.GRU(3)),
        ),
        TOKENS,
    ),
    "time-distributed": (
        classifier((3, 2), lambda: layers.TimeDistributed(layers.Dense(2))),
        X.reshape(8, 3, 2),
    ),
    "convolutional LSTM": (
        classifier((2, 3, 1), lambda: layers.ConvLSTM1D(2, 2)),
        X.reshape(8, 2, 3, 1),
    ),
    "augmentation, uint8": (
        classifier(
            (4, 4, 3),
            lambda: layers.Rescaling(1 / 255),
            layers.RandomFlip,
            lambda: layers.SeparableConv2D(2, 2),
        ),
        integers(256, 8, 4, 4, 3).astype("uint8"),
    ),
    "normalisation and noise": (classifier((6,), adapted, lambda: layers.GaussianNoise(0.1)), X),
    "spectral norm": (classifier((6,), lambda: layers.SpectralNormalization(layers.Dense(3))), X),
    "string lookup": (
        classifier(
            (1,),
            lambda: layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot"),
            dtype="string",
        ),
        tf.constant([["a"], ["b"], ["c"], ["a"]] * 2),
    ),
    "float64": (lambda seed: chain((6,), layers.Dense(CLASSES, dtype="float64"), seed=seed), X),
    "LoRA": (changed(lambda model: model.layers[0].enable_lora(2)), X),
    "int8 under a float head": (changed(lambda model: model.layers[0].quantize("int8")), X),
    "rematerialised": (rematerialised, X),
    "optional input": (optional_input, {"a": X, "b": None}),
    "sparse input": (sparse_input, scipy.sparse.csr_matrix(X * (X > 0))),
    "ragged input": (ragged_input, tf.ragged.constant([[1], [2, 3], [4], [5, 6, 7]] * 2)),
    "fixed batch size": (fixed_batch, X),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_kind_of_model(kind):
    make, x = MODELS[kind]
    teacher, student = make(1), make(2)
    z, v = (model.predict(x, verbose=0) for model in (student, teacher))
    distiller = compiled(teacher, student, loss=from_logits())
    assert_close(logs_of(distiller, x, Y)["soft_target"], oracle.soft_target(z, v).mean())
    assert np.isfinite(fit(distiller, x, Y, epochs=2)["loss"]).all()
    assert not np.allclose(student.predict(x, verbose=0), z)
    assert_close(teacher.predict(x, verbose=0), v, 0)


def test_a_stateful_teacher_carries_its_state_from_batch_to_batch():
    def model(seed):
        stack = [layers.SimpleRNN(3, stateful=True), layers.Dense(CLASSES)]
        return seeded(keras.Sequential([keras.Input((3, 2), batch_size=4), *stack]), seed)

    x = np.tile(X[:4].reshape(4, 3, 2), (3, 1, 1))
    z, v = (model(seed).predict(x, batch_size=4, verbose=0) for seed in (2, 1))
    logs = logs_of(compiled(model(1), model(2)), x, batch_size=4)
    assert_close(logs["loss"], oracle.soft_target(z, v).mean())


def test_a_saved_model_as_the_teacher(tmp_path):
    mlp(1, activation="softmax").export(tmp_path, verbose=False)
    teacher = keras.Sequential([keras.Input((6,)), layers.TFSMLayer(str(tmp_path))])
    history = fit(compiled(teacher, mlp(2), optimizer=keras.optimizers.SGD(0.0)), X, epochs=2)
    assert_close(history["loss"], [oracle.soft_target(mlp(2)(X), mlp(1)(X)).mean()] * 2)


def test_a_tap_inside_a_rematerialised_block_is_refused_and_one_on_it_trains():
    def train(student, tap):
        keras.utils.set_random_seed(0)
        losses = [kd.losses.SoftTarget(), kd.losses.Hint("hidden", tap)]
        fit(compiled(mlp(1), student, losses), X)
        return student.get_weights()

    assert_close(train(rematerialised(2), "block"), train(rematerialised(2, None), "block"))
    with pytest.raises(ValueError, match="'inner' is inside a block that recomputes"):
        train(rematerialised(2), "inner")


def batch_mean_loss(y_true, y_pred):
    return ops.mean(keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True))


def schedule():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


SETTINGS = {
    "accumulation": lambda: {"optimizer": keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)},
    "EMA": lambda: {"optimizer": keras.optimizers.Adam(schedule(), use_ema=True, clipnorm=0.1)},
    "Adafactor": lambda: {"optimizer": "adafactor"},
    "Muon": lambda: {"optimizer": keras.optimizers.Muon()},
    "fixed loss scale": lambda: {"optimizer": keras.optimizers.Lion(loss_scale_factor=8.0)},
    "a loss that reduces itself": lambda: {"loss": batch_mean_loss},
    "loss weight": lambda: {"loss_weights": 3.0},
    "metric function": lambda: {"metrics": [batch_mean_loss, "sparse_top_k_categorical_accuracy"]},
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_compile_setting_means_what_it_does_in_keras(setting):
    plain, distiller = mlp(2), kd.Distiller(mlp(1), mlp(2), student_loss_weight=1.0)
    for model in plain, distiller:
        model.compile(**{"optimizer": "sgd", "loss": from_logits(), **SETTINGS[setting]()})
    expected, history = (fit(model, X, Y, batch_size=3, epochs=2) for model in (plain, distiller))
    assert_close({key: history[key] for key in expected}, expected)
    assert_close(distiller.get_weights(), plain.get_weights())
