"""Small models and data that many tests share."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_kd as kd

ROOT = Path(__file__).parent.parent
CLASSES = 5
LEAST_TOLERANCE = 0.0  # A GPU's products are rounded to 10 bits.


def skip_graph_optimisation():
    """On these tiny models, it takes most of a test's time. Examples and installs still have it."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def integers(high, *shape, seed=0):
    return np.random.default_rng(seed).integers(high, size=shape)


def texts():
    return tf.constant(
        [" ".join(["a", "bb", "c"][: 1 + i % 3] + ["d"] * (i // 3)) for i in range(20)]
    )


def seeded(model, seed):
    """Gives `model` weights that depend on `seed` alone, with no bias left at zero."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        value = rng.normal(scale=0.4, size=weight.shape)
        weight.assign(np.abs(value) + 0.5 if "variance" in weight.name else value)
    return model


def chain(shape, *stack, seed=0, dtype=None):
    return seeded(keras.Sequential([keras.Input(shape, dtype=dtype), *stack]), seed)


def mlp(seed, width=8, classes=CLASSES, activation=None, after=(), shape=(6,), **hidden):
    first = layers.Dense(width, "tanh", name="hidden", **hidden)
    return chain(shape, first, layers.Dense(classes, activation, name="head"), *after, seed=seed)


def cnn(seed, width=4, norm=None):
    return chain(
        (8, 8, 3),
        layers.Conv2D(width, 3, padding="same", name="first"),
        layers.BatchNormalization(synchronized=norm == "synchronized")
        if norm
        else layers.Identity(),
        layers.Conv2D(width + 1, 3, 2, padding="same", activation="tanh", name="second"),
        layers.Flatten(),
        layers.Dense(CLASSES, name="head"),
        seed=seed,
    )


def text_model(seed, length, vocabulary=("a", "bb", "c", "d")):
    vectorize = layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=length)
    stack = [layers.Embedding(6, 4), layers.GlobalAveragePooling1D(), layers.Dense(CLASSES)]
    return chain((), vectorize, *stack, seed=seed, dtype="string")


def mixed_losses():
    """Losses of several kinds, for two `cnn`s."""
    return [
        kd.losses.SoftTarget(),
        kd.losses.LogitMatching(weight=0.1),
        kd.losses.Hint("second", "second"),
        kd.losses.FSP(("first", "second"), ("first", "second")),
        kd.losses.MMD("second", "first", weight=5.0),
        kd.losses.Decoupled(standardize=True),
        kd.losses.AttentionTransfer("second", "first", weight=5.0),
    ]


@functools.cache
def mirrored(devices):
    # A process can hold one strategy that uses collectives, so three devices reduce the other way.
    reduction = tf.distribute.ReductionToOneDevice() if devices == 3 else None
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(devices)], reduction)


def from_logits(**kwargs):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **kwargs)


def compiled(teacher, student, losses=None, loss=None, optimizer=None, compile=None, **kwargs):
    losses = kd.losses.SoftTarget() if losses is None else losses
    distiller = kd.Distiller(teacher, student, losses, **kwargs)
    distiller.compile(optimizer or keras.optimizers.SGD(0.1), loss, **(compile or {}))
    return distiller


def logs_of(distiller, *data, **kwargs):
    return distiller.evaluate(*data, verbose=0, return_dict=True, **kwargs)


def fit(model, *data, **kwargs):
    return model.fit(*data, **{"verbose": 0, "shuffle": False, **kwargs}).history


def trained(teacher, student, data, losses=None, epochs=3, callbacks=None, **kwargs):
    distiller = compiled(teacher, student, losses, **kwargs)
    fit(distiller, data, epochs=epochs, callbacks=callbacks)
    return distiller


def feature(model, name, x):
    return keras.Model(model.inputs[0], model.get_layer(name).output)(x).numpy()


def features(shapes, seed):
    if isinstance(shapes, list):
        return tuple(features(shape, seed + i) for i, shape in enumerate(shapes))
    return tf.constant(normal(3, *shapes, seed=seed))


def value_and_gradients(loss, student, teacher):
    with tf.GradientTape() as tape:
        tape.watch(student)
        values = loss(student, loss.summarize(teacher))
    gradients = tape.gradient(values, keras.tree.flatten(student) + loss.trainable_weights)
    return values, [tf.convert_to_tensor(gradient) for gradient in gradients]


def assert_close(actual, expected, tolerance=1e-5):
    tolerance = tolerance and max(tolerance, LEAST_TOLERANCE)
    keras.tree.assert_same_paths(actual, expected)
    pairs = zip(keras.tree.flatten_with_path(actual), keras.tree.flatten(expected), strict=True)
    for (path, a), b in pairs:
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=str(path))


def start(*arguments, cwd=None, **environment):
    """Starts Python, with the test helpers on its path."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, code=0):
    """Waits for a process, checks its exit code, and returns what it printed."""
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == code, output[-4000:]
    return output


def transformer(seed, depth=1, width=8, heads=2, vocabulary=7, causal=False, head=None):
    """With blocks called `block_0` and so on. Token 0 is padding."""
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(vocabulary, width, mask_zero=True)(tokens)
    for index in range(depth):
        attention = layers.MultiHeadAttention(heads, width // heads, name=f"block_{index}")
        own = layers.LeakyReLU(1.0)(x)  # A copy, as attention takes the mask off its input.
        x = layers.Add(name=f"sum_{index}")([x, attention(own, own, use_causal_mask=causal)])
    x = x if causal else layers.GlobalAveragePooling1D()(x)
    for layer in head or [layers.Dense(vocabulary if causal else CLASSES, name="head")]:
        x = layer(x)
    return seeded(keras.Model(tokens, x), seed)


def padded_tokens(rows, length, vocabulary=7):
    real = np.arange(length) < 2 + integers(length - 1, rows, 1, seed=1)
    return (real * (1 + integers(vocabulary - 1, rows, length))).astype("int32")
