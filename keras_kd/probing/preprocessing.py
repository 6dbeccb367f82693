"""From the batch's `x` to one model's input."""

from collections.abc import Callable

import keras

from keras_kd.common.types import Tree


def preprocess(model: keras.Model, given: Callable | None, x: Tree, training: bool) -> Tree:
    """Applies the user's preprocessing, or else the one that the model's `predict` would."""
    if isinstance(given, keras.Layer):
        return given(x, training=training)
    if given is not None:
        return given(x)
    return x if own_preprocessor(model) is None else _as_predict_does(model, x)


def is_preprocessed(model: keras.Model, given: Callable | None = None) -> bool:
    return given is not None or own_preprocessor(model) is not None


def own_preprocessor(model: keras.Model) -> keras.Layer | None:
    """A KerasHub task's. Its `fit` and `predict` apply it, but a call of the model does not."""
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def _as_predict_does(model: keras.Model, x: Tree) -> Tree:
    advice = (
        f"Model '{model.name}' applies its `preprocessor` to the data. Where the data pipeline "
        "does that, set the model's `preprocessor` to None."
    )
    try:
        x, y, _ = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x))
    except Exception as error:
        error.add_note(advice)
        raise
    if y is not None:
        raise ValueError(f"A preprocessor that makes labels belongs in the data pipeline. {advice}")
    return x
