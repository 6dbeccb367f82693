"""KerasHub's tasks train on what their own `fit` takes, and their attention is found."""

import keras
import numpy as np
import oracle
import pytest
from helpers import assert_close, compiled, fit, from_logits, integers, logs_of, mirrored, seeded
from hub import tiny
from hub.tiny import TEXTS, keras_hub, models

import keras_kd as kd
from keras_kd.losses import AttentionMaps, Hint, MiniLM
from keras_kd.probing import projection

FEW = TEXTS[:12]


@pytest.fixture(params=[16, 2048], ids=["in chunks", "whole"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(projection, "WIDE", request.param)


def masked_model(seed):
    classifier = tiny.text_classifier(seed=seed, num_layers=1, dropout=0.0)
    tokenizer = classifier.preprocessor.tokenizer
    preprocessor = models.DistilBertMaskedLMPreprocessor(
        tokenizer, sequence_length=8, mask_selection_rate=0.4, mask_selection_length=3
    )
    return tiny.lively(models.DistilBertMaskedLM(classifier.backbone, preprocessor), seed)


def test_a_language_model_takes_text_and_makes_its_labels(either_way):
    teacher, student = tiny.gpt2(), tiny.lively(tiny.gpt2(), seed=2)
    teacher.preprocessor.sequence_length = 5  # The student's tokens are the labels.
    x, y, weights = student.preprocessor(FEW)
    real, weights = np.array(x["padding_mask"]), np.array(weights)
    surprise = np.array(keras.losses.sparse_categorical_crossentropy(y, student(x), True))
    distiller = compiled(
        teacher, student, loss=from_logits(), compile={"weighted_metrics": ["accuracy"]}
    )
    logs = logs_of(distiller, FEW)
    assert_close(logs["student_loss"], (surprise * weights)[real].mean())
    assert_close(
        logs["soft_target"], (oracle.soft_target(student(x), teacher(x)) * weights)[real].mean()
    )
    assert_close(logs["accuracy"], np.mean((np.argmax(student(x), -1) == y)[weights]))
    figures = kd.compare({"student": student, "teacher": teacher}, FEW, verbose=False).to_dict()
    assert_close(figures["student"]["perplexity"], np.exp(surprise[weights].mean()))
    history = fit(distiller, FEW, epochs=3, validation_data=FEW[:4])
    assert history["val_loss"][-1] < history["val_loss"][0]


def test_both_masked_models_see_the_same_masks(either_way):
    logs = logs_of(compiled(masked_model(1), masked_model(1), loss=from_logits()), FEW)
    assert logs["soft_target"] < 1e-5 < logs["student_loss"] and logs["agreement"] == 1


def test_a_segmenters_labels_are_resized():
    def segmenter(seed):
        images = keras.Input((4, 4, 3))
        backbone = keras_hub.models.Backbone(images, keras.layers.Conv2D(3, 1)(images))
        task = models.ImageSegmenter(backbone.input, backbone.output)
        converter = keras_hub.layers.ImageConverter((4, 4), scale=0.01)
        task.preprocessor = models.ImageSegmenterPreprocessor(converter, resize_output_mask=True)
        return seeded(task, seed)

    student, x, y = segmenter(2), tiny.IMAGES[:4], integers(3, 4, 16, 16, 1).astype("float32")
    student.compile("sgd", from_logits(), metrics=None)
    logs = logs_of(compiled(segmenter(1), student, loss=from_logits()), x, y)
    assert_close(logs["student_loss"], student.evaluate(x, y, verbose=0, return_dict=True)["loss"])


def test_two_tokenizers_serve_a_loss_on_the_whole_text_only():
    teacher, student = (
        tiny.text_classifier(x, i, num_layers=1) for i, x in enumerate(["Bert", "DistilBert"])
    )
    student.preprocessor.tokenizer.set_vocabulary(tiny.WORDS[:5] + tiny.WORDS[:4:-1])
    expected = oracle.soft_target(student.predict(FEW, verbose=0), teacher.predict(FEW, verbose=0))
    assert_close(logs_of(compiled(teacher, student), FEW)["loss"], expected.mean())
    with pytest.raises(ValueError, match="position by position, but the models read other tokens"):
        fit(compiled(teacher, student, Hint("transformer_layer_*", "transformer_layer_*")), FEW)


@pytest.mark.parametrize("family", ["DistilBert", "GPT-2", "Llama"])
def test_attention_losses_find_their_tensors_and_ignore_padding(family):
    make = {"GPT-2": tiny.gpt2, "Llama": tiny.llama}.get(family, tiny.text_classifier)
    student = tiny.text_classifier(seed=2, num_layers=2, num_heads=2)
    losses = [
        kind("transformer_layer_*", "transformer_layer_*") for kind in (AttentionMaps, MiniLM)
    ]
    distiller = compiled(make(), student, losses)
    short = {key: value[tiny.REAL.sum(1) <= 5][:8] for key, value in tiny.TOKENS.items()}
    logs = logs_of(distiller, short)
    assert logs["attention_maps"] > 0 and logs["minilm"] > 0
    assert_close(logs_of(distiller, {key: value[:, :5] for key, value in short.items()}), logs)
    assert any(tap.endswith("transformer_layer_3[attention]") for tap in kd.list_taps(make()))


def test_text_is_evaluated_on_two_replicas_as_on_one():
    def logs():
        teacher, student = (tiny.lively(tiny.gpt2(), seed) for seed in (1, 2))
        return logs_of(compiled(teacher, student, loss=from_logits()), FEW[:7])

    with mirrored(2).scope():
        found = logs()
    assert_close(found, logs())


def test_a_vits_patches_are_a_map():
    distiller = compiled(
        tiny.vit(), tiny.resnet(), Hint("transformer_block_4", "stack1_block1_out")
    )
    distiller.summary(tiny.IMAGES[:4], print_fn=(lines := []).append)
    assert "(None, 4, 4, 32)" in lines[0] and fit(distiller, tiny.IMAGES[:4])["hint"][0] > 0


def test_samples_are_the_models_own_continuations():
    student, prompts = tiny.lively(tiny.gpt2(), 2), ["a b", "c"]
    samples = kd.data.generated(student, prompts, temperature=1e-4)
    x, _, weights = samples[0]
    student.compile(sampler="greedy")
    assert student.preprocessor.generate_postprocess(x) == student.generate(
        prompts, stop_token_ids=None
    )
    given = np.array(student.preprocessor.generate_preprocess(prompts)["padding_mask"])
    assert not weights[:, :-1][given[:, 1:]].any() and weights.any(axis=1).all()
    assert fit(compiled(tiny.gpt2(), student), samples)["loss"][0] > 0
