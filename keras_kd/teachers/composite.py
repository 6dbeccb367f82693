"""The base of the models that are made of the user's models."""

import copy
import os
from collections.abc import Iterator
from typing import Any, Self

import keras
from keras import tree

from keras_kd.common.private_api import tracked_layers
from keras_kd.common.types import Tree
from keras_kd.probing import taps
from keras_kd.probing.preprocessing import Pipeline


class Composite(keras.Model):
    """Hands its input on as it is, and saves the models inside. A subclass gives `arguments`."""

    def __init__(self, name: str, trainable: bool) -> None:
        super().__init__(name=name, trainable=trainable, dtype="float32", autocast=False)

    def arguments(self) -> dict[str, Any]:
        """What `__init__` needs to make this model again, besides its name."""
        raise NotImplementedError

    @property
    def members_on_input(self) -> list[keras.Model]:
        """The models inside that always get the whole batch."""
        return []

    def declare_inputs_of(self, inner: keras.Model) -> None:
        """Takes on the inputs that `inner` declares, if any, which builds and checks the model."""
        declared = taps.declared_inputs(inner)
        if declared is not None and not Pipeline(inner).preprocesses:
            inputs = tree.map_structure(
                lambda x: keras.KerasTensor(x.shape, x.dtype, x.sparse, x.ragged), declared
            )
            self(inputs)
            self.inputs = tree.flatten(inputs)

    def build(self, input_shape: Tree) -> None:
        """The models inside build themselves. Without this, Keras would trace them to find out."""

    def compute_mask(self, inputs: Tree, previous_mask: Tree) -> None:
        """The models inside decide what becomes of a mask."""

    def save(
        self,
        filepath: str | os.PathLike,
        overwrite: bool = True,
        zipped: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.save`. Models inside that share a layer are stored with a copy each."""
        model = separate_copy(self) if share_layers(self) else self
        keras.Model.save(model, filepath, overwrite, zipped, **kwargs)

    def save_assets(self, folder: str) -> None:
        check_loadable(self.name, self)

    def get_config(self) -> dict[str, Any]:
        arguments = keras.saving.serialize_keras_object(self.arguments())
        return arguments | {"name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


def share_layers(parts: Tree) -> bool:
    """Whether two parts hold one layer. Keras would store it once, and fail to load it twice."""
    layers = [layer for part in _taken_apart(parts) for layer in tracked_layers(part)]
    return len(set(layers)) < len(layers)


def check_loadable(name: str, parts: Tree) -> None:
    """For `save_assets`, which Keras calls on every way to a `.keras` file."""
    if share_layers(parts):
        raise ValueError(
            f"Keras could not load this file, because parts of '{name}' share a layer. Its own "
            "`save` separates a teacher and an ensemble's members. Otherwise, give each part its "
            "own layer, or use `save_weights`."
        )


def separate_copy(part: Any) -> Any:
    """A copy of a layer or model in which no two models of a `Composite` share anything."""
    if isinstance(part, Composite):
        arguments = tree.map_structure(separate_copy, part.arguments())
        return type(part)(name=part.name, trainable=part.trainable, **arguments)
    return copy.deepcopy(part) if isinstance(part, keras.Layer) else part


def _taken_apart(parts: Tree) -> Iterator[keras.Layer]:
    for part in tree.flatten(parts):
        if isinstance(part, Composite):
            yield from _taken_apart(part.arguments())
        elif isinstance(part, keras.Layer):
            yield part
