"""Three invariants, over seeded draws of the task, the heads, the masks and what they hide."""

import dataclasses

import keras
import numpy as np
import pytest
from helpers import assert_close, fit, logs_of, seeded
from keras import layers, ops
from scipy.special import expit, softmax

import keras_kd as kd

ROWS, LENGTH, WIDTH, UNITS = 16, 5, 4, 4
HEADS = {
    "softmax": {
        "logits": lambda z: z,
        "stock": ops.softmax,
        "by hand": lambda z: ops.exp(z) / ops.sum(ops.exp(z), -1, keepdims=True),
        "log": ops.log_softmax,
    },
    "sigmoid": {
        "logits": lambda z: z,
        "stock": ops.sigmoid,
        "by hand": lambda z: 1 / (1 + ops.exp(-z)),
    },
    "regression": {"logits": lambda z: z},
}
LABEL_LOSSES = {
    "softmax": keras.losses.SparseCategoricalCrossentropy,
    "sigmoid": keras.losses.BinaryCrossentropy,
}
MASKS = ["keras", "padding_mask", "attention_mask", "weights", "ignored labels"]
SEEDS = range(15)


class Junk(layers.Layer):
    """Puts a value that is no number at the padding, and keeps any mask."""

    def __init__(self, value, **kwargs):
        super().__init__(**kwargs)
        self.value, self.supports_masking = value, True

    def call(self, x, real):
        return ops.where(real[..., None], x, self.value)


@dataclasses.dataclass
class Draw:
    seed: int

    def __post_init__(self):
        # Fifteen seeds in a row meet each task with each kind of mask.
        self.rng = rng = np.random.default_rng(self.seed)
        self.task, self.mask = list(HEADS)[self.seed % 3], MASKS[self.seed % 5]
        if self.mask == "ignored labels" and self.task != "softmax":
            self.mask = "weights"
        self.heads = [str(x) for x in rng.choice(list(HEADS[self.task]), 2)]
        self.labelled = self.mask == "ignored labels" or rng.random() < 0.5
        self.junk = rng.choice([np.nan, np.inf, -np.inf])
        self.real = np.arange(LENGTH) < rng.integers(1, LENGTH, (ROWS, 1), endpoint=True)
        self.x = rng.normal(size=(ROWS, LENGTH, WIDTH)).astype("float32")
        self.mask_name = self.mask if self.mask.endswith("_mask") else "real"

    def network(self, seed, head, junk=None):
        inputs = {
            "x": keras.Input((LENGTH, WIDTH), name="x"),
            self.mask_name: keras.Input((LENGTH,), dtype="bool", name=self.mask_name),
        }
        x, real = inputs["x"], inputs[self.mask_name]
        x = layers.Masking()(x) if self.mask == "keras" else x
        hidden = layers.Dense(2 * WIDTH, name="dense")(x)
        hidden = Junk(0.0 if junk is None else junk, name="hidden")(hidden, real | (junk is None))
        end = layers.Activation(HEADS[self.task][head])
        return seeded(keras.Model(inputs, end(layers.Dense(UNITS)(hidden))), seed)

    def data(self, labels, filler=0.0):
        """The arguments of `fit`, with `filler` at the padding where no model looks for zeros."""
        real = self.real
        x = np.where(real[..., None], self.x, 0.0 if self.mask == "keras" else filler)
        if self.mask == "ignored labels":
            labels = np.where(real, labels, -100)
        return {
            "x": {"x": x.astype("float32"), self.mask_name: real},
            "y": labels if self.labelled else None,
            "sample_weight": real.astype("float32") if self.mask == "weights" else None,
        }

    def labels(self, logits):
        return {"softmax": logits.argmax(-1), "sigmoid": 1.0 * (logits > 0)}.get(self.task, logits)

    def logits(self, seed):
        return self.network(seed, "logits")(self.data(None)["x"]).numpy()

    def distiller(self, teacher, student, losses, optimizer, **options):
        loss = "mse"
        if self.task != "regression":
            ignored = {"ignore_class": -100} if self.mask == "ignored labels" else {}
            loss = LABEL_LOSSES[self.task](self.heads[1] in ("logits", "log"), **ignored)
        distiller = kd.Distiller(teacher, student, losses, **options)
        distiller.compile(optimizer, loss if self.labelled else None)
        return distiller

    def every_loss(self):
        kinds = "Hint MMD AttentionTransfer ChannelWise Relational SimilarityPreserving"
        losses = [getattr(kd.losses, kind)("hidden", "hidden") for kind in kinds.split()]
        losses.append(kd.losses.FSP(*[("dense", "hidden")] * 2))
        if self.task == "regression":
            return [*losses, kd.losses.Hint()]
        kinds = "Blend SoftTarget LogitMatching Decoupled DIST"
        losses += [getattr(kd.losses, kind)(head=self.task) for kind in kinds.split()]
        if self.task == "softmax":
            losses += [kd.losses.SoftTarget(top_k=2), kd.losses.Blend(standardize=True)]
        return losses


@pytest.mark.parametrize("seed", SEEDS)
def test_a_copy_of_the_teacher_gets_zero_from_every_loss(seed):
    draw = Draw(seed)
    teacher, copy = draw.network(1, draw.heads[0], draw.junk), draw.network(1, draw.heads[1])
    losses = draw.every_loss()
    distiller = draw.distiller(teacher, copy, losses, "sgd")
    logs = logs_of(distiller, **draw.data(draw.labels(draw.logits(1))))
    assert_close({x.name: logs[x.name] for x in losses}, {x.name: 0 for x in losses}, 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_what_does_not_count_changes_no_gradient(seed):
    draw = Draw(seed)
    labels = draw.labels(draw.logits(1))

    def step(junk, filler):
        teacher, student = draw.network(1, draw.heads[0], junk), draw.network(2, draw.heads[1])
        picked = np.random.default_rng(seed).permutation(draw.every_loss())[:4].tolist()
        distiller = draw.distiller(teacher, student, picked, keras.optimizers.SGD(0.1))
        return fit(distiller, **draw.data(labels, filler)), student.get_weights()

    tidy = step(None, 0.0)
    assert_close(step(draw.junk, 1.5), tidy)
    assert not np.allclose(tidy[1][0], draw.network(2, "logits").get_weights()[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_default_drives_a_student_to_its_teachers_outputs(seed):
    draw = Draw(seed)
    teacher, student = draw.network(1, draw.heads[0], draw.junk), draw.network(2, draw.heads[1])
    rate = keras.optimizers.schedules.CosineDecay(0.1, 400)
    # The labels would pull the student away from its teacher, so they only serve as evidence.
    distiller = draw.distiller(
        teacher, student, None, keras.optimizers.Adam(rate), student_loss_weight=0.0
    )
    data = draw.data(draw.labels(draw.logits(1)))
    fit(
        distiller,
        **keras.tree.map_structure(lambda x: np.concatenate([x] * 400), data, none_is_leaf=False),
        batch_size=ROWS,
    )

    learnt = draw.network(0, "logits")
    learnt.set_weights(student.get_weights())
    pair = learnt(data["x"]).numpy(), draw.logits(1)
    if draw.task != "regression":
        pair = [softmax(z, axis=-1) if draw.task == "softmax" else expit(z) for z in pair]
    assert_close(pair[0][draw.real], pair[1][draw.real], 0.01)
