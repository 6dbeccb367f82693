"""Each epoch has its own order, which follows from the seed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, compiled, fit, mirrored, mlp, normal

import keras_kd as kd

X = normal(16, 6)


class Rows(keras.utils.PyDataset):
    num_batches = 16

    def __getitem__(self, index):
        return X[index : index + 1], np.array([index], "float32")


SOURCES = {
    "arrays": lambda: {"x": X, "y": np.arange(16.0), "batch_size": 4},
    "arrays, in half epochs": lambda: SOURCES["arrays"]() | {"steps_per_epoch": 2, "epochs": 6},
    "PyDataset": lambda: {"x": Rows()},
    "PyDataset with threads": lambda: {"x": Rows(workers=2)},
}


class Recording(kd.Distiller):
    def transform_batch(self, data, training):
        tf.numpy_function(lambda y: self.seen(y.tolist()) or True, [data[1]], bool)
        return data


def orders(seed, source, **options):
    keras.utils.set_random_seed(seed)
    distiller, seen = Recording(mlp(1), mlp(2)), []
    distiller.seen = seen.extend
    distiller.compile("sgd")
    fit(distiller, **{"shuffle": True, "epochs": 3} | SOURCES[source]() | options)
    return [tuple(epoch) for epoch in np.reshape(seen, (3, 16))]


@pytest.mark.parametrize("source", SOURCES)
def test_a_new_order_in_each_epoch_from_the_seed(source):
    first, again, other = (orders(seed, source) for seed in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 6
    assert {tuple(sorted(order)) for order in first} == {tuple(range(16))}


def test_no_shuffle_keeps_the_order():
    assert orders(0, "arrays", shuffle=False) == [tuple(range(16))] * 3


@pytest.mark.parametrize("source", ["arrays", "PyDataset"])
def test_a_resumed_run_goes_on_with_the_same_orders(source, tmp_path):
    straight, first = compiled(mlp(1), mlp(2)), compiled(mlp(1), mlp(2))
    fit(straight, **SOURCES[source](), shuffle=True, epochs=3)
    fit(first, **SOURCES[source](), shuffle=True)
    first.save(tmp_path / "run.keras")
    keras.utils.set_random_seed(9)
    second = keras.saving.load_model(tmp_path / "run.keras")
    fit(second, **SOURCES[source](), shuffle=True, epochs=2)
    assert_close(second.get_weights(), straight.get_weights(), 1e-6)


def test_replicas_get_the_orders_of_one_device():
    single = compiled(mlp(1), mlp(2))
    with mirrored(2).scope():
        several = compiled(mlp(1), mlp(2))
    assert_close(*(fit(x, X, batch_size=4, shuffle=True, epochs=3) for x in (several, single)))
