"""`inherit` fills a student that the user built, whatever its layers are called."""

import keras
import numpy as np
import pytest
from helpers import CLASSES, assert_close, chain, mlp, normal
from keras import layers, ops
from students import networks
from students.networks import IMAGES, NETWORKS, ROWS, SEQUENCES
from students.test_shrink import unseen, with_blocks

import keras_kd as kd
from keras_kd.students.choice import rank_channels
from keras_kd.students.readers import Window


@pytest.mark.parametrize("name", ["residual", "concatenated", "attention"])
def test_a_narrower_student_gets_the_network_back(name):
    (teacher, small), x = networks.doubled(name, 8), NETWORKS[name][0]
    student = networks.network(name, 8)
    assert kd.inherit(teacher, student, x, verbose=False) is student
    assert_close(student(unseen(x)), small(unseen(x)), 2e-3)


def test_a_shallower_student_gets_the_blocks_that_matter():
    teacher, small = with_blocks(True, "layer"), with_blocks(False, "layer")
    student = keras.models.clone_model(
        small, clone_function=lambda x: type(x).from_config(x.get_config() | {"name": None})
    )
    kd.inherit(teacher, student, IMAGES, verbose=False)
    assert_close(student(unseen(IMAGES)), small(unseen(IMAGES)), 1e-4)


def test_a_shorter_chain_is_refitted_across_the_gap():
    teacher = chain(
        (6,), layers.Dense(8, "relu"), layers.Dense(32), layers.Dense(12), layers.Dense(CLASSES)
    )
    student = kd.inherit(
        teacher, chain((6,), layers.Dense(8, "relu"), layers.Dense(CLASSES)), ROWS, verbose=False
    )
    assert_close(student(unseen(ROWS)), teacher(unseen(ROWS)), 5e-3)


class Mixer(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.embed, self.up, self.down = (layers.Dense(width, "relu") for _ in range(3))
        self.scale, self.head = self.add_weight((width,), "ones"), layers.Dense(CLASSES)

    def call(self, x):
        x = self.embed(x)
        x += self.scale * self.down(self.up(x))
        return self.head(ops.max(ops.transpose(x, (0, 2, 1)), axis=2))


def test_subclassed_models_with_weights_of_their_own():
    small, teacher = Mixer(4), Mixer(8)
    small(SEQUENCES), teacher(SEQUENCES)
    small.scale.assign([1.0, 2.0, 3.0, 4.0])
    for source, target in zip(small.weights, teacher.weights, strict=True):
        values = source.numpy()
        for axis in np.flatnonzero(np.not_equal(source.shape, target.shape)):
            values = values.repeat(2, axis) / (2 if (source.ndim, axis) == (2, 0) else 1)
        target.assign(values)
    student = kd.inherit(teacher, Mixer(4), SEQUENCES, verbose=False)
    assert_close(student(unseen(SEQUENCES)), small(unseen(SEQUENCES)), 2e-3)


@pytest.mark.parametrize(
    ("student", "message"),
    [
        (lambda teacher: mlp(2, width=9), "at most as many channels.*Dense 'hidden'"),
        (lambda teacher: mlp(2, classes=3), r"outputs of the teacher's shapes.*\(3,\)"),
        (lambda teacher: mlp(2, after=[layers.LayerNormalization()]), "no match for its LayerNorm"),
        (lambda teacher: keras.Sequential([keras.Input((6,)), *teacher.layers]), "share no weight"),
    ],
)
def test_a_student_that_does_not_fit_is_refused_and_unchanged(student, message):
    student = student(teacher := mlp(1))
    before = student.get_weights()
    with pytest.raises(ValueError, match=message):
        kd.inherit(teacher, student, ROWS, verbose=False)
    assert_close(student.get_weights(), before, 0)


@pytest.mark.parametrize("channels", [6, 80])
def test_the_ranking_gives_the_errors_of_least_squares(channels):
    xs = [
        normal(500, channels, seed=i) @ normal(channels, channels, seed=9) / 4
        + normal(500, channels, seed=5 + i)
        for i in (0, 1)
    ]
    kernels = [normal(channels, 3, seed=2), normal(channels, 5, seed=3)]
    order, errors = rank_channels([x.T @ x / len(x) for x in xs], kernels)

    def error(kept):
        pairs = [
            (x[:, kept].astype(float), x @ kernel) for x, kernel in zip(xs, kernels, strict=True)
        ]
        return sum(np.sum((y - x @ np.linalg.lstsq(x, y)[0]) ** 2) / len(x) for x, y in pairs)

    assert sorted(order) == list(range(channels))
    assert order[0] == np.argmin([error([i]) for i in range(channels)])
    np.testing.assert_allclose(errors[1:-1], [error(order[:n]) for n in range(1, channels)], 5e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv1D(2, 3, padding="causal", dilation_rate=2),
        lambda: layers.Conv2D(2, (3, 2), 2, "same"),
        lambda: layers.Conv3D(2, 2, (1, 2, 3)),
        lambda: layers.Conv2DTranspose(2, (3, 4), 2, "same"),
        lambda: layers.Conv1DTranspose(2, 2, 3),
    ],
)
def test_patches_are_what_a_convolution_reads(make):
    layer = make()
    x, transposed = normal(2, *[7, 6, 5][: layer.rank], 3), "Transpose" in type(layer).__name__
    y = layer(x).numpy()
    window = Window(
        layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding, transposed
    )
    patches = window.patches(x, y.shape[1:-1], np.arange(y.size // 2))
    kernel = layer.kernel.numpy().swapaxes(-1, -2) if transposed else layer.kernel.numpy()
    assert_close(patches.reshape(len(patches), -1) @ kernel.reshape(-1, 2), y.reshape(-1, 2))
