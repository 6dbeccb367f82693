"""Write a file whole or not at all, and only on the chief."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Iterator

import tensorflow as tf

from keras_kd import distribute
from keras_kd.common.types import Strategy


@contextlib.contextmanager
def destination(path: str | os.PathLike, strategy: Strategy, atomic: bool = True) -> Iterator[str]:
    """Yields the path at which this worker should write what belongs at `path`.

    Every worker has to write, because saving reads metrics that are summed over all of them.
    """
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    if not distribute.is_chief(strategy):
        with tempfile.TemporaryDirectory() as scratch:
            yield posixpath.join(scratch, name)
    elif not atomic:
        yield os.fspath(path)
    else:
        # A fixed name, so that the next write clears what a killed one left.
        staging = posixpath.join(folder, f".{name}.partial")
        tf.io.gfile.makedirs(staging)
        try:
            yield posixpath.join(staging, name)
            for written in tf.io.gfile.listdir(staging):
                source, target = posixpath.join(staging, written), posixpath.join(folder, written)
                tf.io.gfile.rename(source, target, overwrite=True)
        finally:
            tf.io.gfile.rmtree(staging)
