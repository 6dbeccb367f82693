"""What a released version stored still resumes, predicts and hits."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, fit, from_logits, mlp, seeded
from released import recipes
from released.recipes import IMAGES, X

FOLDER = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("error:Skipping")


def restored(name, suffix, make):
    if suffix == ".keras":
        return keras.saving.load_model(FOLDER / f"{name}.keras")
    distiller = make()
    seeded(distiller.teacher, 9)
    distiller.load_weights(FOLDER / f"{name}.weights.h5")
    return distiller


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("name", ["distiller", "with_other_losses"])
def test_a_distiller_resumes(name, suffix):
    distiller = restored(name, suffix, getattr(recipes, name))
    assert_close(recipes.train(distiller), EXPECTED[name]["history"], 1e-4)
    assert_close(distiller(IMAGES), np.array(EXPECTED[name]["outputs"]), 1e-4)


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("name", ["default", "no teacher"])
def test_one_with_default_settings_resumes(name, suffix):
    def make():
        teacher, losses = (mlp(1), None) if name == "default" else (None, [])
        return recipes.with_defaults(teacher, mlp(2), from_logits(), distillation_losses=losses)

    distiller = restored(name.replace(" ", "_"), suffix, make)
    assert_close(recipes.train(distiller, X), EXPECTED[name], 1e-4)


@pytest.mark.parametrize("name", ["ensemble", "specialist", "combined"])
def test_a_composite_model_predicts(name):
    model = keras.saving.load_model(FOLDER / f"{name}.keras")
    assert_close(model.predict(X, verbose=0), np.array(EXPECTED[name]))


@pytest.mark.parametrize("teacher", EXPECTED["cache"])
def test_a_cache_folder_hits(tmp_path, teacher):
    distiller, *data = recipes.cached_runs(shutil.copytree(FOLDER / "cache", tmp_path / "c"))[
        teacher
    ]
    assert_close(fit(distiller, *data)["loss"], EXPECTED["cache"][teacher])
    cache = distiller.teacher_cache
    if cache.misses and [keras.__version__, tf.__version__] != EXPECTED["versions"]:
        pytest.skip("This Keras or TensorFlow traces the teacher to other operations.")
    assert (cache.hits, cache.misses) == (16, 0)
