"""Tell which tensors of a traced pass have their channels first."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.types import Tensor, Tree

_ENDS_CHANNELS_FIRST = (keras.layers.Dense, keras.layers.Permute, keras.layers.Reshape)


@contextlib.contextmanager
def follow_channel_order(model: keras.Model) -> Iterator[Callable[[Tensor], bool]]:
    """Yields a test of whether a tensor traced inside the block has its channels first.

    A tensor has the channel order of the nearest layer before it that states one, so a ReLU or a
    residual sum has that of its convolution.
    """
    stated: dict[tf.Operation, bool] = {}

    def note(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        output = call(*args, **kwargs)
        if tf.is_symbolic_tensor(output):
            stated[output.op] = _states_channels_first(layer)
        return output

    def channels_first(tensor: Tensor) -> bool:
        rank = tensor.shape.rank
        while stated and rank > 2 and tf.is_symbolic_tensor(tensor):
            if tensor.op in stated or tensor.op.type == "Transpose":
                return stated.get(tensor.op, False)
            tensor = next((x for x in tensor.op.inputs if x.shape.rank == rank), None)
        return False

    layers = [
        layer
        for layer in all_layers(model)
        if hasattr(layer, "data_format") or isinstance(layer, _ENDS_CHANNELS_FIRST)
    ]
    with intercept(layers if any(map(_states_channels_first, layers)) else [], note):
        yield channels_first


def _states_channels_first(layer: keras.Layer) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"
