"""Follow padding masks through recurrent layers, which drop them in Keras 3.16."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import tree

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.private_api import mask_of
from keras_kd.common.types import Tensor, Tree


@contextlib.contextmanager
def follow_masks(model: keras.Model) -> Iterator[Callable[[Tensor], Tensor | None]]:
    """Yields a function that gives the mask of any tensor made inside the block.

    A recurrent layer still computes its output's mask, but does not attach it. The masks are
    kept on the side, because attaching them would make later layers behave differently in
    training than in the exported student.
    """
    dropped: dict[int, tuple[Tensor, Tensor]] = {}  # Holds the tensor, so its id stays taken.

    def find(tensor: Tensor) -> Tensor | None:
        return dropped[id(tensor)][1] if id(tensor) in dropped else mask_of(tensor)

    def follow(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        outputs = call(*args, **kwargs)
        if not args:
            return outputs
        masks = kwargs.get("mask")
        if masks is None:
            masks = tree.map_structure(find, args[0])
        if any(mask is not None for mask in tree.flatten(masks)):
            output_masks = tree.flatten(layer.compute_mask(args[0], masks))
            for output, mask in zip(tree.flatten(outputs), output_masks, strict=False):
                if mask is not None and find(output) is None:
                    dropped[id(output)] = output, mask
        return outputs

    layers = all_layers(model)
    recurrent = [x for x in layers if isinstance(x, keras.layers.RNN) and not x.supports_masking]
    carriers = [x for x in layers if x.supports_masking and not isinstance(x, keras.Model)]
    with intercept(recurrent + carriers if recurrent else [], follow):
        yield find
