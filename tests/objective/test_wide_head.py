"""A wide head in chunks gives the loss, the logs and the update of the plain computation."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    compiled,
    fit,
    from_logits,
    integers,
    logs_of,
    mirrored,
    normal,
    padded_tokens,
    transformer,
)
from keras import layers
from scipy.special import log_softmax

import keras_kd as kd
from keras_kd.losses import DIST, Blend, Decoupled, Hint, LogitMatching, SoftTarget
from keras_kd.objective import chunks, wide_head
from keras_kd.probing import projection

V = 40
X, Y, WEIGHTS = padded_tokens(7, 6, V), integers(V, 7, 6, seed=2), integers(3, 7, 6, seed=3) / 2
DECAY = keras.optimizers.schedules.ExponentialDecay(4.0, 1, 0.5)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "MOST_ROWS", 8)
    monkeypatch.setattr(projection, "WIDE", V)


def model(seed, vocabulary=V, **options):
    return transformer(seed, vocabulary=vocabulary, causal=True, **options)


def tied(seed):
    embedding = layers.ReversibleEmbedding(V, 8, mask_zero=True, logit_soft_cap=3.0)
    tokens = keras.Input((None,), dtype="int32")
    hidden = layers.Dense(8, "tanh")(embedding(tokens))
    built = keras.Model(tokens, embedding(hidden, reverse=True))
    built.set_weights([normal(*weight.shape, seed=seed) for weight in built.weights])
    return built


def case(
    losses=SoftTarget,
    teacher=lambda: model(1, width=12),
    student=lambda: model(2),
    data=(X, Y, WEIGHTS),
    loss=from_logits,
    replicas=1,
    **compile,
):
    def run():
        with (mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()).scope():
            options = {"weighted_metrics": ["accuracy"]} | compile if loss else None
            distiller = compiled(teacher(), student(), losses(), loss and loss(), compile=options)
        batches = tf.data.Dataset.from_tensor_slices(data).batch(6 if replicas > 1 else 7)
        return distiller, (fit(distiller, batches, epochs=2), distiller.student.get_weights())

    return run


CASES = {
    "masks and weights": case(),
    "XLA": case(jit_compile=True),
    "two replicas": case(replicas=2),
    "eagerly": case(run_eagerly=True),
    "every loss": case(
        lambda: [Blend(), LogitMatching(), Decoupled(), SoftTarget(DECAY, top_k=5, divergence="js")]
    ),
    "top k, no labels": case(lambda: SoftTarget(top_k=5), data=(X,), loss=None),
    "tied and capped, unmasked": case(
        teacher=lambda: tied(1), student=lambda: tied(2), data=(X, Y)
    ),
    "ignored labels, summed": case(
        data=(X, np.where(WEIGHTS, Y, -1), WEIGHTS[:, 0]),
        loss=lambda: from_logits(ignore_class=-1, reduction="sum"),
        weighted_metrics=None,  # Keras's own cannot join a mask with a weight for each example.
    ),
    "softmax heads": case(
        teacher=lambda: model(1, head=[layers.Dense(V, "softmax")]),
        student=lambda: model(2, head=[layers.Dense(V), layers.Activation("softmax")]),
        loss=keras.losses.SparseCategoricalCrossentropy,
    ),
    "parts that need all scores": case(
        lambda: [SoftTarget(), DIST(), Hint("sum_0", "sum_0", weight="auto")],
        teacher=lambda: model(1),
        weighted_metrics=[lambda y, scores: keras.ops.mean(scores, -1)],
    ),
    "an ensemble": case(teacher=lambda: kd.Ensemble([model(1), model(3)])),
    "a padded vocabulary": case(teacher=lambda: model(1, V + 8)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_plain_result(name, monkeypatch):
    if name != "every loss":  # XLA takes most of the time.
        monkeypatch.setattr(wide_head, "FUSED", set())
    chunked, found = CASES[name]()
    monkeypatch.setattr(projection, "WIDE", 10**6)
    plain, expected = CASES[name]()
    assert chunked._plan.objective.wide and not plain._plan.objective.wide
    assert_close(found, expected, 1e-4 if "summed" in name else 1e-5)


def test_the_cache_holds_hidden_states_and_no_step_needs_all_scores():
    distiller = kd.Distiller(model(1, width=12), model(2))
    distiller.compile("sgd", from_logits(), metrics=["accuracy"])
    history = fit(distiller, X, Y, epochs=2)
    assert "soft_target" in history and distiller.teacher_cache.hit_rate == 0.5
    assert distiller.teacher_cache.nbytes / len(X) - 160 <= 6 * (12 * 4 + 2)

    graph = tf.function(distiller.train_step).get_concrete_function((X, Y)).graph
    needed, waiting = set(), [*graph.control_outputs, *(x.op for x in graph.outputs)]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [*(x.op for x in op.inputs), *op.control_inputs]
    assert any(x.shape == (7, 6, V) for op in graph.get_operations() for x in op.outputs)
    whole = [x for op in needed for x in op.outputs if x.shape == (7, 6, V) and x.consumers()]
    assert [x for x in whole if needed.intersection(x.consumers())] == []


@pytest.mark.parametrize(("teachers", "students"), [(V + 8, V), (V, V + 8)])
def test_spare_rows_of_a_vocabulary_get_no_probability(teachers, students):
    teacher, student = model(1, teachers), model(2, students)
    log_p, log_q = log_softmax(teacher(X)[..., :V], -1), log_softmax(student(X), -1)[..., :V]
    expected = np.sum(np.exp(log_p) * (log_p - log_q), -1)[X > 0].mean()
    assert_close(logs_of(compiled(teacher, student, SoftTarget(1.0)), X)["loss"], expected)
    assert kd.compare({"t": teacher, "s": student}, X, Y, verbose=False).to_dict()["s"]["kl"] > 0


def test_a_label_that_is_no_class_raises_before_the_update():
    distiller = compiled(model(1), model(2), loss=from_logits())
    with pytest.raises(tf.errors.InvalidArgumentError, match="class number from 0 to 39"):
        fit(distiller, X, Y + 20)
    assert_close(distiller.student.get_weights(), model(2).get_weights(), 0)


def test_a_teachers_head_of_nan_is_refused():
    teacher = model(1)
    teacher.get_layer("head").bias.assign(np.where(np.arange(V) == 3, np.nan, 0))
    with pytest.raises(ValueError, match="'head' has weights of NaN"):
        fit(compiled(teacher, model(2)), X)
