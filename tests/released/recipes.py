"""The models behind the stored files. `recipes.py FOLDER` writes them with the installed release.

Each folder here was written once, by the release of its format, and must never be written again.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from helpers import CLASSES, chain, cnn, fit, from_logits, integers, mlp, normal
from keras import layers

import keras_kd as kd

X, IMAGES, Y = normal(16, 6), normal(16, 8, 8, 3), integers(CLASSES, 16)
TOKENS = np.tril(1 + integers(8, 16, 6), 1)


def distiller():
    """One with every kind of state: Adam, adapters, schedules, an automatic weight and dropout."""
    keras.utils.set_random_seed(0)
    ramp = keras.optimizers.schedules.PolynomialDecay(0.9, 6, 0.2)
    both = ("first", "second")
    made = kd.Distiller(
        cnn(1, 6),
        chain((8, 8, 3), layers.Dropout(0.3), cnn(2, norm="plain"), seed=2),
        [
            kd.losses.SoftTarget(ramp, weight=ramp),
            kd.losses.Hint("second", "second", weight="auto"),
            kd.losses.FSP(both, both),
            kd.losses.Review(both, both, weight=0.1),
        ],
        student_loss_weight=ramp,
        teacher_preprocessing=layers.Rescaling(0.5),
    )
    made.compile(keras.optimizers.Adam(0.01), from_logits(), metrics=["accuracy"])
    return made


def with_other_losses():
    keras.utils.set_random_seed(0)
    kinds = "MMD", "AttentionTransfer", "ChannelWise", "Relational", "SimilarityPreserving"
    losses = [getattr(kd.losses, kind)("second", "second") for kind in kinds]
    losses += [kd.losses.DIST(), kd.losses.Decoupled(standardize=True), kd.losses.LogitMatching()]
    return with_defaults(cnn(1, 6), cnn(2), from_logits(), distillation_losses=losses)


def with_defaults(teacher, student, loss=None, **options):
    made = kd.Distiller(teacher, student, **options)
    made.compile(keras.optimizers.Adam(0.01), loss)
    return made


def train(model, x=IMAGES):
    return fit(model, x, Y, batch_size=8, epochs=2)


def ensemble():
    return kd.Ensemble([mlp(1, 4), mlp(2, 9, activation="softmax")], [1, 3])


def specialist():
    return kd.specialists.make_specialist(mlp(1), [1, 3], Y)


def combined():
    other = kd.specialists.make_specialist(mlp(2), [0, 2, 4], Y)
    return kd.specialists.Combined(mlp(3), [specialist(), other], top_n=2)


def tagger(seed):
    stack = layers.Embedding(9, 4, mask_zero=True), layers.Dense(CLASSES, "softmax")
    return chain((6,), *stack, seed=seed, dtype="int32")


def cached_runs(folder):
    """Distillers with a cache in `folder`, each with its data, by the kind of their teacher."""

    def new(teacher, student, losses=None, loss=None):
        return with_defaults(
            teacher, student, loss, distillation_losses=losses, teacher_cache=folder
        )

    hinted = [kd.losses.SoftTarget(), kd.losses.Hint("hidden", "hidden")]
    return {
        "logits": (new(mlp(1), mlp(2), loss=from_logits()), X, Y),
        "softmax": (new(mlp(3, activation="softmax"), mlp(2)), X),
        "sigmoid": (new(mlp(4, activation="sigmoid"), mlp(2)), X),
        "batch norm": (new(cnn(1, norm="plain"), cnn(2), kd.losses.SoftTarget()), IMAGES),
        "padding": (new(tagger(1), tagger(2)), TOKENS),
        "features": (new(mlp(5), mlp(2), hinted), X),
        "ensemble": (new(ensemble(), mlp(2)), X),
    }


def write(folder):
    folder.mkdir()
    expected = {"versions": [keras.__version__, tf.__version__]}

    for make in distiller, with_other_losses:
        name, model = make.__name__, make()
        train(model)
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        expected[name] = {"history": train(model), "outputs": model(IMAGES).numpy().tolist()}

    plain = {
        "default": with_defaults(mlp(1), mlp(2), from_logits()),
        "no teacher": with_defaults(None, mlp(2), from_logits(), distillation_losses=[]),
    }
    for name, model in plain.items():
        train(model, X)
        model.save(folder / f"{name.replace(' ', '_')}.keras")
        model.save_weights(folder / f"{name.replace(' ', '_')}.weights.h5")
        expected[name] = train(model, X)

    for make in ensemble, specialist, combined:
        model = make()
        model.save(folder / f"{make.__name__}.keras")
        expected[make.__name__] = model(X).numpy().tolist()

    runs = cached_runs(folder / "cache")
    expected["cache"] = {name: fit(*run)["loss"] for name, run in runs.items()}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
