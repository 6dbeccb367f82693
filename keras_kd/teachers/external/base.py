"""The base of the teachers that are not Keras models."""

import abc
from typing import Any, Self

import keras

from keras_kd.common.types import Tree


class External(abc.ABC):
    """It is saved by its config alone. Taps, heads, masks and ensembles work on its `model`."""

    name: str

    @property
    @abc.abstractmethod
    def model(self) -> keras.Model:
        """The Keras model that gives its answers."""

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Plain values, from which `from_config` makes it without opening or running anything."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class StandIn(keras.Model):
    """The Keras model of an external teacher. It has no weights."""

    def __init__(self, source: External, name: str) -> None:
        super().__init__(name=name.replace("/", "_"), dtype="float32", autocast=False)
        self.source = source
        self.built = True

    def compute_mask(self, inputs: Tree, previous_mask: Tree) -> None:
        """A Keras mask does not reach such a teacher. One among its inputs does."""
