"""The rows on which an exported file is calibrated and checked, in the form of its signature."""

import contextlib
import math
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.batches import batches, holds_arrays
from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.specs import any_batch_like
from keras_kd.common.strings import with_text_as_tensors
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.runtimes.base import Runtime, as_identifier
from keras_kd.teachers.external.hosted import as_numpy
from keras_kd.teachers.trials import BATCH_ERRORS

_BATCH = 16
_OPEN_SIZES = 8, 64, 224  # To try, where the signature leaves a size open.


def read(data: Tree, count: int, signature: Tree, visible: Callable[[Tree], Tree]) -> list[Tree]:
    """About `count` rows of any data source. Arrays may be sorted, so theirs are spread out."""
    if holds_arrays(data := with_text_as_tensors(data)):
        data = take_rows(data, slice(0, None, math.ceil(max(count_rows(data), 1) / count)))
    found: list[Tree] = []
    for x, _, _ in batches(data, None, _BATCH, count, verbose=False):
        if (fitted := _fitted(visible(x), signature)) is None:
            raise ValueError(
                f"`data` must be inputs like the file's, {signature}. Received: {any_batch_like(x)}"
            )
        found.append(fitted)
        if sum(map(count_rows, found)) >= count:
            break
    return found


def at_hand(seen: Tree, signature: Tree, student: Pipeline) -> list[Tree]:
    """Rows that the Distiller has seen, or else made-up ones that the student takes, if any."""
    if seen is not None and (fitted := _fitted(seen, signature)) is not None:
        return [fitted]
    for size in _OPEN_SIZES if signature is not None else ():
        rows = tree.map_structure(lambda spec, size=size: _made_up(spec, size), signature)
        with contextlib.suppress(*BATCH_ERRORS), keras.StatelessScope():
            student(rows)
            return [rows]
    return []


def as_feed(x: Tree, signature: Tree) -> dict[str, np.ndarray]:
    """By the names that TensorFlow gives the inputs."""
    leaves = tree.flatten(as_numpy(x))
    names = [getattr(spec, "name", "") for spec in tree.flatten(signature)]
    numbered = (f"args_0_{i}".removesuffix("_0") for i in range(len(leaves)))
    return dict(zip(names if all(names) else numbered, leaves, strict=True))


def for_file(x: Tree, signature: Tree, runtime: Runtime) -> Tree:
    feed = as_feed(x, signature)
    named = runtime.inputs.keys() <= {*feed, *map(as_identifier, feed)}
    return feed if named else list(feed.values())


def _fitted(x: Tree, signature: Tree) -> Tree:
    """`x` with the signature's structure and types, as a model would take it, or `None`."""
    if signature is None:
        return x
    specs = tree.flatten(signature)
    if isinstance(x, Mapping):
        keys = sorted(signature) if isinstance(signature, Mapping) else [s.name for s in specs]
        x = [x[key] for key in keys] if x.keys() >= set(keys) else x
    leaves = tree.flatten(x)
    if len(leaves) != len(specs) or not all(isinstance(leaf, tf.Tensor) for leaf in leaves):
        return None
    fitted = []
    for leaf, spec in zip(leaves, specs, strict=True):
        leaf = leaf[..., None] if spec.shape[leaf.ndim :] == [1] else leaf
        same_kind = (leaf.dtype == tf.string) == (spec.dtype == tf.string)
        if not (same_kind and spec.shape[1:].is_compatible_with(leaf.shape[1:])):
            return None
        fitted.append(tf.cast(leaf, spec.dtype))
    return tree.pack_sequence_as(signature, fitted)


def _made_up(spec: tf.TensorSpec, open_size: int) -> Tensor:
    shape = [spec.shape[0] or 3, *(size or open_size for size in spec.shape[1:])]
    if spec.dtype.is_floating or spec.dtype == tf.uint8:
        largest = 1 if spec.dtype.is_floating else 256
        return tf.cast(largest * np.random.default_rng(0).random(shape), spec.dtype)
    return tf.fill(shape, "a few words") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)
