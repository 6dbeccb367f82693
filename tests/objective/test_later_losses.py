"""The later losses inside a Distiller: labels, padding, zero weights and the cache."""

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
    mlp,
    normal,
)
from keras import layers
from keras.losses import CategoricalCrossentropy

from keras_kd.losses import (
    DIST,
    AttentionTransfer,
    ChannelWise,
    Decoupled,
    Relational,
    Review,
    SimilarityPreserving,
    SoftTarget,
)

X, Y = normal(12, 6), integers(CLASSES, 12)


def between_rows(tap="hidden"):
    return [DIST(), Relational(tap, tap), SimilarityPreserving(tap, tap)]


@pytest.mark.parametrize("form", ["integers", "column", "one-hot", "none"])
def test_decoupled_takes_its_target_from_the_labels(form):
    y, loss = {
        "integers": (Y, from_logits()),
        "column": (Y[:, None], from_logits()),
        "one-hot": (np.eye(CLASSES)[Y], CategoricalCrossentropy(from_logits=True)),
        "none": (None, None),
    }[form]
    teacher, student = mlp(1), mlp(2)
    expected = oracle.decoupled(student(X), teacher(X), None if y is None else Y)
    logs = logs_of(compiled(teacher, student, Decoupled(), loss), X, y)
    assert_close(logs["decoupled"], expected.mean())


@pytest.mark.parametrize("units", [1, 2])
def test_two_classes_are_learnt_with_every_logit_loss(units):
    teacher = mlp(1, classes=units)
    for loss in Decoupled(), DIST():
        history = fit(compiled(teacher, mlp(2, classes=units), loss), X, epochs=4)
        assert history["loss"][-1] < history["loss"][0]


def test_rows_of_weight_zero_are_not_compared_with_the_others():
    teacher, student, kept = mlp(1, 12), mlp(2), np.arange(12) % 3 > 0
    logs = logs_of(compiled(teacher, student, between_rows()), X, sample_weight=1.0 * kept)
    x = X[kept]
    hidden = [feature(model, "hidden", x) for model in (student, teacher)]
    expected = {
        "dist": oracle.dist(student(x), teacher(x)),
        "relational": oracle.relational(*hidden),
        "similarity_preserving": oracle.similarity_preserving(*hidden),
    }
    assert_close(
        {name: logs[name] for name in expected}, {k: v.sum() / 12 for k, v in expected.items()}
    )


def test_equal_rows_and_a_single_row_stay_finite():
    distiller = compiled(mlp(1), mlp(2), between_rows()[1:])
    x = X[[0, 0, 1, 2, 2]]
    hidden = [feature(model, "hidden", x) for model in (distiller.student, distiller.teacher)]
    assert_close(logs_of(distiller, x)["relational"], oracle.relational(*hidden).mean())
    fit(distiller, X[[0, 0, 0, 0, 0, 1, 1, 2, 3]], batch_size=4)
    assert all(np.abs(weight).max() < 5 for weight in distiller.get_weights())


def test_padding_changes_no_term_and_no_update():
    def run(padding):
        teacher, student = (
            chain(
                (None,),
                layers.Embedding(9, 4, mask_zero=True, name="words"),
                layers.Dense(CLASSES),
                seed=seed,
                dtype="int32",
            )
            for seed in (1, 2)
        )
        on_words = [make("words", "words") for make in (AttentionTransfer, ChannelWise)]
        distiller = compiled(teacher, student, between_rows("words") + on_words)
        tokens = np.tril(1 + integers(8, 5, 6), 1)
        return fit(distiller, np.pad(tokens, [(0, 0), (0, padding)])), student.get_weights()

    assert_close(run(6), run(0), 1e-4)


def test_the_cache_changes_nothing():
    def run(cache):
        losses = [
            *between_rows("second"),
            SoftTarget(standardize=True),
            ChannelWise("second", "first"),
            Review(("first", "second"), ("first", "second")),
        ]
        distiller = compiled(cnn(1, 6), cnn(2), losses, teacher_cache=cache)
        distiller.optimizer.learning_rate = 1e-3
        x = normal(8, 8, 8, 3)
        logs_of(distiller, x[:4])
        distiller.set_weights([normal(*w.shape) / 4 for w in distiller.weights])
        fit(distiller, x, batch_size=4, epochs=2)
        return distiller

    cached, plain = run("auto"), run(False)
    assert cached.teacher_cache.hits >= 8
    assert_close(cached.get_weights(), plain.get_weights())


def test_too_large_a_batch_for_the_angles_is_refused():
    with pytest.raises(ValueError, match=r"may have 512.*a batch of 600"):
        fit(compiled(mlp(1), mlp(2), Relational()), normal(600, 6), batch_size=600)
