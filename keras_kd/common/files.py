"""Write a file whole or not at all."""

import contextlib
import os
import posixpath
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[str]:
    """Yields a path to write at. If the block succeeds, the result is renamed to `path`."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    # A fixed name, so that the next write clears what a killed one left.
    staging = posixpath.join(folder, f".{name}.partial")
    tf.io.gfile.makedirs(staging)
    try:
        yield posixpath.join(staging, name)
        for written in tf.io.gfile.listdir(staging):  # Sharded weights are several files.
            source, target = posixpath.join(staging, written), posixpath.join(folder, written)
            tf.io.gfile.rename(source, target, overwrite=True)
    finally:
        tf.io.gfile.rmtree(staging)
