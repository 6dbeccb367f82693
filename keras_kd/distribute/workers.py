"""Several processes: who the chief is, what they tell each other, and who writes files."""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_kd.common.files import atomic_write
from keras_kd.common.host import on_host
from keras_kd.common.types import Strategy, Tree

_GROUP = 2**30  # The key of the workers' hosts. A strategy counts its own up from 1.
_SHORT = 16  # Numbers, that one message holds.


def is_chief(strategy: Strategy) -> bool:
    return not has_workers(strategy) or strategy.extended.should_checkpoint


def has_workers(strategy: Strategy) -> bool:
    return strategy.num_replicas_in_sync > 1 and (
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    )


def wait_for_workers(strategy: Strategy) -> None:
    exchange(strategy, [0])


def exchange(strategy: Strategy, numbers: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Every worker's list of integers."""
    if not has_workers(strategy):
        return [np.asarray(numbers)]
    table = _side_by_side(strategy, [len(numbers), *numbers[: _SHORT - 1]], _SHORT)
    lengths, rows = table[:, 0], table[:, 1:]
    if lengths.max() >= _SHORT:
        rows = _side_by_side(strategy, numbers, 1 << int(lengths.max()).bit_length())
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


@functools.cache
def local_ids(strategy: Strategy) -> list[int]:
    """The numbers of this worker's replicas."""
    ids: list[int] = []
    strategy.experimental_distribute_values_from_function(
        lambda context: ids.append(context.replica_id_in_sync_group)
    )
    return ids


def _side_by_side(
    strategy: Strategy, numbers: Sequence[int] | np.ndarray, width: int
) -> np.ndarray:
    """A row for each worker. `strategy.gather` would trace at every call, and wait for a GPU."""
    ids = local_ids(strategy)
    table = np.zeros((strategy.num_replicas_in_sync // len(ids), width), "int32")
    table[ids[0] // len(ids), : len(numbers)] = numbers
    with on_host():
        return tf.raw_ops.CollectiveReduceV2(
            input=table,
            group_size=len(table),
            group_key=_GROUP,
            instance_key=width,  # An instance keeps its shape.
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        ).numpy()


def from_every_worker(strategy: Strategy, batch: Tree) -> list[Tree]:
    """It travels as bytes, since collectives carry few dtypes."""
    if not has_workers(strategy):
        return [batch]
    columns: list[Iterable] = []
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        if leaf is None:
            columns.append(itertools.repeat(None))
            continue
        sent = np.frombuffer(tf.io.serialize_tensor(leaf).numpy(), "uint8")
        received = [x.astype("uint8").tobytes() for x in exchange(strategy, sent)]
        columns.append([tf.io.parse_tensor(x, leaf.dtype) for x in received])
    rows = zip(*columns, strict=False)
    return [tf.nest.pack_sequence_as(batch, row, expand_composites=True) for row in rows]


def from_chief(strategy: Strategy, text: str) -> str:
    """The chief's `text`, on every worker."""
    return from_every_worker(strategy, tf.constant(text))[0].numpy().decode()


@contextlib.contextmanager
def destination(path: str | os.PathLike, strategy: Strategy, atomic: bool = True) -> Iterator[str]:
    """Yields the path at which this worker should write what belongs at `path`.

    Every worker has to write, because saving reads metrics that are summed over all of them.
    """
    if not is_chief(strategy):
        with tempfile.TemporaryDirectory() as scratch:
            yield str(Path(scratch, Path(path).name))
    elif atomic:
        with atomic_write(path) as staged:
            yield staged
    else:
        yield os.fspath(path)


def worker_callbacks(strategy: Strategy, callbacks: Sequence[keras.callbacks.Callback]) -> list:
    """The callbacks as this worker should run them: only the chief writes logs and backups."""
    if not has_workers(strategy):
        return list(callbacks)
    if not is_chief(strategy):
        writers = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)
        callbacks = [
            _RestoreOnly(x) if isinstance(x, keras.callbacks.BackupAndRestore) else x
            for x in callbacks
            if not isinstance(x, writers)
        ]
    # The chief must not replace or delete a backup that another worker is still reading.
    wait = keras.callbacks.LambdaCallback(on_train_begin=lambda _: wait_for_workers(strategy))
    return [*callbacks, wait]


class _RestoreOnly(keras.callbacks.BackupAndRestore):
    """Restores the chief's backup, then takes part in each save with a folder of its own."""

    def __init__(self, chiefs: keras.callbacks.BackupAndRestore) -> None:
        self._folder = tempfile.TemporaryDirectory()
        super().__init__(f"{self._folder.name}/backup", chiefs.save_freq)
        self._chiefs = chiefs

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._chiefs.set_model(model)

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._chiefs.on_train_begin(logs)
