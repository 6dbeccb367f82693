"""Deal a global batch out to the replicas, and collect it again."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.private_api import attach_mask, mask_of
from keras_kd.common.types import Strategy, Tensor, Tree
from keras_kd.distribute.workers import exchange, from_every_worker


def local_spec(spec: Tree) -> Tree:
    """One replica's part of a distributed data set's element spec."""

    def first(leaf: tf.TypeSpec) -> tf.TypeSpec:
        distributed = issubclass(leaf.value_type, tf.distribute.DistributedValues)
        return tf.nest.flatten(leaf, expand_composites=True)[0] if distributed else leaf

    return tree.map_structure(first, spec, none_is_leaf=False)


def rows_of(batch: Tree) -> int:
    return next(x for x in tree.flatten(batch) if x is not None).shape[0]


def split(strategy: Strategy, batch: Tree) -> tuple[Sequence[Tree], Sequence[Tensor | None]]:
    """Returns each local replica's rows and its share: 1, 0 for a copy, or `None` on one device.

    An empty replica would turn BatchNorm to NaN, and a filler row would bend a synchronised one.
    So the rows are dealt out anew. With fewer rows than replicas, each replica runs all of them,
    which leaves the statistics as they are, and only the first one's count.
    """
    batches = strategy.experimental_local_results(batch)
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return batches, [None]
    local = len(strategy.extended.worker_devices)
    if len(batches) < local:  # From `train_on_batch` and its kin.
        batches = [*batches, *[_slice(batch, 0, 0)] * (local - 1)]
    sizes = np.concatenate(exchange(strategy, [rows_of(x) for x in batches]))
    if sizes.all():
        return batches, [tf.constant(1.0)] * local
    whole = gather(strategy, batches)
    ids = _local_ids(strategy)
    if sizes.sum() < replicas:
        return [whole] * local, [tf.constant(float(i == 0)) for i in ids]
    ends = np.arange(replicas + 1) * sizes.sum() // replicas
    return [_slice(whole, ends[i], ends[i + 1]) for i in ids], [tf.constant(1.0)] * local


def counted_rows(values: Tree, share: Tensor | None) -> Tree:
    """`values` without the rows that `split` copied, for metrics that take no weights."""
    if share is None:
        return values
    end = tf.where(share > 0, tf.int32.max, 0)

    def cut(x: Tensor) -> Tensor:
        rows = x[:end]
        if (mask := mask_of(x)) is not None:
            attach_mask(rows, mask[:end])
        return rows

    return tree.map_structure(cut, values, none_is_leaf=False)


def gather(strategy: Strategy, batches: Sequence[Tree]) -> Tree:
    """The global batch, in the data's order, from each local replica's part."""
    parts = [part for batch in batches for part in from_every_worker(strategy, batch)]
    filled = [part for part in parts if rows_of(part)] or parts[:1]
    return tree.map_structure(lambda *x: tf.concat(x, 0), *filled, none_is_leaf=False)


def _local_ids(strategy: Strategy) -> list[int]:
    ids: list[int] = []
    strategy.experimental_distribute_values_from_function(
        lambda context: ids.append(context.replica_id_in_sync_group)
    )
    return ids


def _slice(batch: Tree, begin: int, end: int) -> Tree:
    return tree.map_structure(lambda x: x[begin:end], batch, none_is_leaf=False)
