"""The teachers and students that are timed. Weights and data are random: speed ignores them."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from resnet import resnet

VOCABULARY, GPT2_VOCABULARY = 5000, 50257


class Pair(NamedTuple):
    teacher: Callable[[], keras.Model]
    student: Callable[[], keras.Model]
    batch: int
    steps: int  # In an epoch: enough for about a second of the student alone.
    tokens: int = 0  # In a row of a language model.


def mlp(width: int) -> keras.Model:
    hidden = [layers.Dense(width, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def cnn(width: int) -> keras.Model:
    """The networks of the keras.io tutorial on distillation."""
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(width, 3, 2, padding="same"),
            layers.LeakyReLU(0.2),
            layers.MaxPooling2D(2, 1, padding="same"),
            layers.Conv2D(2 * width, 3, 2, padding="same"),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )


def transformer(depth: int, width: int) -> keras.Model:
    tokens = keras.Input((64,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width)(tokens)
    for _ in range(depth):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def application(make: Callable[..., keras.Model], **kwargs: float) -> keras.Model:
    return make(input_shape=(128, 128, 3), weights=None, classifier_activation=None, **kwargs)


PAIRS = {
    "mlp-800": Pair(lambda: mlp(1200), lambda: mlp(800), 128, 150),
    "mlp-30": Pair(lambda: mlp(1200), lambda: mlp(30), 128, 470),
    "cnn": Pair(lambda: cnn(256), lambda: cnn(16), 64, 200),
    "resnet-56-8": Pair(lambda: resnet(56), lambda: resnet(8), 64, 24),
    "resnet-56-20": Pair(lambda: resnet(56), lambda: resnet(20), 64, 12),
    "resnet-32x4-8x4": Pair(lambda: resnet(32, 4), lambda: resnet(8, 4), 64, 6),
    "transformer": Pair(lambda: transformer(6, 256), lambda: transformer(2, 64), 32, 30),
    "applications": Pair(
        lambda: application(keras.applications.ResNet50),
        lambda: application(keras.applications.MobileNet, alpha=0.25),
        16,
        20,
    ),
}
RESNETS = [name for name in PAIRS if name.startswith("resnet")]


def distilgpt2() -> keras.Model:
    import pretrained

    model = pretrained.distilgpt2()
    model.preprocessor = None
    return model


def small_gpt2() -> keras.Model:
    from keras_hub import models

    return models.GPT2CausalLM(models.GPT2Backbone(GPT2_VOCABULARY, 2, 2, 128, 512))


# These need the `hub` extra.
LANGUAGE_MODELS = {
    f"{batch} x {tokens}": Pair(distilgpt2, small_gpt2, batch, steps, tokens)
    for batch, tokens, steps in [(4, 256, 3), (8, 512, 1), (40, 256, 1)]
}


def random_text(rows: int, tokens: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    ids = np.random.default_rng(0).integers(GPT2_VOCABULARY, size=(rows, tokens + 1), dtype="int32")
    return {"token_ids": ids[:, :-1], "padding_mask": np.ones((rows, tokens), bool)}, ids[:, 1:]


def random_data(model: keras.Model, rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng, (inputs,) = np.random.default_rng(0), model.inputs
    shape = (rows, *inputs.shape[1:])
    x = rng.integers(VOCABULARY, size=shape) if inputs.dtype == "int32" else rng.random(shape)
    return x.astype(inputs.dtype), rng.integers(model.output_shape[-1], size=rows)
