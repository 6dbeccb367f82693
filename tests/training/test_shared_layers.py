"""Parts that share a layer are saved whole."""

import keras
import pytest
from helpers import CLASSES, assert_close, chain, compiled, logs_of, mlp, normal
from keras import layers

import keras_kd as kd

X = normal(16, 6)


def on(shared, seed):
    return chain((6,), shared, layers.Dense(CLASSES), seed=seed)


SHARERS = {
    "both models": lambda x: compiled(on(x, 1), on(x, 2)),
    "both preprocessings": lambda x: compiled(
        mlp(1), mlp(2), teacher_preprocessing=x, student_preprocessing=x
    ),
    "the student and the teacher's preprocessing": lambda x: compiled(
        mlp(1), on(x, 2), teacher_preprocessing=x
    ),
    "the teacher and its preprocessing": lambda x: compiled(
        on(x, 1), mlp(2), teacher_preprocessing=x
    ),
    "the teacher's members": lambda x: compiled(kd.Ensemble([on(x, 1), on(x, 3)]), mlp(2)),
}


@pytest.mark.parametrize("sharers", SHARERS)
def test_a_distiller(tmp_path, sharers):
    distiller = SHARERS[sharers](layers.Dense(6, trainable=False))
    parts = distiller.teacher, distiller.teacher_preprocessing
    expected = logs_of(distiller, X)
    distiller.save(tmp_path / "shared.keras")
    assert_close(logs_of(keras.saving.load_model(tmp_path / "shared.keras"), X), expected)
    assert (distiller.teacher, distiller.teacher_preprocessing) == parts


def test_a_file_that_could_not_be_loaded_is_not_written(tmp_path):
    shared = layers.Dense(6)
    distiller = compiled(mlp(1), on(shared, 2), student_preprocessing=shared)
    with pytest.raises(ValueError, match="use `save_weights`"):
        distiller.save(tmp_path / "shared.keras")
    assert not list(tmp_path.iterdir())


def test_other_ways_to_such_a_file_raise(tmp_path):
    shared = layers.Dense(6, trainable=False)
    around = keras.Sequential([keras.Input((6,)), kd.Ensemble([on(shared, 1), on(shared, 2)])])
    for model in SHARERS["both models"](shared), around:
        with pytest.raises(ValueError, match="share a layer"):
            keras.saving.save_model(model, tmp_path / "shared.keras")


def test_an_ensemble_and_one_inside_it(tmp_path):
    shared = layers.Dense(6)
    first = on(shared, 1)
    inner = kd.Ensemble([first, on(shared, 2)], mean="geometric")
    ensemble = kd.Ensemble([inner, first], member_weights=[3, 1], name="outer")
    ensemble.save(tmp_path / "shared.keras")
    loaded = keras.saving.load_model(tmp_path / "shared.keras")
    assert_close(loaded(X), ensemble(X))
    assert loaded.name == "outer"
