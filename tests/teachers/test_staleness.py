"""Each pass over the data uses the teacher and the settings as they are then."""

import threading

import keras
import numpy as np
import oracle
import pytest
from helpers import (
    CLASSES,
    assert_close,
    chain,
    compiled,
    fit,
    logs_of,
    mlp,
    normal,
    text_model,
    texts,
)
from keras import layers

import keras_kd as kd
from keras_kd.probing.probe import ModelProbe

X = normal(20, 6)


def still(teacher, student=None, **options):
    return compiled(teacher, student or mlp(2), optimizer=keras.optimizers.SGD(0.0), **options)


def expected(distiller, x=X):
    return oracle.soft_target(distiller.student(x), distiller.teacher(x)).mean()


def new_statistics():
    normalization = layers.Normalization()
    normalization.adapt(X)
    teacher = keras.Sequential([keras.Input((6,)), normalization, mlp(1)])
    return teacher, lambda: normalization.adapt(X / 5 + 3)


def lora():
    def change():
        head.enable_lora(2)
        head.lora_kernel_b.assign(normal(2, CLASSES))

    teacher = mlp(1)
    head = teacher.get_layer("head")
    return teacher, change


def quantised():
    teacher = mlp(1)
    return teacher, lambda: teacher.quantize("int4")


def setting():
    teacher = mlp(1, after=[rescaling := layers.Rescaling(1.0)])
    return teacher, lambda: setattr(rescaling, "scale", 5.0)


def outside_value():
    scale = [1.0]
    return mlp(1, after=[layers.Lambda(lambda z: scale[-1] * z)]), lambda: scale.append(5.0)


@pytest.mark.parametrize("cache", ["auto", False])
@pytest.mark.parametrize("case", [new_statistics, lora, quantised, setting, outside_value])
def test_a_teacher_that_is_edited_between_two_fits(case, cache):
    teacher, change = case()
    distiller = still(teacher, teacher_cache=cache)
    before = fit(distiller, X)["loss"]
    change()
    assert_close(fit(distiller, X)["loss"], [expected(distiller)])
    assert not np.allclose(before, expected(distiller), rtol=1e-3)


def test_new_words():
    distiller = still(text_model(1, 9), text_model(2, 9))
    fit(distiller, texts())
    distiller.teacher.layers[0].set_vocabulary(["d", "c", "bb", "a"])
    assert_close(fit(distiller, texts())["loss"], [expected(distiller, texts())])


def test_edited_preprocessing_counts_in_the_next_single_step():
    distiller = still(mlp(1), teacher_preprocessing=layers.Rescaling(1.0))
    distiller.train_on_batch(X)
    distiller.teacher_preprocessing.scale = 3.0
    loss = distiller.train_on_batch(X, return_dict=True)["loss"]
    assert_close(loss, oracle.soft_target(mlp(2)(X), mlp(1)(3 * X)).mean())


@pytest.mark.parametrize("case", [setting, outside_value])
@pytest.mark.parametrize("eager", [False, True])
def test_an_edit_in_mid_pass_stores_no_row_under_the_old_teacher(tmp_path, case, eager):
    teacher, change = case()
    distiller = still(teacher, teacher_cache=tmp_path, compile={"run_eagerly": eager})
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: change())
    fit(distiller, X, batch_size=12, callbacks=[hook])  # The last batch needs a new trace.
    later = still(case()[0], teacher_cache=tmp_path)
    assert_close(fit(later, X)["loss"], [expected(later)])
    assert later.teacher_cache.hits >= 12


def test_weights_that_the_data_changes_in_mid_pass_reach_no_folder(tmp_path):
    class Meddling(keras.utils.PyDataset):
        num_batches, armed = 200, False

        def __getitem__(self, index):
            if index == 199:
                distiller.teacher.set_weights(mlp(3).get_weights())
            return (normal(2, 6, seed=index),)

    distiller = still(mlp(1), teacher_cache=tmp_path)
    fit(distiller, Meddling())
    later, x = still(mlp(1), teacher_cache=tmp_path), normal(2, 6, seed=199)
    assert_close(fit(later, x)["loss"], [expected(later, x)])


def test_settings_count_without_another_compile():
    distiller = still(mlp(1))
    fit(distiller, X)
    distiller.distillation_losses[0].temperature = 2.0
    distiller.teacher_cache = False
    expected = oracle.soft_target(mlp(2)(X), mlp(1)(X), temperature=2).mean()
    assert_close(fit(distiller, X, epochs=2)["loss"], [expected] * 2)
    assert (distiller.teacher_cache.status, distiller.teacher_cache.hits) == ("turned off", 0)


def test_a_stock_teacher_that_stays_as_it_is_is_not_traced_again(monkeypatch):
    distiller = still(
        chain((6,), layers.Dense(4), layers.BatchNormalization(), layers.Dense(CLASSES))
    )
    fit(distiller, X, batch_size=8)
    monkeypatch.setattr(ModelProbe, "trace", None)
    history = fit(distiller, X, batch_size=8, epochs=2, validation_data=(X,))
    distiller.train_on_batch(X)
    assert_close(history["val_loss"], [expected(distiller)] * 2)


def test_another_thread_never_sees_the_teachers_precision_change():
    def ask():
        answers.append((teacher.get_layer("head").compute_dtype, teacher.layers[0](X).numpy()))

    def ask_meanwhile(z):
        (thread := threading.Thread(target=ask)).start()
        thread.join()
        own.append(z.dtype.name)
        return z

    answers, own = [], []
    teacher = mlp(1, after=[layers.Lambda(ask_meanwhile, output_shape=(CLASSES,))])
    logs_of(still(teacher, teacher_dtype="bfloat16"), X)
    assert "bfloat16" in own
    for dtype, hidden in answers:
        assert dtype == "float32"
        assert_close(hidden, mlp(1).layers[0](X), 0)


def test_tapping_a_layer_leaves_registries_of_classes_alone():
    registry = {}

    class Registering(type):
        def __init__(cls, name, *args):
            super().__init__(name, *args)
            registry["by metaclass", name] = cls

    class Base(layers.Dense, metaclass=Registering):
        def __init_subclass__(cls):
            registry["by hook", cls.__name__] = cls

    class Block(Base):
        pass

    before, teacher = dict(registry), chain((6,), Block(8, name="hidden"), layers.Dense(CLASSES))
    fit(compiled(teacher, mlp(2), kd.losses.Hint("hidden", "hidden")), X)
    assert registry == before
    assert type(teacher.layers[0]) is Block
