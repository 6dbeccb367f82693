"""Attention, runs of layers, patches and text, against NumPy and plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    chain,
    compiled,
    feature,
    fit,
    integers,
    logs_of,
    normal,
    padded_tokens,
    seeded,
    text_model,
    texts,
    transformer,
)
from keras import layers
from scipy.special import log_softmax, rel_entr, softmax

import keras_kd as kd
from keras_kd.losses import AttentionMaps, Hint, MiniLM, SoftTarget

X = padded_tokens(6, 5)


def projections(model, row):
    """The first block's queries, keys and values at a row's tokens: (tokens, heads, size)."""
    embedded = model.layers[1].get_weights()[0][row[row > 0]].astype("float64")
    weights = model.get_layer("block_0").get_weights()
    return [np.einsum("tc,chd->thd", embedded, weights[i]) + weights[i + 1] for i in (0, 2, 4)]


def attention(queries, keys):
    return softmax(np.einsum("qhd,khd->qhk", queries, keys) / np.sqrt(keys.shape[-1]), -1)


def term(teacher, student, loss, x=X):
    return logs_of(compiled(teacher, student, loss), x)[loss.name]


@pytest.mark.parametrize("heads", [2, 3])
def test_attention_maps_by_head_or_by_their_mean(heads):
    teacher, student, expected = transformer(1, width=12, heads=heads), transformer(2), []
    for row in X:
        p, q = (attention(*projections(model, row)[:2]) for model in (teacher, student))
        p, q = (p, q) if heads == 2 else (x.mean(1, keepdims=True) for x in (p, q))
        expected += list(rel_entr(p, q).sum(-1).mean(-1))
    assert_close(term(teacher, student, AttentionMaps("block_0", "block_0")), np.mean(expected))


def test_minilm():
    teacher, student, expected = transformer(1, width=12, heads=3), transformer(2), []
    for row in X:
        p, q = (
            [attention(*[x.reshape(len(x), 4, -1)] * 2) for x in projections(model, row)]
            for model in (teacher, student)
        )
        expected += list(rel_entr(p, q).sum((0, -1)).mean(-1))
    assert_close(term(teacher, student, MiniLM("block_0", "block_0")), np.mean(expected))
    with pytest.raises(ValueError, match=r"must divide the widths \[8, 12\]"):
        term(teacher, student, MiniLM("block_0", "block_0", 3))


def test_attention_has_stable_names_and_is_never_blurred():
    teacher, taps = transformer(1, heads=4), kd.list_taps(transformer(1, heads=4))
    assert taps["block_0[attention]"] == (None, None, 4, None)
    assert len(str(taps).splitlines()) == len(taps) and "softmax" not in str(taps)
    with pytest.raises(ValueError, match="AttentionMaps"):
        term(teacher, transformer(2), Hint("block_0[attention]", "block_0[attention]"))
    with pytest.raises(ValueError, match="needs an attention layer"):
        term(teacher, transformer(2), AttentionMaps("sum_0", "block_0"))


def test_runs_of_layers_are_paired_evenly_each_with_its_adapter_and_saved(tmp_path):
    def trained(losses):
        keras.utils.set_random_seed(0)
        distiller = compiled(transformer(1, 5, width=12), transformer(2, 2), losses)
        distiller.summary(X, print_fn=len)
        for weight in distiller.weights[len(distiller.student.weights) :]:
            weight.assign(normal(*weight.shape))
        return distiller, fit(distiller, X, epochs=2)

    starred, found = trained(Hint("sum_*", "sum_*"))
    _, expected = trained([Hint("sum_1", "sum_0"), Hint("sum_4", "sum_1")])
    assert_close(found["hint"], expected["loss"])
    starred.save(tmp_path / "run.keras")
    assert_close(fit(keras.saving.load_model(tmp_path / "run.keras"), X), fit(starred, X))


def test_a_run_of_a_functions_keys_goes_by_their_numbers():
    def states(x):
        return {"hidden_states": tuple(np.full((*x.shape, 8), i) for i in range(12))}

    student = transformer(2)
    expected = np.mean((feature(student, "sum_0", X) - 11)[X > 0] ** 2)
    assert_close(term(states, student, Hint("hidden_states/*", "sum_*")), expected)


@pytest.mark.parametrize("first", [True, False])
def test_patch_tokens_are_a_map(first):
    images = keras.Input((4, 6, 3))
    patches = layers.Reshape((6, 5))(layers.Conv2D(5, 2, 2, name="patches")(images))
    others = [keras.ops.mean(patches, 1, keepdims=True)] * 3
    tokens = layers.Concatenate(1, name="tokens")(
        [*others, patches] if first else [patches, *others]
    )
    teacher, x = seeded(keras.Model(images, tokens[:, 0]), 1), normal(4, 4, 6, 3)
    student = chain((4, 6, 3), layers.Conv2D(5, 1, name="map"), layers.GlobalMaxPooling2D())
    expected = term(teacher, student, Hint("patches", "map"), x)
    assert_close(term(teacher, student, Hint("tokens", "map"), x), expected)


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("divergence", ["reverse", "js"])
def test_the_other_divergences(divergence, top_k):
    v, z = normal(4, 6, seed=1), normal(4, 6, seed=2)
    p, q = (softmax(x.astype("float64") / 2, -1) for x in (v, z))
    if top_k:
        order = np.argsort(-p)
        p, q = (np.add.reduceat(np.take_along_axis(x, order, 1), range(4), 1) for x in (p, q))
    m = (p + q) / 2
    expected = rel_entr(q, p) if divergence == "reverse" else (rel_entr(p, m) + rel_entr(q, m)) / 2
    loss = SoftTarget(2.0, top_k=top_k, divergence=divergence)
    assert_close(loss(z, loss.summarize(tf.constant(v))), 4 * expected.sum(-1))
    v[:, 0] = -np.inf
    with tf.GradientTape() as tape:
        tape.watch(z := tf.constant(z))
        values = loss(z, loss.summarize(tf.constant(v)))
    assert np.isfinite(values).all() and np.isfinite(tape.gradient(values, z)).all()


@pytest.mark.parametrize("form", [list, np.array, lambda x: np.array(x, object)])
def test_text_comes_in_any_form(form):
    x, y = form([text.decode() for text in texts().numpy()]), integers(5, 20).tolist()

    def run(x, y):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        distiller = compiled(text_model(1, 9), text_model(2, 9), loss=loss)
        return (
            distiller.train_on_batch(x, y),
            fit(distiller, x, y, validation_data=(x, y)),
            distiller.predict(x, verbose=0),
        )

    assert_close(run(x, y), run(texts(), np.array(y)))
    figures = kd.compare({"m": text_model(1, 9)}, x, y, verbose=False).to_dict()["m"]
    assert figures["accuracy"] == np.mean(np.argmax(text_model(1, 9)(texts()), 1) == y)
    assert kd.list_taps(text_model(1, 9), x).popitem()[1] == (None, 5)


def test_samples_follow_the_model_and_only_they_count():
    model = transformer(1, causal=True)
    samples = kd.data.generated(model, [[1, 2], [3]] * 1000, 4, batch_size=2000, end_token=5)
    tokens, labels, weights = samples[0]
    assert (tokens[::2, :2] == [1, 2]).all() and (tokens[1::2, 0] == 3).all()
    np.testing.assert_array_equal(labels[:, :-1], tokens[:, 1:])
    expected = np.exp(log_softmax(model(np.array([[1, 2]]))[0, -1]))
    np.testing.assert_allclose(np.bincount(tokens[::2, 2], minlength=7) / 1000, expected, atol=0.05)
    ended = tokens[::2, 2] == 5
    np.testing.assert_array_equal(weights[::2].T, [0 * ended, 1 + 0 * ended, ~ended, 0 * ended])
    with pytest.raises(ValueError, match="1 to 3 tokens"):
        kd.data.generated(model, [[1, 2, 3, 4]], 4)


def test_each_batch_is_sampled_from_the_student_as_it_is_before_its_step():
    def run(train):
        student = transformer(2, causal=True)
        samples = kd.data.generated(student, [[1, 2], [3]] * 4, 6, batch_size=2, seed=1)
        train(
            compiled(transformer(1, causal=True), student, optimizer=keras.optimizers.SGD(1.0)),
            samples,
        )
        return student.get_weights()

    by_hand = run(lambda distiller, x: [distiller.train_on_batch(*x[i]) for i in range(len(x))])
    assert_close(run(fit), by_hand)
