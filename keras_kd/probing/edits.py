"""Tell cheaply whether a model may compute something else than when it was traced.

A trace reads the weights as they are, but freezes all else: a `Normalization`'s statistics, a
vocabulary, a `Rescaling`'s factor, and whether a layer has LoRA or is quantised.
"""

import operator
from collections.abc import Callable, Iterable

import keras

from keras_kd.common.interception import all_layers, class_of

STOCK_LAYERS = {x for x in vars(keras.layers).values() if isinstance(x, type)}
STOCK_LAYERS = STOCK_LAYERS - {keras.layers.Lambda} | {keras.Sequential}
_STOCK_ACTIVATIONS = [None, *filter(callable, vars(keras.activations).values())]


class Snapshot:
    """Notices an assignment to any attribute of some layers, or of the layers inside them."""

    def __init__(self, parts: Iterable[keras.Layer]) -> None:
        self._layers = [layer for part in parts for layer in (part, *all_layers(part))]
        self._values = self._read()

    def differs(self) -> bool:
        values = self._read()
        return len(values) != len(self._values) or any(map(operator.is_not, values, self._values))

    def _read(self) -> list[object]:
        values: list[object] = []
        for layer in self._layers:
            values += vars(layer).values()
        return values


def has_custom_code(part: Callable) -> bool:
    """Whether a layer or function runs code that is not Keras's, which may read anything."""
    if not isinstance(part, keras.Layer):
        return True
    return not all(map(_is_stock, [part, *all_layers(part)]))


def _is_stock(layer: keras.Layer) -> bool:
    known = class_of(layer) in STOCK_LAYERS or isinstance(layer, keras.Function)
    return known and getattr(layer, "activation", None) in _STOCK_ACTIVATIONS
