"""The tensors inside an attention layer: its maps, queries, keys and values."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_kd.common.interception import class_of, intercept, walk
from keras_kd.common.private_api import attach_mask, mask_of, sublayers
from keras_kd.common.types import Tensor, Tree

PARTS = "attention", "query", "key", "value"
_SCORES = "return_attention_scores"


def attention_in(layer: keras.Layer) -> keras.Layer | None:
    """The layer itself, or the one attention layer of a block. Of a decoder's two, its own."""
    found = {path: x for path, x in [("", layer), *walk(layer)] if parts_of(x)}
    if len(found) > 1:
        found = {path: x for path, x in found.items() if "self" in path}
    return next(iter(found.values())) if len(found) == 1 else None


def parts_of(layer: keras.Layer) -> dict[str, keras.Layer]:
    """The layers that make each of `PARTS`, by the names that Keras and KerasHub give them."""
    named = {
        "attention" if isinstance(x, keras.layers.Softmax) else x.name: x for x in sublayers(layer)
    }
    return {name: named[name] for name in PARTS} if named.keys() >= set(PARTS) else {}


@contextlib.contextmanager
def opened(layers: Iterable[keras.Layer]) -> Iterator[dict[keras.Layer, list[Tensor | None]]]:
    """Makes attention layers compute their maps, which a fused kernel would not.

    Yields for each layer the mask of its queries in each of its runs.
    """
    masks: dict[keras.Layer, list[Tensor | None]] = {layer: [] for layer in layers}

    def unfused(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        signature = inspect.signature(class_of(layer).call)
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        masks[layer].append(_query_mask(given))
        if _SCORES not in signature.parameters or given.get(_SCORES):
            return call(*args, **kwargs)
        output, _, *cache = call(*args, **kwargs | {_SCORES: True})
        return (output, *cache) if cache else output

    with intercept(masks, unfused):
        yield masks


def as_tap(part: str, tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Maps as (batch, queries, heads, keys); a projection as (batch, positions, width)."""
    batch, sizes = tf.shape(tensor)[0], tensor.shape
    if part == "attention":
        shape = [batch, math.prod(sizes[1:-2]), tf.shape(tensor)[-2], tf.shape(tensor)[-1]]
        maps = tf.ensure_shape(tf.reshape(tensor, shape), (None, shape[1], *sizes[-2:]))
        result = tf.transpose(maps, (0, 2, 1, 3))
        result.is_attention = True
    else:
        result = tf.reshape(tensor, [batch, tf.shape(tensor)[1], math.prod(sizes[2:])])
        result = tf.ensure_shape(result, (*sizes[:2], None))
    attach_mask(result, mask)
    return result


def _query_mask(given: dict[str, Any]) -> Tensor | None:
    """Keras's mask, and in self-attention the positions to which any other may attend."""
    query = given.get("query", next(iter(given.values())))
    masks = [given.get("query_mask"), mask_of(query)]
    if (pairs := given.get("attention_mask")) is not None and given.get("value", query) is query:
        pairs = tf.cast(pairs, tf.bool)
        attended = tf.reduce_any(pairs, list(range(pairs.shape.rank > 2, pairs.shape.rank - 1)))
        masks.append(tf.broadcast_to(attended, tf.shape(query)[:2]))
    known = [tf.cast(mask, tf.bool) for mask in masks if mask is not None]
    return tf.ensure_shape(tf.reduce_all(known, axis=0), query.shape[:2]) if known else None
