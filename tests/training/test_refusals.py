"""What cannot work is refused, by name, before any weight moves."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    cnn,
    compiled,
    fit,
    from_logits,
    integers,
    mlp,
    normal,
)
from keras import layers

import keras_kd as kd

X, Y = normal(12, 6), integers(CLASSES, 12)


def old_model():
    return type("Functional", (), {"__module__": "tf_keras.src.engine.functional"})()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"teacher": None}, "`teacher` must be a `keras.Model`"),
        (lambda: {"student": layers.Dense(2)}, "`student` must be a `keras.Model`"),
        (lambda: {"teacher": old_model()}, "of Keras 3.*write a function.*Received: Functional"),
        (lambda: dict.fromkeys(["teacher", "student"], mlp(1)), "are the same model"),
        (lambda: {"distillation_losses": "kl"}, "must be a loss from `kd.losses`.*'kl'"),
        (lambda: {"distillation_losses": []}, "must be a loss from `kd.losses`"),
        (lambda: {"distillation_losses": kd.losses.Hint}, "must be a loss from `kd.losses`"),
        (lambda: {"distillation_losses": [kd.losses.Hint()] * 2}, "one loss object twice"),
        (lambda: {"distillation_losses": kd.losses.Hint(name="loss")}, "would be called 'loss'"),
        (lambda: {"student_loss_weight": 1.5}, "from 0 to 1.*student_loss_weight=1.5"),
        (lambda: {"teacher_preprocessing": 255}, "`teacher_preprocessing` must be a function"),
        (lambda: {"teacher_cache": 3}, '`teacher_cache` must be "auto".*teacher_cache=3'),
        (lambda: {"teacher_dtype": "int4"}, "`teacher_dtype` must be one of.*'int4'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kd.Distiller(**{"teacher": mlp(1), "student": mlp(2), **arguments()})


def test_another_back_end(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match=r"KERAS_BACKEND=tensorflow.*'jax'"):
        kd.Distiller(mlp(1), mlp(2))


def test_a_shared_layer_is_refused_unless_it_is_frozen():
    shared = layers.Dense(4, name="backbone")
    teacher, student = (chain((6,), shared, layers.Dense(CLASSES), seed=seed) for seed in (1, 2))
    with pytest.raises(ValueError, match="share the trainable layer 'backbone'"):
        kd.Distiller(teacher, student)
    shared.trainable, before = False, teacher.get_weights()
    distiller = compiled(teacher, student)
    first, second = fit(distiller, X, epochs=2)["loss"]
    assert second < first
    assert_close(teacher.get_weights(), before, 0)
    shared.trainable = True
    distiller.compile("sgd")
    with pytest.raises(ValueError, match="share the trainable layer 'backbone'"):
        fit(distiller, X)


class Reduced(kd.losses.DistillationLoss):
    def call(self, student, summary):
        return keras.ops.mean(student - summary)


def frozen(model):
    model.trainable = False
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"student": mlp(2, classes=4)}, r"teacher \(None, 5\), student \(None, 4\)"),
        (lambda: {"student": mlp(2, classes=1)}, r"teacher \(None, 5\), student \(None, 1\)"),
        (lambda: {"loss": "sparse_categorical_crossentropy"}, "`from_logits=True`"),
        (lambda: {"teacher": mlp(1, activation="sigmoid")}, "ends in a sigmoid.*`head=`"),
        (lambda: {"teacher": cnn(1)}, "pass `teacher_preprocessing`"),
        (lambda: {"student": frozen(mlp(2))}, "no trainable weight"),
        (lambda: {"losses": Reduced()}, "one value for each example or position"),
        (lambda: {"teacher": None, "losses": [], "loss": None}, "needs a `loss`"),
        (
            lambda: {"losses": kd.losses.Hint(name="acc"), "compile": {"metrics": ["acc"]}},
            "would be called 'acc'",
        ),
    ],
)
def test_bad_set_ups(changes, message):
    distiller = compiled(
        **{"teacher": mlp(1), "student": mlp(2), "loss": from_logits(), **changes()}
    )
    before = distiller.student.get_weights()
    with pytest.raises(ValueError, match=message):
        fit(distiller, X, Y)
    assert_close(distiller.student.get_weights(), before, 0)


@pytest.mark.parametrize(("loss", "name"), [("mse", "mse"), (keras.losses.Huber(), "huber_loss")])
def test_soft_targets_for_a_regression(loss, name):
    with pytest.raises(ValueError, match=rf"regression loss '{name}'.*Hint\(\)"):
        fit(compiled(mlp(1, classes=1), mlp(2, classes=1), loss=loss), X, normal(12))


@pytest.mark.parametrize(
    "data",
    [
        lambda: {"x": X},
        lambda: {"x": X, "y": Y, "validation_data": X},
        lambda: {"x": X, "y": Y, "validation_data": tf.data.Dataset.from_tensors(X)},
    ],
)
def test_a_label_loss_without_labels(data):
    distiller = compiled(mlp(1), mlp(2), loss=from_logits())
    with pytest.raises(ValueError, match="has no labels"):
        fit(distiller, **data())
    assert distiller.optimizer.iterations == 0


def test_a_students_own_train_step_is_not_dropped_in_silence():
    class Custom(keras.Sequential):
        def train_step(self, data):
            return {}

    with pytest.warns(UserWarning, match="own `train_step` is not used"):
        kd.Distiller(mlp(1), Custom([layers.Dense(CLASSES)]))


class TestATeacherNearChance:
    x = normal(640, 6)
    y = mlp(1)(x).numpy().argmax(-1)

    @pytest.mark.filterwarnings("error:The teacher scores near chance")
    @pytest.mark.parametrize("teacher", ["untrained", "on the wrong scale"])
    def test_is_reported_within_the_first_epoch(self, teacher):
        scale = {"teacher_preprocessing": lambda x: x / 255} if teacher != "untrained" else {}
        model = mlp(1) if scale else keras.models.clone_model(mlp(1))
        distiller = compiled(model, mlp(2), loss=from_logits(), **scale)
        with pytest.raises(UserWarning, match=r"near chance.*teacher_preprocessing"):
            fit(distiller, self.x, self.y)
        assert distiller.optimizer.iterations < 10

    @pytest.mark.filterwarnings("error:The teacher scores near chance")
    @pytest.mark.parametrize("labels", ["shuffled", "sorted", "one-hot"])
    def test_but_a_good_one_is_not(self, labels):
        order = np.argsort(self.y) if labels == "sorted" else np.arange(640)
        y = np.eye(CLASSES)[self.y] if labels == "one-hot" else self.y
        assert fit(compiled(mlp(1), mlp(2)), self.x[order], y[order])["agreement"][0] > 0
