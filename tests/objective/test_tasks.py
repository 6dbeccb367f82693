"""What an output holds follows from evidence, and the default loss from that."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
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
from scipy.special import softmax

import keras_kd as kd

X, Y = normal(12, 6), integers(CLASSES, 12)
BINARY = keras.losses.BinaryCrossentropy(from_logits=True)


def default(teacher, student, loss=None, **options):
    distiller = kd.Distiller(teacher, student, **options)
    distiller.compile(keras.optimizers.SGD(0.0), loss)
    return distiller


def squared_error(teacher, student):
    return np.mean((oracle.f64(teacher(X)) - student(X)) ** 2)


@pytest.mark.parametrize(
    "loss", [None, "mse", lambda y, z: ops.abs(y - z)], ids=["none", "regression", "user's"]
)
def test_without_evidence_of_classes_the_outputs_are_matched_as_they_are(loss):
    logs = logs_of(default(mlp(1), mlp(2), loss), X, normal(12, CLASSES) if loss else None)
    assert logs.keys() - {"student_loss"} == {"loss", "hint"}
    assert_close(logs["hint"], squared_error(mlp(1), mlp(2)))


@pytest.mark.parametrize("role", ["teacher", "student"])
@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (from_logits(), oracle.blend),
        (BINARY, lambda *logits: oracle.bernoulli_soft_target(*logits) / 4),
    ],
    ids=["softmax", "sigmoid"],
)
def test_a_loss_compiled_into_either_model_is_evidence(role, loss, formula):
    models = {"teacher": mlp(1), "student": mlp(2)}
    models[role].compile(loss=loss)
    logs = logs_of(default(**models), X)
    assert_close(logs["blend"], formula(mlp(2)(X), mlp(1)(X)).mean())
    assert "agreement" in logs


def test_each_output_gets_the_loss_of_its_own_task(capsys):
    def detector(seed):
        inputs = keras.Input((6,))
        heads = {"class": "softmax", "box": None, "depth": None}
        outputs = {key: layers.Dense(4, head)(inputs) for key, head in heads.items()}
        return seeded(keras.Model(inputs, outputs), seed)

    distiller, theirs, ours = default(detector(1), detector(2)), detector(1)(X), detector(2)(X)
    blend = oracle.blend(np.log(ours["class"]), np.log(theirs["class"])).mean()
    hint = sum(np.mean((ours[key] - theirs[key]) ** 2) for key in ("box", "depth"))
    logs = logs_of(distiller, X)
    assert_close([logs["blend"], logs["hint"], logs["loss"]], [blend, hint, blend + hint])
    distiller.summary()
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["hint", "box"] in rows and ["blend", "class"] in rows


def test_the_default_is_still_the_default_after_loading(tmp_path):
    default(mlp(1), mlp(2)).save(tmp_path / "run.keras")
    logs = logs_of(keras.saving.load_model(tmp_path / "run.keras"), X)
    assert_close(logs["hint"], squared_error(mlp(1), mlp(2)))


def test_a_loss_that_is_named_keeps_its_formula():
    logs = logs_of(compiled(mlp(1), mlp(2), kd.losses.Blend()), X)
    assert_close(logs["blend"], oracle.blend(mlp(2)(X), mlp(1)(X)).mean())


@pytest.mark.parametrize("bias", [0.0, 0.2, 0.5])
def test_the_values_of_a_new_student_are_no_evidence(bias):
    head = layers.Dense(CLASSES, None, True, "zeros", keras.initializers.Constant(bias))
    student = keras.Sequential([keras.Input((6,)), head, layers.Lambda(lambda z: 1.0 * z + 0.0)])
    logs = logs_of(compiled(mlp(1, activation="sigmoid"), student), X)
    assert_close(logs["loss"], oracle.bernoulli_soft_target(student(X), mlp(1)(X)).mean())


def stored_teacher(probabilities, **options):
    teacher = keras.Sequential([keras.Input((CLASSES,)), layers.Identity()])
    parts = {"teacher_preprocessing": lambda b: b["p"], "student_preprocessing": lambda b: b["x"]}
    distiller = compiled(teacher, mlp(2), optimizer=keras.optimizers.SGD(0.0), **parts, **options)
    return distiller, {"x": X, "p": probabilities}


@pytest.mark.parametrize(
    "spoil",
    [lambda p: p.astype("float16"), lambda p: p.round(2), lambda p: np.where(p > 0.1, p, 0)],
    ids=["float16", "two digits", "cut"],
)
def test_probabilities_that_were_rounded_or_cut(spoil):
    stored = spoil(softmax(normal(12, CLASSES), axis=-1))
    logits = np.log(np.maximum(oracle.f64(stored), np.finfo("float32").tiny))
    expected = oracle.soft_target(mlp(2)(X), logits).mean()
    assert_close(logs_of(*stored_teacher(stored))["loss"], expected, 1e-4)


def test_a_later_batch_that_holds_no_probabilities_raises():
    stored = np.concatenate([softmax(normal(6, CLASSES), axis=-1), 3 * normal(6, CLASSES)])
    with pytest.raises(ValueError, match=r"The teacher gives.*no probabilities"):
        fit(*stored_teacher(stored), batch_size=6)


def test_a_sigmoid_inside_a_saved_model(tmp_path):
    mlp(1, activation="sigmoid").export(tmp_path, verbose=False)
    inputs = keras.Input((6,))
    teacher = keras.Model(inputs, layers.TFSMLayer(tmp_path)(inputs))
    expected = oracle.bernoulli_soft_target(mlp(2)(X), mlp(1)(X)).mean() / 4
    assert_close(logs_of(default(teacher, mlp(2)), X)["blend"], expected)


class Doubled(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        if self.defers:
            return 2 * super().compute_loss(x, y, y_pred, sample_weight, training)
        return 2 * from_logits()(y, y_pred, sample_weight)


@pytest.mark.parametrize("defers", [False, True], ids=["its own", "around the compiled one"])
def test_a_students_own_compute_loss_is_the_label_loss(defers):
    student = Doubled([keras.Input((6,)), mlp(2, kernel_regularizer="l2")])
    student.defers = defers
    distiller = compiled(mlp(1), student, loss=from_logits() if defers else None)
    label_loss = 2 * oracle.cross_entropy(student(X), Y).mean()
    term = oracle.soft_target(student(X), mlp(1)(X)).mean()
    penalty = 0.01 * np.sum(student.get_weights()[0] ** 2)
    logs = logs_of(distiller, X, Y, batch_size=5)
    assert_close(logs["student_loss"], label_loss)
    assert_close(logs["loss"], 0.1 * label_loss + 0.9 * term + penalty)
    if not defers:
        assert_close(logs_of(distiller, X)["loss"], term + penalty)


class TwoFaced(keras.Model):
    def __init__(self, in_training, in_inference):
        super().__init__()
        self.body, self.ends = mlp(2), (in_inference, in_training)

    def call(self, x, training=False):
        return self.ends[bool(training)](self.body(x))


def test_a_softmax_that_only_inference_applies_is_undone():
    logs = logs_of(compiled(mlp(1), TwoFaced(lambda z: z, ops.softmax), loss=from_logits()), X, Y)
    assert_close(logs, logs_of(compiled(mlp(1), mlp(2), loss=from_logits()), X, Y))


@pytest.mark.parametrize(
    "ends",
    [(lambda z: [z, 2 * z], lambda z: z), (lambda z: z, lambda z: ops.argmax(z, -1))],
    ids=["auxiliary head", "argmax"],
)
def test_other_outputs_in_inference_are_refused_before_the_first_step(ends):
    distiller = compiled(mlp(1), TwoFaced(*ends), kd.losses.SoftTarget(output=0))
    with pytest.raises(ValueError, match="same outputs in training and in inference"):
        fit(distiller, X, validation_data=(X,))
    assert_close(distiller.student.get_weights(), mlp(2).get_weights(), 0)
    assert np.isfinite(fit(distiller, X)["loss"]).all()


def test_a_teacher_with_more_classes():
    teacher, classes = mlp(1, classes=9, activation="softmax"), [7, 0, 3, 8, 2]
    with pytest.raises(ValueError, match=r"classes=\["):
        fit(default(teacher, mlp(2)), X)
    logits = mlp(1, classes=9)(X).numpy()[:, classes]
    logs = logs_of(compiled(teacher, mlp(2), kd.losses.Blend(classes=classes)), X)
    assert_close(logs["blend"], oracle.blend(mlp(2)(X), logits).mean())
    assert_close(logs["agreement"], np.mean(logits.argmax(-1) == np.argmax(mlp(2)(X), -1)))


def test_a_second_fit_without_labels_is_refused():
    distiller = compiled(mlp(1), mlp(2), loss=from_logits())
    fit(distiller, X, Y)
    with pytest.raises(ValueError, match="the data has no labels"):
        fit(distiller, tf.data.Dataset.from_tensors(X))


def test_the_output_of_a_subclassed_model_has_a_name_in_messages():
    student = TwoFaced(lambda z: z, lambda z: z)
    with pytest.raises(ValueError, match="output 'output' gives logits"):
        fit(compiled(mlp(1), student, loss="sparse_categorical_crossentropy"), X, Y)
