"""Masks, sample weights and class weights reach every term."""

import keras
import numpy as np
import oracle
import pytest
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

import keras_kd as kd

IMAGES, Y = normal(12, 8, 8, 3), integers(CLASSES, 12)
TOKENS = (1 + integers(9, 4, 6)) * (np.arange(6) < np.array([[6], [4], [1], [5]]))
TAGS = integers(CLASSES, 4, 6)


def tagger(seed, width, middle=layers.Dense, masks=True):
    extra = {} if middle is layers.Dense else {"return_sequences": True}
    return chain(
        (None,),
        layers.Embedding(10, width, mask_zero=masks, name="first"),
        middle(width + 1, name="second", **extra),
        layers.Dense(CLASSES),
        seed=seed,
        dtype="int32",
    )


def padded(x):
    return np.pad(x, [(0, 0), (0, 6)])


def train_tagger(teacher, student, *data, **kwargs):
    keras.utils.set_random_seed(0)
    distiller = compiled(teacher, student, mixed_losses(), from_logits())
    return fit(distiller, *data, **kwargs), distiller.get_weights()


@pytest.mark.parametrize("middle", [layers.Dense, layers.LSTM, layers.GRU])
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_padding_changes_no_term_and_no_gradient(middle):
    short, long = (
        train_tagger(tagger(1, 4, middle), tagger(2, 3, middle), x, y)
        for x, y in [(TOKENS, TAGS), (padded(TOKENS), padded(TAGS))]
    )
    assert_close(long, short)
    expected = oracle.soft_target(tagger(2, 3, middle)(TOKENS), tagger(1, 4, middle)(TOKENS))
    assert_close(short[0]["soft_target"], [expected[TOKENS > 0].mean()])


@pytest.mark.parametrize("masking", ["teacher", "student"])
def test_either_models_mask_is_enough(masking):
    def logs(x):
        keras.utils.set_random_seed(0)
        teacher = tagger(1, 4, masks=masking == "teacher")
        return logs_of(
            compiled(teacher, tagger(2, 3, masks=masking == "student"), mixed_losses()), x
        )

    assert_close(logs(padded(TOKENS)), logs(TOKENS))


def test_a_batch_of_padding_gives_zero_and_moves_nothing():
    history, weights = train_tagger(tagger(1, 4), tagger(2, 3), 0 * TOKENS, TAGS)
    assert set(keras.tree.flatten(history)) == {0.0}
    assert_close(weights[:5], tagger(2, 3).get_weights(), 0)


def test_weights_for_positions_keep_padding_out_without_a_mask():
    def train(filler):
        models = tagger(1, 4, masks=False), tagger(2, 3, masks=False)
        weights = (TOKENS > 0).astype("float32")
        return train_tagger(
            *models, np.where(TOKENS > 0, TOKENS, filler), TAGS, sample_weight=weights
        )

    assert_close(train(0), train(7))


def test_masked_logs_do_not_depend_on_the_batch_size():
    distiller = compiled(tagger(1, 4), tagger(2, 3), mixed_losses(), from_logits())
    assert_close(*(logs_of(distiller, TOKENS, TAGS, batch_size=size) for size in (1, 4)))


def test_rows_of_weight_zero_teach_nothing():
    def train(x, y):
        keras.utils.set_random_seed(0)
        distiller = compiled(cnn(1, 6), cnn(2), mixed_losses(), from_logits())
        return fit(distiller, x, y, sample_weight=np.repeat([2.0, 0.0], 6)), distiller.get_weights()

    other = np.concatenate([IMAGES[:6], 9 * normal(6, 8, 8, 3, seed=1)])
    assert_close(train(other, np.concatenate([Y[:6], Y[:6]])), train(IMAGES, Y))


def test_sample_weights_need_no_labels():
    x, weights = normal(12, 6), normal(12) ** 2
    distiller = compiled(mlp(1), mlp(2), optimizer=keras.optimizers.SGD(0.0))
    history = fit(distiller, x, sample_weight=weights, validation_data=(x, None, weights))
    losses = [
        *history["loss"],
        *history["val_loss"],
        logs_of(distiller, x, sample_weight=weights)["loss"],
    ]
    assert_close(losses, [np.mean(weights * oracle.soft_target(mlp(2)(x), mlp(1)(x)))] * 3)


def test_class_weights_reach_the_terms():
    x, weights = normal(12, 6), {label: label + 0.5 for label in range(CLASSES)}
    history = fit(compiled(mlp(1), mlp(2), loss=from_logits()), x, Y, class_weight=weights)
    assert_close(
        history["soft_target"], [np.mean((Y + 0.5) * oracle.soft_target(mlp(2)(x), mlp(1)(x)))]
    )


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight"])
def test_the_label_loss_keeps_its_reduction(reduction):
    student, weights = tagger(2, 3), normal(4, 6) ** 2
    student.compile(loss=from_logits(reduction=reduction))
    distiller = compiled(tagger(1, 4), student, loss=from_logits(reduction=reduction))
    ours, plain = (logs_of(x, TOKENS, TAGS, sample_weight=weights) for x in (distiller, student))
    assert_close(ours["student_loss"], plain["loss"])


def test_the_label_loss_keeps_its_ignored_class():
    student, tags = tagger(2, 3, masks=False), np.where(TOKENS > 0, TAGS, -1)
    student.compile(loss=from_logits(ignore_class=-1))
    distiller = compiled(tagger(1, 4), student, loss=from_logits(ignore_class=-1))
    ours, plain = (logs_of(model, TOKENS, tags) for model in (distiller, student))
    assert_close(ours["student_loss"], plain["loss"])


@pytest.mark.parametrize("seed", range(12))
def test_random_set_ups_agree_with_the_float64_reference(seed):
    rng = np.random.default_rng(seed)
    rows, length, classes = rng.integers(3, 10), rng.integers(2, 7), int(rng.choice([1, 2, 6]))
    masked, heads = rng.random() < 0.7, rng.random(2) < 0.5
    keep = np.arange(length) < rng.integers(1 if masked else length, length + 1, (rows, 1))
    x = rng.normal(size=(rows, length, 3)).astype("float32") * keep[..., None]
    y = rng.integers(max(classes, 2), size=(rows, length))
    weights = [None, rng.random(rows), rng.random((rows, length))][rng.integers(3)]
    alpha, temperature, factors = rng.random(), rng.uniform(0.5, 8), rng.uniform(0.1, 3, 5)
    kernel = str(rng.choice(["linear", "polynomial", "gaussian"]))

    def model(seed, squashed):
        widths = [int(width) for width in rng.integers(2, 6, 2)]
        return chain(
            (int(length), 3),
            layers.Masking() if masked else layers.Identity(),
            layers.Dense(widths[0], "tanh", name="first"),
            layers.Dense(widths[1], name="second"),
            layers.Dense(classes, name="logits"),
            layers.Activation(("softmax" if classes > 1 else "sigmoid") if squashed else None),
            seed=seed,
        )

    teacher, student = model(seed, heads[0]), model(seed + 100, heads[1])
    losses = [
        kd.losses.SoftTarget(temperature, weight=factors[0]),
        kd.losses.LogitMatching(weight=factors[1]),
        kd.losses.Hint("second", "first", weight=factors[2]),
        kd.losses.FSP(("first", "second"), ("first", "second"), weight=factors[3]),
        kd.losses.MMD("first", "second", kernel, weight=factors[4]),
    ]
    kind = (
        keras.losses.SparseCategoricalCrossentropy
        if classes > 1
        else keras.losses.BinaryCrossentropy
    )
    distiller = compiled(
        teacher, student, losses, kind(from_logits=not heads[1]), student_loss_weight=alpha
    )
    labels = y if classes > 1 else y[..., None]
    logs = logs_of(
        distiller, x, labels, sample_weight=weights, batch_size=int(rng.integers(1, rows + 1))
    )

    t, s = (
        {n: feature(m, n, x) for n in ("first", "second", "logits")} for m in (teacher, student)
    )
    v, z = (np.pad(m["logits"], [(0, 0), (0, 0), (int(classes == 1), 0)]) for m in (t, s))
    w = np.ones(keep.shape) * (1 if weights is None else weights.reshape(rows, -1))

    def over_positions(values):
        return np.sum(values * w * keep) / keep.sum()

    def over_rows(formula):
        def cut(side, row):
            return {name: values[row : row + 1, keep[row]] for name, values in side.items()}

        return np.mean([w[i].mean() * formula(cut(s, i), cut(t, i))[0] for i in range(rows)])

    def ends(side):
        return side["first"], side["second"]

    terms = {
        "soft_target": over_positions(oracle.soft_target(z, v, temperature)),
        "logit_matching": over_positions(oracle.logit_matching(z, v)),
        "hint": over_positions(oracle.hint(s["first"], t["second"], losses[2].get_weights())),
        "fsp": over_rows(lambda s, t: oracle.fsp(ends(s), ends(t), losses[3].get_weights())),
        "mmd": over_rows(lambda s, t: oracle.mmd(s["second"], t["first"], kernel)),
    }
    label_loss = over_positions(oracle.cross_entropy(z, y))
    expected = terms | {
        "student_loss": label_loss,
        "loss": alpha * label_loss + (1 - alpha) * factors @ list(terms.values()),
        "agreement": (v.argmax(-1) == z.argmax(-1))[keep].mean(),
    }
    assert_close(logs, expected, 1e-4)
