"""Deal a global batch out to the replicas, and collect it again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.types import Strategy, Tensor, Tree
from keras_kd.distribute.workers import exchange, from_every_worker, has_workers, local_ids


def is_distributed(dataset: Any) -> bool:
    return isinstance(dataset, tf.distribute.DistributedDataset)


def kept_on_host(strategy: Strategy, dataset: Any) -> Any:
    """This worker's share of the data, not yet sent to a device: the cache has to read it first."""
    if is_distributed(dataset) or not has_workers(strategy):
        return dataset  # `split` deals its batches out.
    options = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    return strategy.experimental_distribute_dataset(dataset, options)


def local_spec(spec: Tree) -> Tree:
    """One replica's part of a distributed data set's element spec."""

    def first(leaf: tf.TypeSpec) -> tf.TypeSpec:
        distributed = issubclass(leaf.value_type, tf.distribute.DistributedValues)
        return tf.nest.flatten(leaf, expand_composites=True)[0] if distributed else leaf

    return tree.map_structure(first, spec, none_is_leaf=False)


def split(strategy: Strategy, batch: Tree) -> tuple[Sequence[Tree], Sequence[Tensor | None]]:
    """Returns each local replica's rows and whether they count: 1, 0, or `None` on one device.

    An empty replica would turn BatchNorm to NaN, and a filler row would bend a synchronised one.
    So the rows are dealt out anew. With fewer rows than replicas, each replica runs all of them,
    which leaves the statistics as they are, and only the first one's count.
    """
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return [batch], [None]
    local = len(strategy.extended.worker_devices)
    if any(isinstance(x, tf.distribute.DistributedValues) for x in tree.flatten(batch)):
        batches = strategy.experimental_local_results(batch)
    else:  # This process's whole batch.
        batches = [batch, *[take_rows(batch, slice(0))] * (local - 1)]
    sizes = np.concatenate(exchange(strategy, [count_rows(x) for x in batches]))
    if sizes.all():
        return batches, [tf.constant(1.0)] * local
    whole = gather(strategy, batches)
    ids = local_ids(strategy)
    if sizes.sum() < replicas:
        return [whole] * local, [tf.constant(float(i == 0)) for i in ids]
    ends = -(np.arange(replicas + 1) * -sizes.sum() // replicas)  # The first get any spare rows.
    return [take_rows(whole, slice(*ends[i : i + 2])) for i in ids], [tf.constant(1.0)] * local


def counted_rows(values: Tree, counted: Tensor | None) -> Tree:
    """`values` without the rows that `split` copied, for metrics that take no weights."""
    if counted is None:
        return values
    return take_rows(values, slice(tf.where(counted > 0, tf.int32.max, 0)))


def gather(strategy: Strategy, batches: Sequence[Tree]) -> Tree:
    """The global batch, in the data's order, from each local replica's part."""
    parts = [part for batch in batches for part in from_every_worker(strategy, batch)]
    filled = [part for part in parts if count_rows(part)] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    return tree.map_structure(lambda *x: tf.concat(x, 0), *filled, none_is_leaf=False)
