"""What does not count reaches no term and no gradient, and what counts must be a number."""

import re
import warnings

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

X = normal(12, 6)
TOKENS = (1 + integers(8, 8, 6)) * (np.arange(6) < 1 + integers(5, 8, 1))
REAL = TOKENS > 0


def tagger(seed):
    stack = layers.Embedding(9, 4, name="embed"), layers.Dense(CLASSES)
    return chain((6,), *stack, seed=seed, dtype="int32")


def spoilt(value):
    """A teacher that gives `value` for the first row of `X`."""
    spoil = layers.Lambda(lambda x: ops.where(x[:, :1] == X[0, 0], value, 0.0))
    inputs = keras.Input((6,))
    return keras.Model(inputs, mlp(1)(inputs) + spoil(inputs))


class OwnStep(kd.Distiller):
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kind", [kd.Distiller, OwnStep])
def test_a_teacher_that_gives_no_number_raises_where_it_counts(kind, value):
    distiller = kind(spoilt(value), mlp(2), kd.losses.SoftTarget())
    distiller.compile(keras.optimizers.SGD(0.1))
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="The teacher gives NaN"):
        fit(distiller, X)
    assert_close(distiller.student.get_weights(), mlp(2).get_weights(), 0)

    weights, sound = np.arange(12.0), compiled(mlp(1), mlp(2))
    assert_close(*(fit(x, X, sample_weight=weights) for x in (distiller, sound)))
    assert_close(distiller.get_weights(), sound.get_weights())


LOGIT_LOSSES = {
    "blend": lambda: kd.losses.Blend(),
    "logit matching": lambda: kd.losses.LogitMatching(),
    "standardized": lambda: kd.losses.SoftTarget(standardize=True),
    "decoupled": lambda: kd.losses.Decoupled(),
    "dist": lambda: kd.losses.DIST(),
    "top k": lambda: kd.losses.SoftTarget(top_k=2),
}


@pytest.mark.parametrize("value", [-np.inf, -1e9])
@pytest.mark.parametrize("name", LOGIT_LOSSES)
def test_classes_that_are_ruled_out_are_as_if_not_there(name, value):
    def value_and_gradient(extra):
        loss, student = LOGIT_LOSSES[name](), tf.constant(normal(6, CLASSES, seed=1))
        filler = np.full((6, extra), value, "float32")
        with tf.GradientTape() as tape:
            tape.watch(student)
            teacher = tf.concat([normal(6, CLASSES, seed=2), filler], -1)
            values = loss(tf.concat([student, filler], -1), loss.summarize(teacher))
        return values, tape.gradient(values, student)

    assert_close(value_and_gradient(30), value_and_gradient(0), 1e-4)


def test_ignored_positions_are_left_out_and_ignored_examples_are_not():
    losses = [kd.losses.SoftTarget(), kd.losses.Hint("embed", "embed")]
    distiller = compiled(tagger(1), tagger(2), losses, from_logits(ignore_class=-100))
    logs = logs_of(distiller, TOKENS, np.where(REAL, 1, -100))
    theirs, ours = (tagger(seed).get_weights()[0][TOKENS] for seed in (1, 2))
    soft = oracle.soft_target(tagger(2)(TOKENS), tagger(1)(TOKENS))
    assert_close(logs["soft_target"], soft[REAL].mean())
    assert_close(logs["hint"], oracle.hint(ours, theirs)[REAL].mean())

    distiller = compiled(mlp(1), mlp(2), loss=from_logits(ignore_class=-100))
    logs = logs_of(distiller, X, np.where(np.arange(12) % 2, 1, -100))
    assert_close(logs["soft_target"], oracle.soft_target(mlp(2)(X), mlp(1)(X)).mean())


def masked_tagger(seed, name):
    inputs = {key: keras.Input((6,), dtype="int32", name=key) for key in ("ids", name)}
    hidden = layers.Embedding(9, 4, name="embed")(inputs["ids"])
    mask = ops.cast(inputs[name], "bool")[:, None, :]
    hidden += layers.MultiHeadAttention(1, 4)(hidden, hidden, attention_mask=mask)
    return seeded(keras.Model(inputs, layers.Dense(CLASSES)(hidden)), seed)


@pytest.mark.parametrize("preprocessed", [False, True])
@pytest.mark.parametrize("name", ["padding_mask", "attention_mask"])
def test_an_input_that_is_a_mask_masks_outputs_and_taps(name, preprocessed):
    def inputs(ids):
        return {"ids": ids, name: tf.cast(ids > 0, "int32")}

    teacher, student = masked_tagger(1, name), masked_tagger(2, name)
    options = dict.fromkeys(
        ["teacher_preprocessing", "student_preprocessing"] * preprocessed, inputs
    )
    losses = [kd.losses.SoftTarget(), kd.losses.Hint("embed", "embed")]
    x = inputs(tf.constant(TOKENS))
    logs = logs_of(compiled(teacher, student, losses, **options), TOKENS if preprocessed else x)
    theirs, ours = (model.get_weights()[0][TOKENS] for model in (teacher, student))
    assert_close(logs["soft_target"], oracle.soft_target(student(x), teacher(x))[REAL].mean())
    assert_close(logs["hint"], oracle.hint(ours, theirs)[REAL].mean())


@pytest.mark.parametrize("kind", ["Hint", "MMD", "AttentionTransfer", "ChannelWise"])
@pytest.mark.parametrize("size", [8, 9])
def test_every_position_of_a_larger_map_gets_a_gradient(kind, size):
    loss, student = getattr(kd.losses, kind)("t", "s"), tf.constant(normal(1, size, size, 3))
    with tf.GradientTape() as tape:
        tape.watch(student)
        values = loss(student, loss.summarize(tf.constant(normal(1, 2, 2, 3, seed=1))))
    assert np.all(np.abs(tape.gradient(values, student)).sum(axis=-1) > 0)


@pytest.mark.parametrize("how", ["weights", "ignore_class"])
def test_the_warning_about_chance_counts_what_the_loss_counts(how):
    tokens = np.pad(1 + integers(8, 200, 1), [(0, 0), (0, 5)])
    right = np.argmax(tagger(1)(tokens), -1)

    def warned(labels):
        filler = -100 if how == "ignore_class" else (right + 1 + integers(4, 200, 6)) % CLASSES
        loss = from_logits(ignore_class=-100 if how == "ignore_class" else None)
        weights = (tokens > 0).astype("float32") if how == "weights" else None
        with warnings.catch_warnings(record=True, action="always") as caught:
            distiller = compiled(tagger(1), tagger(2), loss=loss)
            fit(distiller, tokens, np.where(tokens > 0, labels, filler), sample_weight=weights)
        return any("near chance" in str(x.message) for x in caught)

    assert [warned(right), warned((right + 1) % CLASSES)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "published"),
    [("Hint", 100), ("MMD", 25), ("AttentionTransfer", 1000), ("Relational", 25)],
)
def test_the_weight_in_a_docstring_gives_the_papers_balance(kind, published):
    kind = getattr(kd.losses, kind)
    numerator, denominator = re.search(r"`weight=(\d+) / (\d+)`", kind.__doc__).groups()
    loss = kind("embed", "embed", weight=int(numerator) / int(denominator))
    logs = logs_of(compiled(tagger(1), tagger(2), loss, from_logits()), TOKENS, TOKENS % CLASSES)
    assert_close(logs["loss"] / 0.1, logs["student_loss"] + published * logs[loss.name])
