"""`shrink` gives back the network that a teacher was blown up from, and keeps its promises."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    compiled,
    finish,
    fit,
    mirrored,
    mlp,
    normal,
    seeded,
    start,
    texts,
)
from keras import layers, ops
from students import networks
from students.networks import (
    IMAGES,
    NETWORKS,
    ROWS,
    TOKENS,
    conv,
    functional,
    multiply_adds,
    normalised,
    stack,
)

import keras_kd as kd
from keras_kd.students import sample

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


def shrink(*arguments, **options):
    return kd.shrink(*arguments, **{"verbose": False} | options)


def shapes(model):
    return [tuple(weight.shape) for weight in model.weights]


def unseen(x):
    return x[::-1, ::-1][:32] if x.dtype.kind == "f" else np.where(x > 0, 31 - x, 0)[:32]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_with_doubled_channels_shrinks_back(name):
    (teacher, small), x = networks.doubled(name, 8), NETWORKS[name][0]
    expected, before = small(unseen(x)), teacher.get_weights()
    assert_close(teacher(unseen(x)), expected, 1e-4)
    student = shrink(teacher, x, width=0.5)
    assert shapes(student) == shapes(small)
    assert_close(student(unseen(x)), expected, 2e-3)
    assert [layer.name for layer in student.layers] == [layer.name for layer in teacher.layers]
    assert_close(teacher.get_weights(), before, 0)


@pytest.mark.parametrize("name", ["residual", "concatenated"])
def test_its_cost_alone_finds_that_network(name):
    teacher, small = networks.doubled(name, 8)
    student = shrink(teacher, IMAGES, multiply_adds(small, IMAGES) / multiply_adds(teacher, IMAGES))
    assert shapes(student) == shapes(small)
    assert_close(student(unseen(IMAGES)), small(unseen(IMAGES)), 2e-3)


def with_blocks(idle, how):
    """Blocks that do nothing lie before each of two that do something."""

    def block(x, name):
        def branch(x):
            x = conv(8, activation="relu", name=f"{name}_a")(x)
            return layers.BatchNormalization(name=f"{name}_norm")(conv(8, name=f"{name}_b")(x))

        if how == "nested":
            inputs = keras.Input(x.shape[1:])
            return keras.Model(inputs, inputs + branch(inputs), name=name)(x)
        return x + branch(x) if how == "operator" else layers.Add()([branch(x), x])

    def body(x):
        x = conv(8, activation="relu", name="stem")(x)
        for index in range(2):
            x = block(block(x, f"idle{index}") if idle else x, f"block{index}")
        return x

    model = functional(IMAGES, body)
    for weight in model.weights:
        name = "/".join(weight.path.split("/")[-2:])
        values = 0.2 * normal(*weight.shape, seed=list(name.encode()))
        idle_norm = name.startswith("idle") and weight.name in ("gamma", "beta")
        weight.assign(
            0 * values if idle_norm else values + (weight.name in ("gamma", "moving_variance"))
        )
    return model


@pytest.mark.parametrize("how", ["layer", "operator", "nested"])
@pytest.mark.parametrize("by", ["depth", "cost"])
def test_blocks_that_do_nothing_are_dropped(how, by):
    teacher, small = with_blocks(True, how), with_blocks(False, how)
    cost = multiply_adds(small, IMAGES) / multiply_adds(teacher, IMAGES)
    student = shrink(teacher, IMAGES, **{by: 0.5 if by == "depth" else cost})
    assert shapes(student) == shapes(small)
    assert_close(student(unseen(IMAGES)), small(unseen(IMAGES)), 1e-4)


def random_network(seed):
    rng = np.random.default_rng(seed)

    def width():
        return int(rng.choice([6, 12, 16, 24]))

    def body(x):
        seen = [conv(width(), activation="relu")(x)]
        for _ in range(5):
            x, other = seen[-1], seen[rng.integers(len(seen))]
            options = [
                lambda x: layers.ReLU()(normalised(x, width())),
                lambda x: x + conv(x.shape[-1])(conv(width(), 1, activation="gelu")(x)),
                lambda x, other=other: layers.Concatenate()([x, other]),
                lambda x, other=other: x * conv(x.shape[-1], 1, activation="sigmoid")(other),
                lambda x: layers.DepthwiseConv2D(3, padding="same")(x),
                lambda x: layers.SeparableConv2D(width(), 3, padding="same")(x),
                lambda x: layers.GroupNormalization(2)(x),
                lambda x: layers.LayerNormalization()(x),
                lambda x: layers.Conv2DTranspose(width(), 2, padding="same")(x),
            ]
            seen.append(options[rng.integers(len(options))](x))
        return layers.Flatten()(layers.AveragePooling2D(4)(seen[-1])) if seed % 2 else seen[-1]

    return functional(IMAGES, body), rng.uniform(0.2, 0.8)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    (teacher, cost), x = random_network(seed), IMAGES[:64]
    assert_close(shrink(teacher, x, 1)(IMAGES[-8:]), teacher(IMAGES[-8:]), 0)
    student = shrink(teacher, x, cost)
    assert (student.input_shape, student.output_shape) == (
        teacher.input_shape,
        teacher.output_shape,
    )
    assert 0.7 * cost < multiply_adds(student, x) / multiply_adds(teacher, x) <= cost
    assert (
        np.mean((student(IMAGES) - teacher(IMAGES)) ** 2) < np.var(teacher(IMAGES), axis=0).mean()
    )


def test_widths_are_multiples_of_eight_and_what_was_cut_is_printed(capsys):
    teacher = chain(
        (6,),
        layers.Dense(100, "relu", name="a"),
        layers.Dense(60, "relu", name="b"),
        layers.Dense(CLASSES),
    )
    teacher.trainable = False
    student = kd.shrink(teacher, ROWS, 0.3)
    assert type(student) is keras.Sequential and len(student.trainable_weights) == 6
    assert not teacher.trainable_weights
    a, b = (student.get_layer(name).units for name in "ab")
    assert a % 8 == b % 8 == 0
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["a", "100", str(a)] in printed and ["b", "60", str(b)] in printed


def test_grouped_convolutions_and_channels_first():
    def body(x):
        x = stack(x, conv(16, activation="relu"), conv(32, groups=4, activation="relu"))
        first = {"data_format": "channels_first"}
        x = stack(x, layers.Permute((3, 1, 2)), conv(16, **first), layers.BatchNormalization(1))
        return layers.GlobalMaxPooling2D(**first)(layers.ReLU()(x))

    teacher = functional(IMAGES, body)
    student = shrink(teacher, IMAGES, width=0.5)
    assert [x.shape[-2:] for x in student.weights if x.ndim == 4] == [(3, 8), (2, 16), (16, 8)]
    assert (
        np.mean((student(IMAGES) - teacher(IMAGES)) ** 2) < np.var(teacher(IMAGES), axis=0).mean()
    )


class Shuffle(layers.Layer):
    def call(self, x):
        return ops.roll(x, 1, axis=-1)


@pytest.mark.parametrize(
    "unknown",
    [lambda: Shuffle(name="odd"), lambda: layers.Lambda(lambda x: 2 * tf.tanh(x), name="odd")],
    ids=["custom", "lambda"],
)
def test_an_unknown_layer_is_left_whole_and_named(unknown, capsys):
    teacher = chain(
        (6,), layers.Dense(16), unknown(), layers.Dense(16, "relu"), layers.Dense(CLASSES)
    )
    student = kd.shrink(teacher, ROWS, width=0.5)
    assert [x.shape for x in student.weights if x.ndim == 2] == [(6, 16), (16, 8), (8, CLASSES)]
    assert "Left whole, with the channels that touch them: odd" in capsys.readouterr().out
    least = (6 * 16 + 16 + CLASSES) / (6 * 16 + 16 * 16 + 16 * CLASSES)
    with pytest.raises(ValueError, match=rf"at least {least:.3f} .*odd.*cost=0.1"):
        shrink(teacher, ROWS, 0.1)
    assert shrink(teacher, ROWS, round(least, 3)).layers[2].units == 1


class Projection(layers.Layer):
    def __init__(self, forgets=False, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.offset = layers.Dense(16), np.random.rand(16).astype("float32") * forgets

    def call(self, x):
        return self.dense(x) + self.offset


def test_an_unknown_layer_keeps_its_weights_and_one_that_cannot_be_copied_is_refused():
    def teacher(unknown):
        return chain(
            (6,), layers.Dense(32, "relu"), layers.Dense(8), unknown, layers.Dense(CLASSES)
        )

    student = shrink(teacher(original := Projection()), ROWS, width=0.25)
    assert_close(student.layers[2].get_weights(), original.get_weights(), 0)
    with pytest.raises(ValueError, match="'odd' gives other results"):
        shrink(teacher(Projection(forgets=True, name="odd")), ROWS, width=0.25)


@pytest.mark.parametrize("how", ["mirrored", "mixed_bfloat16"])
def test_under_a_strategy_and_in_mixed_precision(how):
    with mirrored(2).scope() if how == "mirrored" else contextlib.nullcontext():
        keras.config.set_dtype_policy("float32" if how == "mirrored" else how)
        try:
            teacher, small = networks.doubled("residual", 8)
        finally:
            keras.config.set_dtype_policy("float32")
        student = shrink(teacher, IMAGES, width=0.5)
        kd.Distiller(teacher, student)
    assert shapes(student) == shapes(small)
    assert_close(*(ops.cast(x(IMAGES), "float32") for x in (student, small)), 0.05)


def test_a_size_that_is_written_into_an_operation_stays():
    def body(x):
        return layers.Dense(16, "relu")(ops.reshape(layers.Dense(16, "relu")(x), (-1, 1, 16)))

    student = shrink(functional(ROWS, body), ROWS, width=0.5)
    assert [x.shape[1] for x in student.weights if x.ndim == 2] == [16, 8, CLASSES]


def test_named_inputs_and_outputs_a_shared_layer_and_adapted_state():
    vectorize, normalization = (
        layers.TextVectorization(output_sequence_length=4),
        layers.Normalization(),
    )
    x = {"text": tf.tile(texts(), [3]), "left": 3 * ROWS[:60] + 1, "right": ROWS[60:120]}
    vectorize.adapt(x["text"])
    normalization.adapt(x["left"])
    inputs = {k: keras.Input(v.shape[1:], dtype=v.dtype.name, name=k) for k, v in x.items()}
    shared = layers.Dense(32, "tanh", name="shared")
    words = layers.Flatten()(layers.Embedding(6, 32)(vectorize(inputs["text"])))
    joined = ops.concatenate(
        [shared(normalization(inputs["left"])), shared(inputs["right"]), words], -1
    )
    features = layers.Dense(16, name="features")(joined)
    teacher = seeded(
        keras.Model(inputs, {"features": features, "score": layers.Dense(1)(features)}), 0
    )
    normalization.finalize_state()
    tensors = keras.tree.map_structure(tf.constant, x)
    assert_close(shrink(teacher, x, 1)(tensors), teacher(tensors), 0)
    student = shrink(teacher, x, width=0.5)
    assert student.get_layer("shared").units == 16
    assert student.output_shape == teacher.output_shape
    assert student.input.keys() == x.keys()


def test_what_lies_under_padding_changes_nothing():
    def student(filler):
        keras.utils.set_random_seed(0)
        inputs = {
            "x": keras.Input((6, 3), name="x"),
            "padding_mask": keras.Input((6,), dtype="bool", name="padding_mask"),
        }
        hidden = stack(
            inputs["x"], layers.Dense(16, "relu"), layers.Dense(16, "relu"), layers.Dense(2)
        )
        teacher = keras.Model(inputs, ops.where(inputs["padding_mask"][..., None], hidden, 0.0))
        x = np.where(TOKENS[..., None] > 0, networks.SEQUENCES, filler)
        return shrink(teacher, {"x": x, "padding_mask": TOKENS > 0}, 0.4).get_weights()

    assert_close(student(100.0), student(0.0))


class Batches(keras.utils.PyDataset):
    num_batches = None
    read = 0

    def __getitem__(self, index):
        self.read += 1
        return normal(32, 6, seed=index), np.zeros(32)


@pytest.mark.parametrize(
    "source",
    [
        lambda: ROWS.astype("float64"),
        lambda: tf.constant(ROWS),
        lambda: tf.data.Dataset.from_tensor_slices((ROWS, ROWS[:, 0])).batch(50).repeat(),
        lambda: ((ROWS[i : i + 64],) for i in range(0, 256, 64)),
        Batches,
    ],
    ids=["float64", "tensor", "endless tf.data", "generator", "endless PyDataset"],
)
def test_any_source_is_read_for_a_bounded_number_of_rows(source):
    (teacher, small), data = networks.doubled("dense", 8), source()
    assert_close(shrink(teacher, data, width=0.5)(unseen(ROWS)), small(unseen(ROWS)), 2e-3)
    assert getattr(data, "read", 0) <= sample.MAX_ROWS / 32


def test_sorted_arrays_are_sampled_all_over():
    rows = sample.read_sample(mlp(1), np.arange(100_000.0)[:, None].repeat(6, 1)).numpy()
    assert len(rows) == sample.MAX_ROWS and abs(rows[:200].mean() - 50_000) < 10_000


@pytest.mark.slow
def test_the_student_distils_saves_and_loads_without_the_package(tmp_path):
    teacher = networks.network("residual", 16)
    student = shrink(teacher, IMAGES, 0.3)
    losses = fit(
        compiled(teacher, student, optimizer=keras.optimizers.SGD(0.01)), IMAGES, epochs=2
    )["loss"]
    assert losses[1] < losses[0]
    student.save(tmp_path / "s.keras")
    student.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert_close(served.serve(IMAGES), student(IMAGES))
    script = (
        "import sys; sys.modules['keras_kd'] = None; import keras;"
        "print(keras.saving.load_model('s.keras').count_params())"
    )
    assert finish(start("-c", script, cwd=tmp_path)).split()[-1] == str(student.count_params())


class Subclassed(keras.Model):
    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"teacher": "model.keras"}, "`teacher` must be a `keras.Model`.*model.keras"),
        ({"teacher": Subclassed}, r"kd\.inherit.*Subclassed"),
        ({"cost": None}, "Pass either `cost`"),
        ({"width": 0.5}, "Pass either `cost`.*'width': 0.5"),
        ({"cost": 25}, "`cost` must be a share.*cost=25"),
        ({"cost": float("nan")}, "`cost` must be a share"),
        ({"cost": None, "depth": 0.5}, "`depth` must be at least 1 .*depth=0.5"),
        ({"x": ROWS[:1]}, "at least 2 rows"),
        ({"x": np.full((9, 6), np.nan)}, "layer 'hidden' gets NaN"),
    ],
)
def test_bad_arguments(arguments, message):
    teacher = arguments.get("teacher", mlp(1))
    given = (
        {"x": ROWS, "cost": 0.5}
        | arguments
        | {"teacher": teacher() if teacher is Subclassed else teacher}
    )
    with pytest.raises((TypeError, ValueError), match=message):
        shrink(**given)
