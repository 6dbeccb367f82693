"""Refuse workers that would not see each row once, because they read the data in other orders."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.graphs import operation_types
from keras_kd.common.private_api import mapped_graphs, shuffle_seeds, stages
from keras_kd.common.types import Strategy, Tensor, Tree
from keras_kd.distribute.workers import exchange

_Policy = tf.data.experimental.AutoShardPolicy
_FILE_READERS = (
    "FixedLengthRecordDataset",
    "TextLineDataset",
    "TFRecordDataset",
    "RecordIODataset",
    "SSTableDataset",
)


class OrderCheck:
    """TensorFlow gives each worker a slice of its own global batch, so all must have the same."""

    def __init__(self) -> None:
        self._seeds: list[tuple[int, int]] = []
        self._first_batch: list[int] = []

    def watch(self, dataset: Any) -> Any:
        """The same data set, which now notes what its first batch holds."""
        if not isinstance(dataset, tf.data.Dataset) or not _is_sliced(dataset):
            return dataset
        self._seeds = list(filter(None, map(shuffle_seeds, stages(dataset))))

        def note(digest: np.ndarray) -> bool:
            self._first_batch = self._first_batch or [zlib.crc32(digest.tobytes()) >> 1]
            return True

        def noted(*parts: Tree) -> Tree:
            digests = [tf.fingerprint(x[None])[0] for x in self._telling(parts)]
            done = tf.numpy_function(note, [tf.concat([tf.zeros(1, tf.uint8), *digests], 0)], bool)
            with tf.control_dependencies([done]):
                parts = tf.nest.map_structure(_identity, parts)
            return parts if isinstance(dataset.element_spec, tuple) else parts[0]

        return dataset.map(tf.autograph.experimental.do_not_convert(noted))

    def check(self, strategy: Strategy) -> None:
        """Call it on every worker, once the first batch has been read."""
        seeds = zlib.crc32(repr(self._seeds).encode()) >> 1
        own, *others = map(list, exchange(strategy, [seeds, *self._first_batch]))
        if (0, 0) in self._seeds or any(other != own for other in others):
            raise ValueError(
                "The workers read the data in different orders. Each takes its slice of the same "
                "global batch, so some rows would be missed and others seen twice. Shuffle with "
                "one seed on all, as in `shuffle(size, seed=0)` or `keras.utils.set_random_seed(0)`"
                ". If each worker has data of its own, set its `auto_shard_policy` to `OFF`."
            )

    def _telling(self, parts: Sequence[Tree]) -> list[Tensor]:
        """What shows the order of the rows. Random augmentation may differ between workers."""
        x, y = (
            [t for t in tree.flatten(parts[i : i + 1]) if isinstance(t, tf.Tensor)] for i in (0, 1)
        )
        return [t for t in y if t.dtype.is_integer] or ([] if self._seeds else y or x)


def _identity(leaf: Any) -> Any:
    return tf.identity(leaf) if isinstance(leaf, tf.Tensor) else leaf


def _is_sliced(dataset: tf.data.Dataset) -> bool:
    """Whether workers share the data by slicing each batch, and not by dealing files out."""
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy != _Policy.AUTO:
        return policy == _Policy.DATA
    graphs = [graph for stage in stages(dataset) for graph in mapped_graphs(stage)]
    kinds = [type(stage).__name__ for stage in stages(dataset)]
    kinds += [kind for graph in graphs for kind in operation_types(graph)]
    return not any(kind.startswith(_FILE_READERS) for kind in kinds)
