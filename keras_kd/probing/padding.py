"""Padding masks that are inputs, as those of KerasHub's and Hugging Face's models are."""

import re
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.types import Tensor, Tree

# PyTorch's `key_padding_mask` is true at the padding, so it is none of these.
_MASK = re.compile(r"(?P<prefix>.*?)(?<!key_)(padding|attention)_mask")


class PaddingInputs:
    """The masks among a model's inputs, by their names. Each is true at the real tokens."""

    def __init__(self, inputs: Tree, model: keras.Model | None = None) -> None:
        leaves = tree.flatten_with_path(inputs)
        names = ["/".join(map(str, path)) for path, _ in leaves]
        declared = getattr(model, "inputs", None) or []
        if not isinstance(inputs, Mapping) and len(declared) == len(leaves):
            names = [x.name for x in declared]
        self._inputs = {
            name: x
            for name, (_, x) in zip(names, leaves, strict=True)
            if isinstance(x, tf.Tensor) and (x.shape.rank or 0) > 1 and x.dtype != tf.string
        }
        self._prefixes = {x: found["prefix"] for x in self._inputs if (found := _MASK.fullmatch(x))}

    @property
    def names(self) -> list[str]:
        return list(self._prefixes)

    def mask(self, name: str) -> Tensor:
        """(batch, tokens). In a mask for pairs, a token is real if any other may attend to it."""
        mask = tf.cast(self._inputs[name], tf.bool)
        return tf.reduce_any(mask, axis=list(range(1, mask.shape.rank - 1)))

    def check(self) -> None:
        for name in self.names:
            if (least := tf.reduce_min(tf.cast(self._inputs[name], tf.float32))) < 0:
                raise ValueError(
                    f"The input '{name}' must be 1 at tokens and 0 at padding. Make an additive "
                    f"mask from that inside the model. Received: a value of {least:g}"
                )

    def name_for(self, tensor: Tensor, tokens: int | None) -> str | None:
        """The mask of a traced sequence of this length: that of the tokens that it is made from.

        A decoder's states are made from its encoder's tokens too, but have their own positions.
        """
        if not self._prefixes:
            return None
        found = [name for name in self.names if _depends_on(tensor, self._goes_with(name))]
        found = [name for name in found if "decoder" in name] or found
        fitting = [x for x in found if self._inputs[x].shape[-1:].is_compatible_with([tokens])]
        return fitting[0] if len(fitting) == 1 else None

    def _goes_with(self, name: str) -> list[Tensor]:
        """The inputs of this mask's length, whose names no other mask's prefix fits better."""

        def prefix_of(other: str) -> str:
            return max(filter(other.startswith, self._prefixes.values()), key=len, default="")

        length = self._inputs[name].shape[-1:]
        return [
            x
            for other, x in self._inputs.items()
            if prefix_of(other) == self._prefixes[name] and length.is_compatible_with(x.shape[1:2])
        ]


def _depends_on(tensor: Tensor, sources: Sequence[Tensor]) -> bool:
    wanted, seen, waiting = {id(source) for source in sources}, set(), [tensor]
    while waiting:
        if id(x := waiting.pop()) in wanted:
            return True
        if tf.is_symbolic_tensor(x) and x.op not in seen:
            seen.add(x.op)
            waiting += x.op.inputs
    return False
