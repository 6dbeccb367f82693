"""The one reducer: masks and sample weights, applied to values for each example or position."""

from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from keras_kd.common.types import Tensor


class Sum(NamedTuple):
    """A mean before its division, so that replicas and batches can be added up exactly."""

    total: Tensor
    count: Tensor


def reduce(values: Tensor, masks: Iterable[Tensor | None], weights: Tensor | None) -> Sum:
    """Keras's default reduction: the weighted sum, over the number of unmasked values."""
    if weights is not None:
        weights = align(weights, values)
        values = tf.where(tf.equal(weights, 0), 0.0, values * weights)  # Zero times NaN is NaN.
    keep = joint_mask(masks, values)
    if keep is not None:
        return Sum(tf.reduce_sum(tf.where(keep, values, 0.0)), tf.reduce_sum(_floats(keep)))
    if values.shape.rank > 1:
        values = tf.reduce_mean(values, axis=list(range(1, values.shape.rank)))
    return Sum(tf.reduce_sum(values), _floats(tf.shape(values)[0]))


def joint_mask(masks: Iterable[Tensor | None], like: Tensor) -> Tensor | None:
    """True where no mask is false or zero, in the shape of `like`. `None` if there is no mask."""
    aligned = [tf.not_equal(align(mask, like), 0) for mask in masks if mask is not None]
    if not aligned:
        return None
    return tf.reduce_all([tf.broadcast_to(mask, tf.shape(like)) for mask in aligned], axis=0)


def cleared(tensor: Tensor, keep: Tensor | None) -> Tensor:
    """`tensor` with zeros, and no gradient, where `keep` is false. That has its leading axes."""
    if keep is None:
        return tensor
    return tf.where(_expand(keep, tensor.shape.rank), tensor, tf.zeros((), tensor.dtype))


def align(weights: Tensor, values: Tensor) -> Tensor:
    """Makes weights broadcast against values, matching axes from the batch onwards.

    Weights for positions that the values do not have become one weight for each example.
    """
    weights = _floats(weights)
    shared = min(weights.shape.rank, values.shape.rank)
    weights, wanted = _collapse(weights, shared), values.shape[1:shared]
    if not weights.shape[1:].is_compatible_with(wanted):
        weights = _collapse(weights, 1)
    elif not (wanted.is_fully_defined() and weights.shape[1:].is_fully_defined()):
        given, shape = weights, tf.shape(values)[:shared]
        weights = tf.cond(
            tf.reduce_all(tf.equal(tf.shape(given), shape)),
            lambda: given,
            lambda: tf.broadcast_to(_expand(_collapse(given, 1), shared), shape),
        )
    return _expand(weights, values.shape.rank)


def per_example(weights: Tensor) -> Tensor:
    return _collapse(_floats(weights), 1)


def _collapse(weights: Tensor, rank: int) -> Tensor:
    """Drops the axes past `rank`. Zeros stay out of the mean, so padding does not lower it."""
    if weights.shape.rank <= rank:
        return weights
    axes = list(range(rank, weights.shape.rank))
    nonzero = tf.reduce_sum(_floats(tf.not_equal(weights, 0)), axes)
    return tf.math.divide_no_nan(tf.reduce_sum(weights, axes), nonzero)


def _expand(weights: Tensor, rank: int) -> Tensor:
    missing = rank - weights.shape.rank
    return weights[(..., *[None] * missing)] if missing else weights


def _floats(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32)
