"""The step, the loss formula and the logs."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    cnn,
    compiled,
    feature,
    fit,
    from_logits,
    integers,
    logs_of,
    mixed_losses,
    mlp,
    normal,
)
from keras import layers
from scipy.special import softmax

import keras_kd as kd

X, IMAGES, Y = normal(20, 6), normal(20, 8, 8, 3), integers(CLASSES, 20)
MODES = [{}, {"run_eagerly": True}, {"jit_compile": True}, {"steps_per_execution": 3}]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_one_sgd_step_is_the_hand_derived_update(mode):
    teacher, student = mlp(1), chain((6,), layers.Dense(CLASSES), seed=2)
    kernel, bias = map(oracle.f64, student.get_weights())
    v, z = oracle.f64(teacher(X)), X @ kernel + bias
    loss = kd.losses.SoftTarget(3.0, weight=2.0)
    distiller = compiled(
        teacher, student, loss, from_logits(), compile=mode, student_loss_weight=0.3
    )
    history = fit(distiller, X, Y, batch_size=20)

    from_labels = softmax(z, -1) - np.eye(CLASSES)[Y]
    from_teacher = 3 * (softmax(z / 3, -1) - softmax(v / 3, -1))
    gradient = (0.3 * from_labels + 0.7 * 2 * from_teacher) / 20
    assert_close(
        student.get_weights(), [kernel - 0.1 * X.T @ gradient, bias - 0.1 * gradient.sum(0)]
    )
    label_loss, term = oracle.cross_entropy(z, Y).mean(), oracle.soft_target(z, v, 3).mean()
    expected = {
        "loss": [0.3 * label_loss + 0.7 * 2 * term],
        "student_loss": [label_loss],
        "soft_target": [term],
        "agreement": [np.mean(z.argmax(-1) == v.argmax(-1))],
    }
    assert_close(history, expected)


@pytest.mark.parametrize("mode", MODES[1:3], ids=str)
def test_several_losses_train_alike_in_every_mode(mode):
    def train(mode):
        keras.utils.set_random_seed(0)
        models = cnn(1, 6, norm="plain"), cnn(2, norm="plain")
        distiller = compiled(*models, mixed_losses(), from_logits(), compile=mode)
        return fit(distiller, IMAGES, Y, batch_size=10, epochs=2), distiller.get_weights()

    assert_close(train(mode), train({}), 2e-4)


@pytest.mark.parametrize("teacher", [True, False])
def test_labels_alone_train_as_plain_keras(teacher):
    plain, student = (mlp(2, kernel_regularizer="l2", activity_regularizer="l1") for _ in "ab")
    weights = normal(20) ** 2
    plain.compile(keras.optimizers.Adam(0.01), from_logits(), weighted_metrics=["accuracy"])
    distiller = compiled(
        *((mlp(1), student, None) if teacher else (None, student, [])),
        from_logits(),
        keras.optimizers.Adam(0.01),
        {"weighted_metrics": ["accuracy"]},
        student_loss_weight=1.0,
    )
    expected, history = (
        fit(model, X, Y, sample_weight=weights, batch_size=8, epochs=2)
        for model in (plain, distiller)
    )
    assert_close({key: history[key] for key in expected}, expected)
    assert_close(student.get_weights(), plain.get_weights())


class Counter(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.rows = 0

    def call(self, x):
        def count(rows):
            self.rows += int(rows)

        tf.numpy_function(count, [tf.shape(x)[0]], [])
        return x


def test_a_step_runs_each_model_once():
    counters = Counter(), Counter()
    teacher, student = (chain((8, 8, 3), x, cnn(seed)) for seed, x in enumerate(counters))
    fit(
        compiled(teacher, student, mixed_losses(), from_logits()), IMAGES, Y, batch_size=8, epochs=2
    )
    assert [counter.rows for counter in counters] == [40, 40]


def test_batch_norm_moves_once_and_all_terms_see_one_dropout_mask():
    norm = layers.BatchNormalization(momentum=0.5)
    student = chain((6,), norm, layers.Dropout(0.5, name="drop"), layers.Identity())
    before = norm.moving_mean.numpy()
    losses = [kd.losses.Hint(None, "drop", name="inner"), kd.losses.Hint(name="outer")]
    history = fit(compiled(mlp(1, classes=6), student, losses), X, batch_size=20)
    assert_close(norm.moving_mean.numpy(), (before + X.mean(0)) / 2)
    assert history["inner"] == history["outer"]


def test_the_teacher_is_never_changed():
    inputs = keras.Input((6,))
    x = layers.BatchNormalization()(layers.Dense(8, trainable=False)(inputs))
    x = layers.BatchNormalization()(layers.Dropout(0.5)(x), training=True)
    x = chain((8,), layers.Dense(8), layers.BatchNormalization())(x, training=True)
    teacher = keras.Model(inputs, layers.Dense(CLASSES)(x))

    def state():
        flags = [(x.trainable, type(x), x.dtype_policy.name) for x in (teacher, *teacher.layers)]
        return flags, [w.tobytes() for w in teacher.get_weights()]

    before, distiller = state(), compiled(teacher, mlp(2), teacher_dtype="bfloat16")
    fit(distiller, X, batch_size=8, epochs=2)
    assert state() == before
    assert list(map(id, distiller.weights)) == list(map(id, distiller.student.weights))


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


def test_the_students_regularisers_count_in_full_and_the_teachers_not_at_all():
    teacher, student = (mlp(seed, kernel_regularizer="l2", after=[Penalty()]) for seed in (1, 2))
    logs = logs_of(compiled(teacher, student, loss=from_logits()), X, Y, batch_size=8)
    penalty = 0.01 * np.sum(student.get_weights()[0] ** 2) + np.mean(student(X) ** 2)
    assert_close(logs["loss"], 0.1 * logs["student_loss"] + 0.9 * logs["soft_target"] + penalty)


@pytest.mark.filterwarnings("error:Gradients do not exist")
def test_feature_losses_alone_leave_the_later_layers_as_they_are():
    later = [layers.Dense(4, kernel_regularizer="l2"), layers.BatchNormalization()]
    student = chain((6,), layers.Dense(4, name="hidden"), *later)
    before = student.get_weights()
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.1)
    fit(compiled(mlp(1), student, kd.losses.Hint("hidden", "hidden"), optimizer=optimizer), X)
    moved = [not np.array_equal(a, b) for a, b in zip(before, student.get_weights(), strict=True)]
    assert moved == [True, True] + [False] * 6


def test_adapters_are_trained_and_each_term_is_logged_under_its_own_name():
    teacher, student = mlp(1), mlp(2, width=3)
    hints = [kd.losses.Hint("hidden", "hidden"), kd.losses.Hint(distance="cosine")]
    distiller = compiled(teacher, student, hints)
    logs, adapter = logs_of(distiller, X), hints[0].get_weights()
    hidden = [feature(model, "hidden", X) for model in (student, teacher)]
    assert_close(logs["hint"], oracle.hint(*hidden, adapter).mean())
    assert_close(logs["hint_1"], oracle.hint(student(X), teacher(X), (), "cosine").mean())
    fit(distiller, X)
    assert not np.allclose(hints[0].get_weights()[0], adapter[0])


def test_logs_do_not_depend_on_the_batch_size():
    distiller = compiled(
        cnn(1), cnn(2), mixed_losses(), from_logits(), compile={"metrics": ["acc"]}
    )
    assert_close(*(logs_of(distiller, IMAGES, Y, batch_size=size) for size in (3, 10)))


def test_a_users_loss_takes_a_few_lines():
    class MeanGap(kd.losses.DistillationLoss):
        def summarize(self, teacher):
            return keras.ops.mean(teacher, axis=-1)

        def call(self, student, summary):
            return keras.ops.abs(keras.ops.mean(student, axis=-1) - summary)

    teacher, student = mlp(1), mlp(2, width=3)
    logs = logs_of(compiled(teacher, student, MeanGap("hidden", "hidden")), X)
    means = [feature(model, "hidden", X).mean(-1) for model in (teacher, student)]
    assert_close(logs["mean_gap"], np.abs(means[0] - means[1]).mean())


def test_calling_and_predicting_use_the_users_student():
    student = mlp(2)
    distiller = compiled(mlp(1), student, student_preprocessing=lambda x: 2 * x)
    assert distiller.student is student
    assert_close([distiller(X), distiller.predict(X, verbose=0)], [student(2 * X)] * 2)


def test_each_model_gets_its_own_preprocessing():
    teacher, student = cnn(1), mlp(2)
    small = normal(20, 4, 4, 3)
    distiller = compiled(
        teacher,
        student,
        teacher_preprocessing=lambda x: tf.image.resize(x["image"], (8, 8)) / 2,
        student_preprocessing=layers.Lambda(lambda x: x["row"]),
    )
    expected = oracle.soft_target(student(X), teacher(tf.image.resize(small, (8, 8)) / 2))
    assert_close(logs_of(distiller, {"image": small, "row": X})["loss"], expected.mean())


def test_schedules_set_alpha_the_weight_and_the_temperature():
    def ramp(start, end):
        return keras.optimizers.schedules.PolynomialDecay(start, 2, end)

    teacher, student = mlp(1), mlp(2)
    loss = kd.losses.SoftTarget(ramp(5.0, 1.0), weight=ramp(0.0, 2.0))
    frozen = keras.optimizers.SGD(0.0)
    distiller = compiled(
        teacher, student, loss, from_logits(), frozen, student_loss_weight=ramp(1, 0)
    )
    label_loss = oracle.cross_entropy(student(X), Y).mean()
    expected = [
        alpha * label_loss
        + (1 - alpha) * weight * oracle.soft_target(student(X), teacher(X), t).mean()
        for alpha, weight, t in [(1, 0, 5), (0.5, 1, 3), (0, 2, 1)]
    ]
    assert_close(fit(distiller, X, Y, epochs=3)["loss"], expected)


def test_compiling_again_starts_a_new_stage():
    distiller = compiled(mlp(1), mlp(2), loss=from_logits(), compile={"metrics": ["accuracy"]})
    fit(distiller, X, Y)
    distiller.compile("sgd")
    history = fit(distiller, X)
    assert set(history) == {"loss", "soft_target", "agreement"}
    assert history["loss"] == history["soft_target"]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_terms_are_float32_under_mixed_precision(policy):
    teacher = mlp(1)
    stack = [layers.Dense(8, "tanh", dtype=policy), layers.Dense(CLASSES, dtype=policy)]
    logits = chain((6,), *stack, seed=1)
    logits.weights[-1].assign_add([0.1, 0, 0, 0, 0])
    student = keras.Sequential([logits, layers.Softmax(dtype=policy)])
    expected = oracle.soft_target(tf.cast(logits(X), "float32"), teacher(X)).mean()
    assert logs_of(compiled(teacher, student), X)["loss"] == pytest.approx(expected, rel=0.05)


def test_loss_scaling_follows_the_student_and_leaves_the_step_alone():
    def step(scaled):
        student = mlp(2, dtype="mixed_float16")
        distiller = compiled(mlp(1), student, compile={"auto_scale_loss": scaled})
        assert isinstance(distiller.optimizer, keras.optimizers.LossScaleOptimizer) == scaled
        fit(distiller, X)
        return student.get_weights()

    assert_close(step(True), step(False), 1e-4)
    assert not np.allclose(step(True)[0], mlp(2).get_weights()[0], atol=1e-3)


def test_the_steps_can_be_called_directly_and_overridden():
    class Doubling(kd.Distiller):
        def train_step(self, data):
            return super().train_step((2 * data[0],))

    reference, direct, by_batch = (compiled(mlp(1), mlp(2)) for _ in "abc")
    subclass = Doubling(mlp(1), mlp(2), kd.losses.SoftTarget())
    subclass.compile(keras.optimizers.SGD(0.1))
    fit(reference, 2 * X, epochs=2)
    fit(subclass, X, epochs=2)
    direct.train_step((2 * X,))
    tf.function(direct.train_step)((2 * X,))
    for _ in range(2):
        by_batch.train_on_batch(2 * X)
    for other in direct, subclass, by_batch:
        assert_close(other.get_weights(), reference.get_weights())


def test_a_sweep_of_distillers_gets_no_warning_of_retracing(caplog):
    for seed in range(6):
        compiled(mlp(1), mlp(seed + 2)).test_on_batch(normal(4, 6))
    assert "retracing" not in caplog.text
    for _ in range(6):  # The log does get the warning where it is earned.
        tf.function(lambda: tf.zeros(()))()
    assert "retracing" in caplog.text


def test_it_is_one_class_that_adds_no_internal_name_to_keras():
    assert kd.Distiller.__bases__ == (keras.Model,)
    distiller, plain = compiled(mlp(1), mlp(2)), keras.Sequential([keras.Input((6,)), mlp(2)])
    plain.compile("sgd", "mse")
    fit(distiller, X), fit(plain, X, normal(20, CLASSES))
    added = {name for name in set(dir(distiller)) - set(dir(plain)) if not name.startswith("_")}
    settings = distiller.get_config().keys() - {"name", "trainable"}
    assert added == {*settings, "output_names", "save_assets", "transform_batch"}


def test_a_subclass_may_name_its_own_methods_freely():
    names = ["prepare", "plan", "with_targets", "fetch_targets", "before_update", "needs_labels"]
    subclass = type("Mine", (kd.Distiller,), dict.fromkeys(names, lambda self: None))
    distiller = subclass(mlp(1), mlp(2), kd.losses.SoftTarget())
    distiller.compile(keras.optimizers.SGD(0.1))
    assert_close(fit(distiller, X, epochs=2), fit(compiled(mlp(1), mlp(2)), X, epochs=2))
