"""What an exact resume needs besides the weights: the JSON that is stored as `keras_kd`."""

import contextlib
import json
from collections.abc import Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kd.common.types import Tree
from keras_kd.training.setup import Setup

FORMAT_VERSION = 1


def write_state(setup: Setup, store: MutableMapping[str, Any]) -> None:
    builds = [layer.get_build_config() for layer in setup.layers]
    state = {
        "format_version": FORMAT_VERSION,
        "builds": keras.saving.serialize_keras_object(builds),
        "optimizer_built": setup.optimizer is not None and setup.optimizer.built,
        "weight_shapes": _weight_shapes(setup),
        "auto_weights": setup.auto_weights.values,
        "auto_steps": setup.auto_weights.steps,
        "random_states": [seed.numpy().tolist() for seed in setup.random_states()],
        "data_seed": setup.data.seed,
        "x_spec": _stored_specs(setup.data.x_spec),
    }
    store["keras_kd"] = np.frombuffer(json.dumps(state).encode(), np.uint8)


def read_state(setup: Setup, store: MutableMapping[str, Any]) -> None:
    """Keras loads this before the layers, so it can make the adapters and the optimizer's slots."""
    if "keras_kd" not in list(store.keys()):
        raise ValueError(
            "This file holds no Distiller. Load one model's weights into `distiller.student` or "
            "`distiller.teacher`."
        )
    state = json.loads(np.asarray(store["keras_kd"]).tobytes())
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError("A newer keras_kd wrote this file. Upgrade to load it.")
    builds = keras.saving.deserialize_keras_object(state["builds"])
    if len(builds) != len(setup.layers):
        raise ValueError("This file is that of a Distiller with other losses or preprocessing.")
    with setup.strategy.scope():
        for layer, build in zip(setup.layers, builds, strict=True):
            if build and not layer.built:
                layer.build_from_config(build)
    for role, shapes in _weight_shapes(setup).items():
        if shapes != state["weight_shapes"][role]:
            raise ValueError(f"The weights in this file are those of another {role}.")
    if state["optimizer_built"] and setup.optimizer is not None:
        setup.build_optimizer()
    for seed, value in zip(setup.random_states(), state["random_states"], strict=True):
        seed.assign(value)
    setup.auto_weights.assign(state["auto_weights"], state["auto_steps"])
    setup.data.seed = state.get("data_seed")
    setup.data.x_spec = _loaded_specs(state.get("x_spec"))


@contextlib.contextmanager
def undone_on_error(setup: Setup) -> Iterator[None]:
    """Gives every variable its old value back if the block raises."""
    variables = [variable for layer in setup.layers for variable in layer.variables]
    variables += [*setup.trainable_variables(), *getattr(setup.optimizer, "variables", [])]
    before = [variable.numpy() for variable in variables]  # A GPU may have no room for them.
    auto_weights = setup.auto_weights.values, setup.auto_weights.steps
    try:
        yield
    except Exception:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)
        setup.auto_weights.assign(*auto_weights)
        raise


def random_states(*models: keras.Model) -> list[keras.Variable]:
    """The seeds of dropout and other random layers, which Keras does not save."""
    weights = {id(weight) for model in models for weight in model.weights}
    return [v for model in models for v in model.variables if id(v) not in weights]


def _weight_shapes(setup: Setup) -> dict[str, list[list[int]]]:
    return {role: sorted(list(w.shape) for w in x.weights) for role, x in setup.models.items()}


def _stored_specs(specs: Tree) -> Any:
    """Each spec as a string, since Keras cannot load one."""
    texts = keras.tree.map_structure(
        lambda x: json.dumps([x.shape.as_list(), x.dtype.name]), specs, none_is_leaf=False
    )
    return keras.saving.serialize_keras_object(texts)


def _loaded_specs(stored: Any) -> Tree:
    texts = keras.saving.deserialize_keras_object(stored)
    return keras.tree.map_structure(
        lambda x: tf.TensorSpec(*json.loads(x)), texts, none_is_leaf=False
    )
