"""Pretrained teachers from Hugging Face. It needs the `hub` extra."""

import huggingface_hub
import keras
import keras_hub
import safetensors.numpy

SST2_TOKENS, STSB_TOKENS = 40, 32
_SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def distilbert() -> keras.Model:
    """The SST-2 classifier, with its preprocessor."""
    model = keras_hub.models.TextClassifier.from_preset(f"hf://{_SST2_MODEL}", num_classes=2)
    model.preprocessor.sequence_length = SST2_TOKENS
    # KerasHub leaves the head random.
    stored = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(_SST2_MODEL, "model.safetensors")
    )
    for layer, name in (model.pooled_dense, "pre_classifier"), (model.output_dense, "classifier"):
        layer.set_weights([stored[f"{name}.weight"].T, stored[f"{name}.bias"]])
    return model


def minilm() -> keras.Model:
    """The sentence embedder, with its preprocessor."""
    model = keras_hub.models.TextEmbedder.from_preset("hf://sentence-transformers/all-MiniLM-L6-v2")
    model.preprocessor.sequence_length = STSB_TOKENS
    return model


def resnet(depth: int) -> keras.Model:
    return keras_hub.models.ImageClassifier.from_preset(f"hf://timm/resnet{depth}.a1_in1k")


def distilgpt2() -> keras.Model:
    return keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
