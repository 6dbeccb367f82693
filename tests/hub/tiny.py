"""KerasHub's own classes, with tiny random weights."""

import keras
import numpy as np
import pytest
from helpers import CLASSES, integers, normal, seeded

keras_hub = pytest.importorskip("keras_hub", reason="It needs the `hub` extra.")
models = keras_hub.models

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijk"]
TEXTS = [" ".join(WORDS[5 + i] for i in integers(11, 2 + row % 5, seed=row)) for row in range(200)]
IMAGES = 128 + 50 * normal(64, 16, 16, 3)
REAL = np.arange(8) < 3 + integers(6, 200, 1)
TOKENS = {"token_ids": (REAL * (1 + integers(15, 200, 8))).astype("int32"), "padding_mask": REAL}
SIZES = {"vocabulary_size": 16, "num_layers": 4, "hidden_dim": 32, "intermediate_dim": 64}


def text_classifier(family="DistilBert", seed=1, **sizes):
    backbone = getattr(models, f"{family}Backbone")(
        **SIZES | {"num_heads": 4} | sizes, max_sequence_length=8
    )
    preprocessor = None
    if family != "Roberta":
        tokenizer = getattr(models, f"{family}Tokenizer")(vocabulary=WORDS)
        preprocessor = getattr(models, f"{family}TextClassifierPreprocessor")(
            tokenizer, sequence_length=8
        )
    kind = getattr(models, f"{family}TextClassifier")
    return lively(kind(backbone=backbone, num_classes=CLASSES, preprocessor=preprocessor), seed)


def gpt2():
    words = ["<|endoftext|>", "Ġ", *"abcdefghijk", "Ġa", "Ġb", "Ġc"]
    tokenizer = models.GPT2Tokenizer({x: i for i, x in enumerate(words)}, ["Ġ a", "Ġ b", "Ġ c"])
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8)
    backbone = models.GPT2Backbone(**SIZES, num_heads=4, max_sequence_length=8)
    return lively(models.GPT2CausalLM(backbone, preprocessor))


def llama(family="Llama3", **options):
    heads = {"num_query_heads": 4, "num_key_value_heads": 2}
    backbone = getattr(models, f"{family}Backbone")(**SIZES, **heads, **options)
    return lively(getattr(models, f"{family}CausalLM")(backbone=backbone, preprocessor=None))


def vit():
    backbone = models.ViTBackbone((16, 16, 3), 4, 4, 4, hidden_dim=32, mlp_dim=64)
    return lively(models.ViTImageClassifier(backbone, CLASSES, converter("ViT", 1 / 64)))


def resnet(scale=1 / 64, seed=1):
    keras.utils.set_random_seed(seed)
    backbone = models.ResNetBackbone([64], [3], [64, 32], [2, 2], [1, 2], "basic_block")
    return models.ResNetImageClassifier(backbone, CLASSES, scale and converter("ResNet", scale))


def converter(family, scale):
    images = getattr(keras_hub.layers, f"{family}ImageConverter")(image_size=(16, 16), scale=scale)
    return getattr(models, f"{family}ImageClassifierPreprocessor")(images)


def lively(model, seed=1):
    """With KerasHub's small initial weights, a block would change next to nothing."""
    for weight in seeded(model, seed).weights:
        if weight.name in ("gamma", "scale"):
            weight.assign(1 + weight / 4)
        elif "kernel" in weight.name:
            weight.assign(weight / 4)
    return model
