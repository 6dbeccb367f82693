"""The `tf.TypeSpec`s on which models are built and traced."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import tree

from keras_kd.common.types import Tree


def spec_of(values: Tree) -> Tree:
    return tree.map_structure(tf.type_spec_from_value, values, none_is_leaf=False)


def any_batch_like(x: Tree) -> Tree:
    """The spec of batches of any size, with rows like those of `x`."""
    return tree.map_structure(
        lambda leaf: tf.TensorSpec((None, *leaf.shape[1:]), leaf.dtype), x, none_is_leaf=False
    )


def traced_spec(function: Callable[[Tree], Tree], spec: Tree) -> Tree:
    """The spec of what `function` gives for an argument like `spec`."""
    traced = tf.function(function, autograph=False).get_concrete_function(spec)
    return spec_of(traced.structured_outputs)


def can_build_on(spec: Any, every_size: bool) -> bool:
    """Whether a spec says enough to build on. A generator's or `py_function`'s may not."""
    shape = getattr(spec, "shape", None)
    if shape is None or shape.rank is None:
        return False
    needed = shape[1:] if every_size else shape[1:][-1:] if spec.dtype.is_floating else shape[:0]
    return needed.is_fully_defined()


def holds_strings(x: Tree) -> bool:
    return any(getattr(leaf, "dtype", None) == tf.string for leaf in tree.flatten(x))


def has_labels(y: Tree) -> bool:
    """False for `None`, and for the stand-ins of `repairs.empty_labels`."""
    return any(x is not None and tuple(x.shape[1:]) != (0,) for x in tree.flatten(y))
