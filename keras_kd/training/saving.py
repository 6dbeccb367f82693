"""Saving, loading and exporting a Distiller."""

import json
import os
from collections.abc import MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kd import distribute
from keras_kd.distribute.files import destination
from keras_kd.teachers.composite import check_loadable, separate_copy, share_layers
from keras_kd.training.plan import Side
from keras_kd.training.trainer import Trainer

FORMAT_VERSION = 1


class StoredModel(Trainer):
    """Adds to Keras's files what an exact resume needs, and writes them safely."""

    _teacher: Side

    def export(self, filepath: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Exports the student alone. The arguments are those of `keras.Model.export`."""
        with destination(filepath, self.distribute_strategy, atomic=False) as path:
            self.student.export(path, *args, **kwargs)
        distribute.wait_for_workers(self.distribute_strategy)

    def save(
        self,
        filepath: str | os.PathLike,
        overwrite: bool = True,
        zipped: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.save`, with both models. A kill leaves the last good file."""
        atomic = overwrite and str(filepath).endswith(".keras")
        original = self._teacher
        if share_layers(self._parts()):
            self._teacher = Side(*map(separate_copy, (original.model, original.preprocessing)))
        try:
            with destination(filepath, self.distribute_strategy, atomic) as path:
                super().save(path, overwrite, zipped, **kwargs)
        finally:
            self._teacher = original
        distribute.wait_for_workers(self.distribute_strategy)

    def save_assets(self, folder: str) -> None:
        check_loadable(self.name, self._parts())

    def save_weights(
        self, filepath: str | os.PathLike, overwrite: bool = True, **kwargs: Any
    ) -> None:
        """As `keras.Model.save_weights`, with both models. A kill leaves the last good file."""
        with destination(filepath, self.distribute_strategy, atomic=overwrite) as path:
            super().save_weights(path, overwrite, **kwargs)

    def load_weights(self, filepath: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.load_weights`. If the file does not fit, no weight changes."""
        variables = [*self.variables, *self.teacher.variables]
        variables += getattr(self.optimizer, "variables", [])
        before = [tf.identity(variable.value) for variable in variables]
        auto_weights = self._auto_weights.values, self._auto_weights.steps
        try:
            super().load_weights(filepath, *args, **kwargs)
        except Exception:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
            self._auto_weights.assign(*auto_weights)
            raise

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        builds = [part.get_build_config() for part in self._parts()]
        notes = {
            "format_version": FORMAT_VERSION,
            "builds": keras.saving.serialize_keras_object(builds),
            "optimizer_built": self.optimizer is not None and self.optimizer.built,
            "weight_shapes": self._weight_shapes(),
            "auto_weights": self._auto_weights.values,
            "auto_steps": self._auto_weights.steps,
            "random_states": [state.numpy().tolist() for state in self._random_states()],
        }
        store["keras_kd"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        # Keras loads this before the parts, so it can make the adapters and the optimizer's slots.
        if "keras_kd" not in list(store.keys()):
            raise ValueError(
                "This file holds no Distiller. Load one model's weights into `distiller.student` "
                "or `distiller.teacher`."
            )
        notes = json.loads(np.asarray(store["keras_kd"]).tobytes())
        if notes["format_version"] > FORMAT_VERSION:
            raise ValueError("A newer keras_kd wrote this file. Upgrade to load it.")
        builds = keras.saving.deserialize_keras_object(notes["builds"])
        if len(builds) != len(self._parts()):
            raise ValueError("This file is that of a Distiller with other losses or preprocessing.")
        with self.distribute_strategy.scope():
            for part, build in zip(self._parts(), builds, strict=True):
                if build and not part.built:
                    part.build_from_config(build)
        for role, shapes in self._weight_shapes().items():
            if shapes != notes["weight_shapes"][role]:
                raise ValueError(f"The weights in this file are those of another {role}.")
        if notes["optimizer_built"] and self.optimizer is not None:
            self.build_optimizer()
        for state, value in zip(self._random_states(), notes["random_states"], strict=True):
            state.assign(value)
        self._auto_weights.assign(notes["auto_weights"], notes["auto_steps"])

    def _weight_shapes(self) -> dict[str, list[list[int]]]:
        models = {"teacher": self.teacher, "student": self.student}
        return {role: sorted(list(w.shape) for w in x.weights) for role, x in models.items()}

    def _random_states(self) -> list[keras.Variable]:
        """The seeds of dropout and other random layers, which Keras does not save."""
        models = self, self.teacher
        weights = {id(weight) for model in models for weight in model.weights}
        return [v for model in models for v in model.variables if id(v) not in weights]
