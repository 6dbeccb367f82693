"""The code of the manual and of the docstrings runs, and the links lead somewhere."""

import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    ROOT,
    from_logits,
    integers,
    mirrored,
    normal,
    padded_tokens,
    transformer,
)
from keras import layers

import keras_kd as kd

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    name: thing
    for module in (kd, kd.callbacks, kd.data, kd.losses, kd.specialists, kd.teachers)
    for name in module.__all__
    if callable(thing := getattr(module, name))
}


def blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def network(width, name):
    stages = [layers.Conv2D(width, 2, 2, activation="relu", name=f"stage{i}") for i in (1, 2, 3)]
    backbone = keras.Sequential(stages, name="backbone")
    head = [layers.GlobalAveragePooling2D(name="pooled"), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((16, 16, 3)), backbone, *head], name=name)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x.read_text())], ids=lambda x: x.stem)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    run(page.read_text(), str(page), tmp_path, monkeypatch)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_real_signature_and_an_example_that_runs(name, tmp_path, monkeypatch):
    thing = PUBLIC[name]
    methods = [x for key, x in vars(thing).items() if inspect.isfunction(x) and key[0] != "_"]
    for function in [thing, *methods]:
        parameters = inspect.signature(function).parameters.values()
        assert all(x.kind is not x.VAR_POSITIONAL for x in parameters), function
    arguments = inspect.signature(thing).parameters.keys() - {"name", "trainable", "kwargs"}
    text = inspect.getdoc(thing)
    assert arguments and all(re.search(rf"\b{argument}[:,]", text) for argument in arguments)
    assert name in "".join(blocks(text))
    run(text, name, tmp_path, monkeypatch)


def run(text, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strategy = mirrored(3)
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: strategy)
    x, y = normal(32, 16, 16, 3), integers(CLASSES, 32)
    names = {name: network(6, name) for name in ("teacher", "other_teacher")}
    names |= {name: network(4, name) for name in ("student", "alone")}
    names["teacher"].save("teacher.keras")
    before = names["teacher"].get_weights()
    names |= {"keras": keras, "kd": kd, "tf": tf, "x": x, "y": y}
    names |= {"x_test": x - 1, "y_test": y, "unlabelled": x + 1}
    names |= {
        "batches": tf.data.Dataset.from_tensor_slices((x, y)).batch(16),
        "loss": from_logits(),
        "make_student": lambda: network(4, "student"),
    }
    if "coder" in "".join(blocks(text)):
        for kind in "encoder", "decoder":
            names[kind] = transformer(1, 2, heads=4, causal=kind == "decoder")
            names[f"small_{kind}"] = transformer(2, causal=kind == "decoder")
        names["tokens"] = padded_tokens(8, 6)
    for block in blocks(text):
        exec(compile(block, name, "exec"), names)
    np.testing.assert_equal(names["teacher"].get_weights(), before)
    assert all(np.isfinite(weight).all() for weight in names["student"].get_weights())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_lists_every_page_and_loss():
    readme, losses = (ROOT / "README.md").read_text(), (ROOT / "docs/losses.md").read_text()
    assert all(f"(docs/{page.name})" in readme for page in PAGES[1:])
    assert {name for name in kd.losses.__all__ if f"`{name}" not in losses} == set()
