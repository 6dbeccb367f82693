"""An int8 teacher stays near the teacher, or is refused."""

import numpy as np
import pytest
from helpers import assert_close, chain, cnn, compiled, fit, logs_of, mirrored, mlp, normal
from keras import layers

import keras_kd as kd

X = normal(64, 8, 8, 3)


def distiller_in(dtype, teacher=None):
    losses = [kd.losses.SoftTarget(), kd.losses.MMD("second", "second")]
    return compiled(teacher or cnn(1, norm=True), cnn(2), losses, teacher_dtype=dtype)


def test_its_terms_are_near_the_teachers_and_cached():
    int8 = distiller_in("int8")
    found, expected = (fit(x, X, batch_size=24, epochs=2) for x in (int8, distiller_in(None)))
    for key in "soft_target", "mmd":
        np.testing.assert_allclose(found[key], expected[key], rtol=0.05)
        assert found[key] != expected[key]
    assert int8.teacher_cache.hit_rate == 0.5
    assert_close(int8.teacher.get_weights(), cnn(1, norm=True).get_weights(), 0)


def test_it_follows_new_weights_under_a_strategy():
    with mirrored(2).scope():
        distiller = distiller_in("int8")
    logs_of(distiller, X)
    distiller.teacher.set_weights(cnn(3, norm=True).get_weights())
    expected = logs_of(distiller_in(None, cnn(3, norm=True)), X)
    np.testing.assert_allclose(logs_of(distiller, X)["loss"], expected["loss"], rtol=0.05)


def test_one_that_strays_is_refused_before_the_first_step():
    teacher = chain((6,), layers.Dense(5))
    x = normal(32, 6)
    x[:, 0] *= 1000  # One scale for all columns leaves nothing of the others.
    teacher.layers[0].kernel.assign(teacher.layers[0].kernel * (np.arange(6) > 0)[:, None])
    distiller = compiled(teacher, mlp(2), teacher_dtype="int8")
    with pytest.raises(ValueError, match="strays by"):
        fit(distiller, x)
    assert_close(distiller.student.get_weights(), mlp(2).get_weights(), 0)
