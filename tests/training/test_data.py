"""Every source of data gives the same result."""

import keras
import numpy as np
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
    logs_of,
    mirrored,
    mlp,
    normal,
)
from keras import layers

import keras_kd as kd

X, Y = normal(25, 6), integers(CLASSES, 25)
ONE_HOT = np.eye(CLASSES)[Y]
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in (0, 8)] + [(X[16:20], Y[16:20])]


class Sequence(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


def shapeless():
    def load(x, y):
        return tuple(tf.numpy_function(lambda *parts: parts, [x, y], [x.dtype, y.dtype]))

    return tf.data.Dataset.from_tensor_slices((X[:20], Y[:20])).batch(8).map(load)


SOURCES = {
    "float64": lambda: {"x": X[:20].astype("float64"), "y": Y[:20, None], "batch_size": 8},
    "tf.data": lambda: {"x": tf.data.Dataset.from_tensor_slices((X[:20], Y[:20])).batch(8)},
    "tf.data without shapes": lambda: {"x": shapeless()},
    "generator": lambda: {"x": (batch for batch in BATCHES * 2), "steps_per_epoch": 3},
    "PyDataset": lambda: {"x": Sequence()},
    "PyDataset with workers": lambda: {"x": Sequence(workers=2)},
    "validation_split": lambda: {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.2},
    "one-hot": lambda: {
        "x": X[:20],
        "y": ONE_HOT[:20],
        "batch_size": 8,
        "validation_data": (X[20:], ONE_HOT[20:]),
    },
}


def train(loss, steps_per_execution=1, **data):
    keras.utils.set_random_seed(0)
    losses = [kd.losses.SoftTarget(), kd.losses.Hint("hidden", "hidden")]
    settings = {"metrics": ["accuracy"], "steps_per_execution": steps_per_execution}
    distiller = compiled(mlp(1), mlp(2, width=4), losses, loss, compile=settings)
    if "validation_split" not in data:
        data.setdefault("validation_data", (X[20:], Y[20:]))
    return fit(distiller, **data, epochs=2), distiller.get_weights()


@pytest.fixture(scope="module")
def from_arrays():
    return train(from_logits(), x=X[:20], y=Y[:20], batch_size=8)


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_trains_as_arrays_do(source, from_arrays):
    one_hot = keras.losses.CategoricalCrossentropy(from_logits=True)
    loss = one_hot if source == "one-hot" else from_logits()
    assert_close(train(loss, **SOURCES[source]()), from_arrays)


def test_steps_per_execution_need_not_divide_the_epoch(from_arrays):
    assert_close(train(from_logits(), 2, **SOURCES["tf.data"]()), from_arrays)


def test_data_without_labels():
    sources = [X, tf.data.Dataset.from_tensor_slices(X).batch(32), ((x,) for x in [X])]
    first, *others = (fit(compiled(mlp(1), mlp(2)), source) for source in sources)
    assert_close(others, [first] * 2)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_later_call_may_bring_a_last_axis_of_one(devices):
    x, y = normal(8, 6, 1), integers(CLASSES, 8)
    with (mirrored(2) if devices == 2 else tf.distribute.get_strategy()).scope():
        models = (chain((6, 1), layers.Flatten(), layers.Dense(CLASSES), seed=s) for s in (1, 2))
        distiller = compiled(*models, loss=from_logits())
    assert_close(logs_of(distiller, x[..., 0], y[:, None]), logs_of(distiller, x, y))
