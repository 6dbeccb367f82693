"""What is particular to single losses, and their arguments."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import assert_close, features, normal, value_and_gradients

from keras_kd.losses import (
    FSP,
    MMD,
    ChannelWise,
    Decoupled,
    DistillationLoss,
    Hint,
    LogitMatching,
    Review,
    SoftTarget,
)


def test_soft_targets_meet_logit_matching_as_the_temperature_grows():
    student, teacher = features((10,), 1), features((10,), 2)
    limit = LogitMatching()(student, teacher)
    gaps = [np.abs(SoftTarget(t)(student, teacher) / limit - 1).max() for t in (1, 10, 100)]
    assert gaps == sorted(gaps, reverse=True)
    assert gaps[-1] < 0.01


@pytest.mark.parametrize(("size", "temperature"), [(100, 1.0), (1e4, 4.0), (3, 0.05)])
def test_soft_targets_are_exact_at_extreme_logits(size, temperature):
    student = tf.constant([[size, -size, 0.0]])
    values, (gradient,) = value_and_gradients(SoftTarget(temperature), student, -student)
    assert_close(values, np.array([2 * size * temperature]))
    assert_close(gradient, temperature * np.array([[1.0, -1.0, 0.0]]))


def test_a_class_ruled_out_by_minus_infinity_adds_nothing():
    student, teacher = tf.constant([[1.0, 2.0, -np.inf]]), tf.constant([[0.5, -1.0, -np.inf]])
    values, (gradient,) = value_and_gradients(SoftTarget(), student, teacher)
    assert_close(values, oracle.soft_target(student[:, :2], teacher[:, :2]))
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("kernel", ["linear", "polynomial", "gaussian"])
def test_mmd_is_exact_with_a_dead_channel_and_ignores_order_and_scale(kernel):
    student, teacher = normal(2, 3, 3, 4, seed=1), normal(2, 3, 3, 6)
    student[..., 0] = teacher[..., 1] = 0
    values, (gradient,) = value_and_gradients(
        MMD(kernel=kernel), tf.constant(300 * student[..., ::-1]), teacher
    )
    assert_close(values, oracle.mmd(student, teacher, kernel))
    assert np.abs(gradient).max() < 1


def test_the_gaussian_width_is_constant_in_the_gradient():
    student, teacher = features((4, 3), 1)[:1], features((4, 5), 2)[:1]
    s, t = (oracle.unit(oracle.f64(x[0]).T, -1) for x in (student, teacher))
    fixed = MMD(kernel="gaussian", sigma=np.linalg.norm(t[:, None] - s[None], axis=-1).mean())
    assert_close(
        value_and_gradients(MMD(kernel="gaussian"), student, teacher),
        value_and_gradients(fixed, student, teacher),
    )


def test_a_subclass_keeps_its_arguments_without_a_config_of_its_own():
    class Scaled(DistillationLoss):
        def __init__(self, tap, scale=1.0):
            super().__init__(tap, tap)
            self.scale = 2 * scale

    twin = Scaled.from_config(Scaled("stage", scale=3.0).get_config())
    assert (twin.student_layer, twin.scale) == ("stage", 6.0)


def test_a_loss_refuses_other_widths_than_it_was_built_for():
    loss = Hint()
    loss(normal(2, 8), normal(2, 8))
    with pytest.raises(ValueError, match="built for other widths"):
        loss(normal(2, 8), normal(2, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SoftTarget(0), "`temperature` must be a number above 0.*temperature=0"),
        (lambda: SoftTarget("4"), "temperature='4'"),
        (lambda: SoftTarget(float("nan")), "temperature=nan"),
        (lambda: SoftTarget(weight=-1), "`weight` must be a number of at least 0"),
        (lambda: SoftTarget(head="tanh"), "`head` must be one of.*'sigmoid'.*head='tanh'"),
        (lambda: SoftTarget(top_k=0), "top_k=0"),
        (lambda: SoftTarget(output=("a", "b", "c")), "`output` must name one output"),
        (lambda: SoftTarget(weight="high"), '"auto".*weight=.high.'),
        (lambda: SoftTarget(standardize=True)(normal(3, 2), normal(3, 2)), "three classes or more"),
        (lambda: Decoupled(non_target_weight=-1), "non_target_weight=-1"),
        (lambda: Review(["a"], ["b", "c"]), "lists of as many taps"),
        (lambda: Review(["a"], ["b"])([normal(2, 4)], [normal(2, 4)]), "height, width"),
        (lambda: ChannelWise()(normal(2, 4), normal(2, 4)), "Use `Hint` for vectors"),
        (lambda: Hint(distance="l1"), "`distance` must be one of"),
        (lambda: Hint(keras.layers.Dense(1)), "`teacher_layer` must be a layer's name"),
        (lambda: FSP("ab", ("a", "b")), "`teacher_layers` must be a pair"),
        (lambda: MMD(kernel="rbf"), "'gaussian'.*kernel='rbf'"),
        (lambda: MMD(degree=1.5), "degree=1.5"),
        (lambda: MMD(offset=-1), "offset=-1"),
        (lambda: MMD(sigma=0), "sigma=0"),
        (lambda: MMD().summarize(normal(2, 4)), "Use `Hint` for vectors"),
        (lambda: Hint()(normal(2, 4), normal(2, 3, 4)), "same rank"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
