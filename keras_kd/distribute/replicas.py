"""What a replica does inside a step, so that all together act as one device."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.private_api import added_losses, default_strategy
from keras_kd.common.types import Tensor, Tree


def total(values: Tensor) -> Tensor:
    """The sum over all replicas. Call it inside a step."""
    context = tf.distribute.get_replica_context()
    return context.all_reduce("SUM", values) if context.num_replicas_in_sync > 1 else values


def on_global_batch(function: Callable[..., Tensor], *arguments: Tree) -> Tensor:
    """Calls `function` on the rows of all replicas, and returns this replica's rows of its result.

    The rows are padded into place and summed, as `all_gather`'s gradient assumes equal batches.
    """
    context = tf.distribute.get_replica_context()
    replicas, index = context.num_replicas_in_sync, context.replica_id_in_sync_group
    if replicas == 1:
        return function(*arguments)
    rows = tf.shape(tree.flatten(arguments)[0])[0]
    sizes = tf.cast(total(tf.one_hot(index, replicas) * tf.cast(rows, tf.float32)), tf.int32)
    before, after = tf.reduce_sum(sizes[:index]), tf.reduce_sum(sizes[index + 1 :])

    def gather(x: Tensor) -> Tensor:
        padded = tf.pad(tf.cast(x, tf.float32), [[before, after]] + [[0, 0]] * (x.shape.rank - 1))
        return tf.ensure_shape(tf.cast(total(padded), x.dtype), (None, *x.shape[1:]))

    whole = tree.map_structure(gather, arguments, none_is_leaf=False)
    return function(*whole)[before : before + rows]


def as_only_replica() -> contextlib.AbstractContextManager:
    """Inside, code runs as on one device: a loss is a plain mean, and a weight its first copy."""
    if not tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return tf.distribute.ReplicaContext(default_strategy(), replica_id_in_sync_group=0)


def own_added_losses(model: keras.Model) -> contextlib.AbstractContextManager:
    """Keeps this replica's `add_loss` values apart from those of the other local replicas.

    They share the layers' lists, and take turns wherever BatchNorm synchronises.
    """
    layers = [model, *all_layers(model)]

    def keep(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        before = [(added_losses(x), added_losses(x)[:]) for x in layers]
        output = call(*args, **kwargs)
        for shared, own in before:
            shared[:] = own
        return output

    several = tf.distribute.get_replica_context().num_replicas_in_sync > 1
    return intercept([x for x in layers if several and getattr(x, "synchronized", False)], keep)


def average_statistics(model: keras.Model) -> None:
    """Keeps unsynchronised BatchNorm's moving statistics the same on all replicas.

    Keras lets each replica keep its own, so workers would end up with different models.
    """
    replicas = tf.distribute.get_replica_context().num_replicas_in_sync
    norms = [x for x in all_layers(model) if isinstance(x, keras.layers.BatchNormalization)]
    moving = [
        w for x in norms if x.trainable and not x.synchronized for w in x.non_trainable_weights
    ]
    if replicas > 1 and moving:
        means = total([weight / replicas for weight in moving])
        for weight, mean in zip(moving, means, strict=True):
            weight.assign(mean)
