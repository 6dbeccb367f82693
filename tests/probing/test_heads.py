"""Heads and tasks: whatever a model ends in, the loss is that of its logits."""

import keras
import numpy as np
import oracle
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
    mlp,
    normal,
    seeded,
)
from keras import layers, ops

import keras_kd as kd

X, Y = normal(12, 6), integers(CLASSES, 12)

SOFTMAXES = {
    "activation": lambda: {"activation": "softmax"},
    "layer": lambda: {"after": [layers.Softmax()]},
    "tf.nn": lambda: {"after": [layers.Lambda(tf.nn.softmax)]},
    "reshaped and cast": lambda: {
        "after": [layers.Reshape((1, -1)), layers.Softmax(), layers.Flatten(dtype="float64")]
    },
    "by hand": lambda: {
        "after": [layers.Lambda(lambda z: ops.exp(z) / ops.sum(ops.exp(z), -1, keepdims=True))]
    },
    "in a tf.function": lambda: {"after": [layers.Lambda(tf.function(lambda z: tf.nn.softmax(z)))]},
    "log softmax": lambda: {"activation": "log_softmax"},
}
SIGMOIDS = {
    "activation": lambda: {"activation": "sigmoid"},
    "by hand": lambda: {"after": [layers.Lambda(lambda z: 1 / (1 + ops.exp(-z)))]},
    "none": dict,
}


@pytest.mark.parametrize("head", SOFTMAXES)
def test_a_softmax_changes_no_term_and_no_update(head):
    def train(head):
        distiller = compiled(mlp(1, **head()), mlp(2, **head()))
        return fit(distiller, X), distiller.get_weights()

    history, weights = train(SOFTMAXES[head])
    assert_close(history["loss"], [oracle.soft_target(mlp(2)(X), mlp(1)(X)).mean()])
    assert_close((history, weights), train(dict))


@pytest.mark.parametrize(
    ("head", "loss", "y"),
    [
        *(pytest.param(head, from_logits(), Y, id=name) for name, head in SOFTMAXES.items()),
        pytest.param(
            lambda: {"activation": "sigmoid", "after": [layers.Flatten(dtype="float64")]},
            keras.losses.BinaryCrossentropy(from_logits=True),
            integers(2, 12, CLASSES),
            id="sigmoid",
        ),
    ],
)
def test_a_label_loss_on_logits_gets_logits(head, loss, y):
    def train(head):
        distiller = compiled(mlp(1), mlp(2, **head()), loss=loss)
        return fit(distiller, X, y), distiller.get_weights()

    history, weights = train(head)
    assert_close(history["student_loss"], [loss(y, mlp(2)(X))])
    assert_close((history, weights), train(dict))


@pytest.mark.parametrize("loss", [kd.losses.SoftTarget, kd.losses.LogitMatching, kd.losses.Hint])
def test_a_student_equal_to_its_softmax_teacher_has_no_loss(loss):
    logs = logs_of(compiled(mlp(1, activation="softmax"), mlp(1), loss()), X)
    assert_close([logs["loss"], logs["agreement"]], [0, 1])


@pytest.mark.parametrize("head", ["activation", "reshaped and cast", "in a tf.function"])
def test_exact_zeros_stay_finite(head):
    teacher, student, logits = mlp(1, **SOFTMAXES[head]()), mlp(2, **SOFTMAXES[head]()), mlp(1)
    for model in teacher, logits:
        model.get_layer("head").kernel.assign(model.get_layer("head").kernel * 300)
    assert (teacher(X).numpy() == 0).any()
    history = fit(compiled(teacher, student), X)
    assert_close(history["loss"], [oracle.soft_target(mlp(2)(X), logits(X)).mean()], 1e-4)
    assert all(np.isfinite(w).all() for w in student.get_weights())


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("head", SIGMOIDS)
def test_sigmoid_heads_get_the_bernoulli_kl(head, labels):
    teacher, student = (mlp(seed, classes=labels, **SIGMOIDS[head]()) for seed in (1, 2))
    loss = keras.losses.BinaryCrossentropy(from_logits=head == "none")
    logs = logs_of(compiled(teacher, student, loss=loss), X, integers(2, 12, labels))
    v, z = (mlp(seed, classes=labels)(X).numpy() for seed in (1, 2))
    assert_close(logs["soft_target"], oracle.bernoulli_soft_target(z, v).mean())
    assert_close(logs["agreement"], np.mean((v > 0) == (z > 0)))


@pytest.mark.parametrize(
    ("activation", "head", "formula"),
    [
        ("sigmoid", None, oracle.bernoulli_soft_target),
        (None, "sigmoid", oracle.bernoulli_soft_target),
        ("sigmoid", "softmax", oracle.soft_target),
    ],
)
def test_without_labels_the_head_or_the_override_decides(activation, head, formula):
    distiller = compiled(mlp(1, activation=activation), mlp(2), kd.losses.SoftTarget(head=head))
    assert_close(logs_of(distiller, X)["loss"], formula(mlp(2)(X), mlp(1)(X)).mean())


@pytest.mark.parametrize("squeezed", [False, True])
def test_one_unit_is_read_as_two_classes(squeezed):
    after = [layers.Reshape(())] if squeezed else []
    teacher = mlp(1, classes=1, activation="sigmoid", after=after)
    logs = logs_of(compiled(teacher, mlp(2, classes=2, activation="softmax")), X)
    v, z = np.pad(mlp(1, classes=1)(X), [(0, 0), (1, 0)]), mlp(2, classes=2)(X).numpy()
    assert_close(logs["loss"], oracle.soft_target(z, v).mean())
    assert_close(logs["agreement"], np.mean(v.argmax(-1) == z.argmax(-1)))


@pytest.mark.parametrize("classes", [1, CLASSES])
@pytest.mark.parametrize("positions", [(3,), (3, 2)])
def test_tiling_over_positions_changes_nothing(positions, classes):
    def logs(x):
        return logs_of(compiled(*(mlp(s, classes=classes, shape=x.shape[1:]) for s in (1, 2))), x)

    tiled = np.broadcast_to(X.reshape(12, *[1] * len(positions), 6), (12, *positions, 6))
    assert_close(logs(tiled.copy()), logs(X))


@pytest.mark.parametrize("stated_by", ["convolution", "softmax", "loss"])
def test_classes_on_the_first_axis(stated_by):
    def model(seed, *after):
        if stated_by == "convolution":
            return chain(
                (3, 4, 4), layers.Conv2D(CLASSES, 1, data_format="channels_first"), seed=seed
            )
        return chain((3, 4, 4), layers.Dense(CLASSES), layers.Permute((3, 1, 2)), *after, seed=seed)

    x = normal(6, 3, 4, 4)
    teacher = model(1, *[layers.Softmax(axis=1)] * (stated_by == "softmax"))
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, axis=1)
    distiller = compiled(teacher, model(2), loss=loss if stated_by == "loss" else None)
    v, z = (np.moveaxis(model(seed)(x), 1, -1) for seed in (1, 2))
    logs = logs_of(distiller, x, ops.softmax(teacher(x), axis=1))
    assert_close(logs["soft_target"], oracle.soft_target(z, v).mean())


@pytest.mark.parametrize("shape", [(12,), (12, 1)])
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_regression_distils_the_outputs_as_they_are(shape, activation):
    teacher, student = mlp(1, classes=1, activation=activation), mlp(2, classes=1)
    y = normal(*shape)
    logs = logs_of(compiled(teacher, student, kd.losses.Hint(), "mse"), X, y)
    term, error = (
        np.mean((student(X) - teacher(X)) ** 2),
        np.mean((student(X) - y.reshape(-1, 1)) ** 2),
    )
    assert_close(logs, {"hint": term, "student_loss": error, "loss": 0.1 * error + 0.9 * term})


def two_headed(seed, as_dict, prefix=""):
    a, b = keras.Input((6,), name="a"), keras.Input((6,), name="b")
    hidden = layers.Dense(8, "tanh", name="hidden")(a + 2 * b)
    kind = layers.Dense(CLASSES, name=f"{prefix}kind")(hidden)
    size = layers.Dense(1, name=f"{prefix}size")(hidden)
    if as_dict:
        return seeded(keras.Model({"a": a, "b": b}, {"k": kind, "s": size}), seed)
    return seeded(keras.Model([a, b], [kind, size]), seed)


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_loss_names_the_output_that_it_distils(as_dict):
    kind, size = ("k", "s") if as_dict else ("kind", "size")
    teacher, student = two_headed(1, as_dict), two_headed(2, as_dict)
    x = {"a": X, "b": X[::-1]}
    y, weights = (
        {kind: Y, size: normal(12, 1)},
        {kind: normal(12) ** 2, size: normal(12, seed=1) ** 2},
    )
    if not as_dict:
        x, y, weights = (list(part.values()) for part in (x, y, weights))
    labels = {"loss": {kind: from_logits(), size: "mse"}, "loss_weights": {kind: 1.0, size: 0.5}}
    distiller = kd.Distiller(
        teacher, student, [kd.losses.SoftTarget(output=kind), kd.losses.Hint(size, size)]
    )
    for model in distiller, student:
        model.compile(**labels, metrics={kind: "accuracy"})
    logs, plain = (logs_of(model, x, y, sample_weight=weights) for model in (distiller, student))

    v, z, w = (keras.tree.flatten(part) for part in (teacher(x), student(x), weights))
    assert_close(logs["soft_target"], np.mean(w[0] * oracle.soft_target(z[0], v[0])))
    assert_close(logs["hint"], np.mean(w[1] * oracle.hint(z[1], v[1])))
    assert_close(logs["student_loss"], plain.pop("loss"))
    assert_close({key: logs[key] for key in plain}, plain)


def test_by_default_every_output_is_distilled():
    teacher, student, x = two_headed(1, False, "teacher_"), two_headed(2, False), [X, X]
    (v0, v1), (z0, z1) = teacher(x), student(x)
    expected = oracle.soft_target(z0, v0) + oracle.bernoulli_soft_target(z1, v1)
    assert_close(logs_of(compiled(teacher, student), x)["loss"], expected.mean())


def test_a_teacher_with_more_outputs_than_the_student():
    teacher, student = two_headed(1, False), mlp(2)
    both = {"teacher_preprocessing": lambda x: [x, x]}
    with pytest.raises(ValueError, match=r"teacher has \['kind', 'size'\].*output="):
        fit(compiled(teacher, student, **both), X)
    logs = logs_of(compiled(teacher, student, kd.losses.SoftTarget(output=(0, None)), **both), X)
    assert_close(logs["loss"], oracle.soft_target(student(X), teacher([X, X])[0]).mean())


def test_a_preprocessor_that_an_ordinary_model_calls_itself_runs_once():
    rescale = layers.Rescaling(3.0)
    teacher = keras.Sequential([keras.Input((6,)), rescale, mlp(1)])
    teacher.preprocessor = rescale
    expected = oracle.soft_target(mlp(2)(X), mlp(1)(3 * X)).mean()
    assert_close(logs_of(compiled(teacher, mlp(2)), X)["loss"], expected)
