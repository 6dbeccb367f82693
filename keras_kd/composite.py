"""The base of the models that are made of the user's models."""

from typing import Any, Self

import keras
from keras import tree

from keras_kd import taps
from keras_kd.types import Tree


class Composite(keras.Model):
    """Hands its input on as it is, and saves the models inside. A subclass gives `arguments`."""

    def __init__(self, name: str, trainable: bool) -> None:
        super().__init__(name=name, trainable=trainable, dtype="float32", autocast=False)

    def arguments(self) -> dict[str, Any]:
        """What `__init__` needs to make this model again, besides its name."""
        raise NotImplementedError

    def declare_inputs_of(self, inner: keras.Model) -> None:
        """Takes on the inputs that `inner` declares, if any, which builds and checks the model."""
        if (declared := taps.declared_inputs(inner)) is not None:
            inputs = tree.map_structure(
                lambda x: keras.KerasTensor(x.shape, x.dtype, x.sparse, x.ragged), declared
            )
            self(inputs)
            self.inputs = tree.flatten(inputs)

    def build(self, input_shape: Tree) -> None:
        """The models inside build themselves. Without this, Keras would trace them to find out."""

    def compute_mask(self, inputs: Tree, previous_mask: Tree) -> None:
        """The models inside decide what becomes of a mask."""

    def get_config(self) -> dict[str, Any]:
        arguments = keras.saving.serialize_keras_object(self.arguments())
        return arguments | {"name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))
