import threading

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import assert_close, chain, compiled, fit, logs_of, mlp, normal, seeded
from keras import layers

import keras_kd as kd
from keras_kd.common.interception import intercept
from keras_kd.probing import taps

X = normal(4, 6)


class Block(layers.Layer):
    def build(self, shape):
        self.inner = layers.Dense(6, name="inner")
        self.unused = layers.Dense(6, name="unused")

    def call(self, x):
        return {"sum": x + self.inner(x), "input": x}


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.backbone = keras.Sequential([layers.Dense(6, name="dense")], name="backbone")
        self.left, self.right = Block(name="left"), Block(name="right")
        self.shared = layers.Dense(6, "tanh", name="shared")
        self.looped = layers.Dense(6, name="looped")
        self.looped.build((None, 6))

    def call(self, x):
        x = self.right(self.left(self.backbone(x))["sum"])["sum"]
        x = tf.cond(tf.size(x) > 0, lambda: self.looped(x), lambda: x)
        return self.shared(self.shared(x))


@pytest.fixture
def net():
    model = Subclassed()
    model(X)
    return seeded(model, 0)


def tapped(model, tap, x=X):
    return tf.function(lambda x: taps.record(model, x, [tap], False)[1][tap], autograph=False)(x)


def test_taps_reach_into_nested_subclassed_and_shared_layers(net):
    start = net.backbone(X)
    left = net.left(start)["sum"]
    once = net.shared(net.looped(net.right(left)["sum"]))
    expected = {
        "backbone": start,
        "dense": start,
        "backbone/dense": start,
        "left/inner": net.left.inner(start),
        "left[sum]": left,
        "shared:0": once,
        "shared:1": net.shared(once),
    }
    assert_close({tap: tapped(net, tap) for tap in expected}, expected)


def test_a_layer_with_several_outputs_gives_its_first_or_the_one_named():
    inputs, x = keras.Input((3, 2)), normal(4, 3, 2)
    lstm = layers.LSTM(4, return_sequences=True, return_state=True, name="lstm")
    model = keras.Model(inputs, lstm(inputs)[1])
    assert_close([tapped(model, tap, x) for tap in ("lstm", "lstm[1]", "lstm[2]")], list(lstm(x)))


def test_a_quantized_layer_can_be_tapped():
    model = mlp(1)
    model.quantize("int8")
    assert_close(tapped(model, "hidden"), model.get_layer("hidden")(X))


@pytest.mark.parametrize(
    ("tap", "message"),
    [
        ("backbon", "no layer or output 'backbon'. Did you mean 'backbone'"),
        ("dens", "Did you mean 'backbone/dense'"),
        ("inner", r"ambiguous.*\['left/inner', 'right/inner'\]"),
        ("shared", r"runs 2 time.*\['shared:0', 'shared:1'\]"),
        ("shared:2", "runs 2 time"),
        ("left/unused", "never calls"),
        ("left", r"has the outputs \['input', 'sum'\]"),
        ("looped", "inside a loop, a condition"),
        (1, r"has the outputs \[0\]"),
    ],
)
def test_a_tap_that_names_no_single_tensor_is_refused(net, tap, message):
    with pytest.raises(ValueError, match=message):
        fit(compiled(net, mlp(2), kd.losses.Hint(tap, "hidden")), X)
    assert type(net.shared) is layers.Dense


def test_list_taps_shows_paths_that_work_with_their_shapes(net):
    shapes = kd.list_taps(net, X)
    assert {"backbone/dense", "left[sum]", "shared:1"} <= set(shapes)
    assert not {"left/unused", "looped"} & set(shapes)
    assert shapes == {tap: (None, *tapped(net, tap).shape[1:]) for tap in shapes}
    assert kd.list_taps(mlp(1)) == {"hidden": (None, 8), "head": (None, 5)}
    with pytest.raises(ValueError, match="Pass a batch"):
        kd.list_taps(net)


def test_unbuilt_models_are_built_before_they_are_tapped():
    student = Subclassed()
    loss = kd.losses.Hint("hidden", "right/inner")
    fit(compiled(mlp(1), student, loss), X)
    assert [w.shape for w in loss.get_weights()] == [(6, 8), (8,)]


def test_another_thread_is_not_recorded():
    layer, seen = layers.Dense(2), []

    def hook(layer, call, x):
        seen.append(threading.current_thread())
        return call(x)

    with intercept([layer], hook):
        other = threading.Thread(target=layer, args=(X,))
        other.start()
        other.join()
        layer(X)
    assert seen == [threading.current_thread()]


def test_channels_first_features_are_recognised_behind_other_layers():
    convolution = layers.Conv2D(4, 3, data_format="channels_first")
    teacher = chain((3, 6, 6), convolution, layers.ReLU(name="tap"), layers.Flatten())
    moved = [layers.Permute((2, 3, 1)), layers.Conv2D(2, 1, name="tap")]
    student, x = chain((3, 6, 6), *moved, layers.Flatten()), normal(4, 3, 6, 6)
    logs = logs_of(compiled(teacher, student, kd.losses.MMD("tap", "tap")), x)
    theirs = np.moveaxis(np.maximum(convolution(x), 0), 1, -1)
    assert_close(logs["mmd"], oracle.mmd(moved[1](moved[0](x)).numpy(), theirs).mean())
