"""What is particular to `keras.applications`. A benchmark cuts a member of every family."""

import keras
import pytest
from helpers import assert_close, normal
from keras import layers
from students.networks import IMAGES, conv, functional, multiply_adds, stack

import keras_kd as kd
from keras_kd.common.private_api import APPLICATION_LAYERS


@pytest.mark.slow
def test_mobilenet_v3(capsys):
    x = 128 + 50 * normal(8, 32, 32, 3)
    teacher = keras.applications.MobileNetV3Small(x.shape[1:], weights=None, classes=10)
    student = kd.shrink(teacher, x, 0.25)
    assert "Left whole" not in capsys.readouterr().out
    assert student.output_shape == teacher.output_shape
    assert 0.2 < multiply_adds(student, x) / multiply_adds(teacher, x) <= 0.25


def test_the_layers_of_convnext_and_inception_resnet():
    layer_scale, stochastic_depth, scaled_sum = APPLICATION_LAYERS

    def body(x):
        x = conv(16)(x)
        x += stack(
            x, conv(16, groups=16), layers.Dense(16), layer_scale(0.5, 16), stochastic_depth(0.1)
        )
        return scaled_sum(0.0)([x, conv(16, name="idle")(x)])

    teacher = functional(IMAGES, body)
    shallower = kd.shrink(teacher, IMAGES, depth=0.5, verbose=False)
    assert len(shallower.weights) == len(teacher.weights) - 2
    assert_close(shallower(IMAGES), teacher(IMAGES))
    narrower = kd.shrink(teacher, IMAGES, width=0.5, verbose=False)
    assert all(16 not in weight.shape for weight in narrower.weights)
