"""A KerasHub model comes back as the same class, with a smaller config."""

import keras
import numpy as np
import pytest
from helpers import assert_close
from hub import tiny
from hub.tiny import IMAGES, TEXTS, TOKENS, keras_hub, models
from students.networks import multiply_adds

import keras_kd as kd

# name: (the teacher, its data)
TASKS = {
    "BERT": (lambda: tiny.text_classifier("Bert"), TEXTS),
    "DistilBERT": (tiny.text_classifier, np.array(TEXTS)),
    "RoBERTa": (lambda: tiny.text_classifier("Roberta"), TOKENS),
    "GPT-2": (tiny.gpt2, TEXTS),
    "Llama": (tiny.llama, TOKENS),
    "Llama, tied": (lambda: tiny.llama("Llama", tie_word_embeddings=True), TOKENS),
    "Mistral": (lambda: tiny.llama("Mistral"), TOKENS),
    "Qwen": (lambda: tiny.llama("Qwen"), TOKENS),
    "ViT": (tiny.vit, IMAGES),
}


def inputs_of(task, x):
    x = keras.utils.unpack_x_y_sample_weight(task.preprocess_samples(x))[0]
    return keras.tree.map_structure(keras.ops.convert_to_tensor, x)


def error(student, teacher, x):
    """As a share of the variance of the teacher's outputs."""
    inputs = inputs_of(teacher, x)
    ours, theirs = student(inputs).numpy(), teacher(inputs).numpy()
    real = np.asarray(inputs["padding_mask"], bool) if theirs.ndim == 3 else slice(None)
    return np.mean((ours - theirs)[real] ** 2) / theirs[real].var(axis=0).mean()


@pytest.mark.parametrize("name", TASKS)
def test_depth_the_mlp_and_the_hidden_width_with_its_heads(name):
    make, x = TASKS[name]
    student = kd.shrink(teacher := make(), x, width=0.5, depth=0.5, verbose=False)
    assert type(student) is type(teacher) and student.preprocessor is teacher.preprocessor
    old, new = teacher.backbone.get_config(), student.backbone.get_config()
    changed = {key for key in old if new[key] != old[key]}
    assert len(changed) >= 4 and all(2 * new[key] == old[key] for key in changed)
    cut = error(student, teacher, x)
    assert cut < 0.6 * error(tiny.lively(student, seed=2), teacher, x)


@pytest.mark.parametrize(
    ("make", "x"), [TASKS["BERT"], (tiny.resnet, IMAGES)], ids=["BERT", "ResNet"]
)
def test_a_cost_is_kept_and_the_student_makes_a_preset(make, x, tmp_path):
    teacher = make()
    inputs = inputs_of(teacher, x)
    student = kd.shrink(teacher, x, 0.5, verbose=False)
    assert 0.4 < multiply_adds(student, inputs) / multiply_adds(teacher, inputs) <= 0.5
    student.save_to_preset(str(tmp_path))
    loaded = type(teacher).from_preset(str(tmp_path))
    assert_close(loaded(inputs_of(loaded, x)), student(inputs))


def test_idle_blocks_go_and_the_student_generates_what_the_teacher_does():
    teacher = tiny.gpt2()
    for index in 0, 2:
        for weight in teacher.backbone.transformer_layers[index].weights:
            weight.assign(weight * ("output" not in weight.path))
    student = kd.shrink(teacher, TEXTS, depth=0.5, verbose=False)
    own = models.GPT2Backbone(**tiny.SIZES | {"num_layers": 2}, num_heads=4, max_sequence_length=8)
    kd.inherit(teacher.backbone, own, TOKENS, verbose=False)
    assert_close(own(TOKENS), teacher.backbone(TOKENS), 1e-4)
    for model in teacher, student:
        model.compile(sampler="greedy", run_eagerly=True)
    assert student.generate("a b", max_length=7) == teacher.generate("a b", max_length=7)


def test_a_backbone_keeps_its_outputs_unless_a_width_is_asked_for():
    teacher = tiny.text_classifier().backbone
    by_cost, by_width = (
        kd.shrink(teacher, TOKENS, **x, verbose=False) for x in ({"cost": 0.5}, {"width": 0.5})
    )
    assert type(by_cost) is type(by_width) is models.DistilBertBackbone
    assert (by_cost.hidden_dim, by_width.hidden_dim, by_width.num_heads) == (32, 16, 2)


def test_a_backbone_and_a_block_inside_the_users_own_model():
    backbone = tiny.text_classifier(num_layers=2).backbone
    block = keras_hub.layers.TransformerEncoder(32, 2, name="block")
    hidden = keras.layers.Dense(16, "relu", name="own")(backbone(backbone.input))
    teacher = keras.Model(backbone.input, keras.layers.Dense(3)(block(hidden)[:, 0]))
    student = kd.shrink(teacher, TOKENS, width=0.5, verbose=False)
    assert student.get_layer(backbone.name).hidden_dim == 16
    assert (student.get_layer("own").units, student.get_layer("block").intermediate_dim) == (16, 16)


def test_a_backbone_that_is_not_known_points_to_inherit():
    teacher = models.FNetBackbone(16, 2, 8, 16)
    with pytest.raises(ValueError, match=r"kd\.inherit.*FNetBackbone"):
        kd.shrink(teacher, TOKENS, 0.5)
