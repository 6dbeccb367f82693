"""The layers that take each position's hidden state to its scores, which a loss can run apart."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import layers

from keras_kd.common.interception import all_layers, class_of, intercept
from keras_kd.common.private_api import mask_of
from keras_kd.common.types import Tensor, Tree

WIDE = 2048  # Classes, from which a position's scores outweigh all else that is kept of it.


@dataclasses.dataclass(frozen=True)
class Projection:
    """A model's last layers. They are called, as a soft cap or a LoRA is not in their matrix."""

    stack: tuple[keras.Layer, ...]
    is_vocabulary: bool  # Whether its classes are the tokens that the model reads.

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        weights = {id(w): w for layer in self.stack for w in layer.trainable_weights}
        return list(weights.values())

    @property
    def is_linear(self) -> bool:
        """Whether it gives logits. A soft cap does not change that."""
        found = (getattr(getattr(x, "layer", x), "activation", None) for x in self.stack)
        squashes = any(isinstance(layer, layers.Softmax) for layer in self.stack)
        return not squashes and set(found) <= {None, keras.activations.linear}

    def __call__(self, hidden: Tensor) -> Tensor:
        """(positions, width) -> (positions, classes)."""
        head, *activations = self.stack
        if _is_masked_head(head):
            scores = head(hidden[None], tf.range(tf.shape(hidden)[0])[None])[0]
        elif isinstance(head, layers.ReversibleEmbedding):
            scores = head(hidden, reverse=True)
        else:
            scores = (head.layer if isinstance(head, layers.TimeDistributed) else head)(hidden)
        for activation in activations:
            scores = activation(scores)
        return scores


class Projected(NamedTuple):
    projection: Projection
    states: Tensor
    positions: Tensor | None = None  # Those that a masked language model scores.

    def hidden(self) -> Tensor:
        """(batch, positions, width)."""
        if self.positions is None:
            return self.states
        return tf.gather(self.states, self.positions, batch_dims=1)


@contextlib.contextmanager
def follow_projections(model: keras.Model) -> Iterator[Callable[[Tensor], Projected | None]]:
    """Yields a function that tells how any sequence of scores made inside the block came about."""
    found: dict[int, tuple[Tensor, Projected]] = {}  # Holds the tensor, so its id stays taken.
    inner = all_layers(model)
    vocabularies = {x.input_dim for x in inner if isinstance(x, layers.Embedding)}

    def find(tensor: Tensor) -> Projected | None:
        return found[id(tensor)][1] if id(tensor) in found else None

    def follow(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        output = call(*args, **kwargs)
        x, *rest = *args, *(kwargs[key] for key in ("inputs", "mask_positions") if key in kwargs)
        if not (isinstance(x, tf.Tensor) and x.shape.rank == output.shape.rank == 3):
            return output
        if layer in heads and x.dtype.is_floating:
            projection = Projection((layer,), output.shape[-1] in vocabularies)
            found[id(output)] = output, Projected(projection, x, *rest[: _is_masked_head(layer)])
        elif (last := find(x)) and _acts_on_each_position(layer, x, rest, kwargs):
            longer = dataclasses.replace(last.projection, stack=(*last.projection.stack, layer))
            found[id(output)] = output, last._replace(projection=longer)
        return output

    heads = {x for x in inner if _is_head(x, vocabularies) and x.activity_regularizer is None}
    activations = [x for x in inner if heads and class_of(x) in (layers.Activation, layers.Softmax)]
    with intercept([*heads, *activations], follow):
        yield find


def _is_head(layer: keras.Layer, vocabularies: set[int]) -> bool:
    dense = layer.layer if class_of(layer) is layers.TimeDistributed else layer
    if class_of(dense) is layers.Dense:
        return dense.units >= WIDE or dense.units in vocabularies
    return isinstance(layer, layers.ReversibleEmbedding) or _is_masked_head(layer)


def _is_masked_head(layer: keras.Layer) -> bool:
    return keras.saving.get_registered_name(class_of(layer)) == "keras_hub>MaskedLMHead"


def _acts_on_each_position(layer: keras.Layer, x: Tensor, rest: list, kwargs: dict) -> bool:
    if isinstance(layer, layers.Softmax):
        return layer.axis == -1 and not rest and kwargs.get("mask") is None and mask_of(x) is None
    stock = vars(keras.activations).values()
    return isinstance(layer, layers.Activation) and layer.activation in stock
