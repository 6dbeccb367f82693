"""A batch as single rows: their keys, and their targets as bytes."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.host import on_host
from keras_kd.common.types import Tree
from keras_kd.teachers.base import UnsafeToCache


def signature_of(inputs: Tree) -> tuple | None:
    """The names, types and row shapes of a batch, or `None` if it does not come in dense rows."""
    single = isinstance(inputs, tf.Tensor)
    leaves = [((), inputs)] if single else tree.flatten_with_path(inputs)
    leaves = [(path, leaf) for path, leaf in leaves if leaf is not None]
    if not all(isinstance(leaf, tf.Tensor) for _, leaf in leaves):
        return None
    shapes = [tuple(leaf.shape) for _, leaf in leaves]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0] or not shapes[0][0]:
        return None
    return tuple((p, x.dtype.name, s[1:]) for (p, x), s in zip(leaves, shapes, strict=True))


class RowCodec:
    """Keys and bytes for the inputs of one signature, whose targets look like `example`."""

    def __init__(self, signature: tuple, example: Tree) -> None:
        self._structure = tree.map_structure(lambda _: 0, example)
        self._record = _record_of(example)
        description = repr((signature, self._record.descr)).encode()
        # As a Python string, the method would send every call down TensorFlow's slow path.
        with on_host():
            self._fingerprint = functools.partial(tf.fingerprint, method=tf.constant("farmhash64"))
        self._salt = np.frombuffer(hashlib.sha256(description).digest(), np.uint64)[0]

    def keys(self, inputs: Tree) -> list[int]:
        with on_host():
            if isinstance(inputs, tf.Tensor):
                digests = self._fingerprint(inputs)
            else:
                parts = [self._fingerprint(x) for x in tree.flatten(inputs) if x is not None]
                digests = self._fingerprint(tf.concat(parts, axis=1))
        return (digests.numpy().view(np.uint64)[:, 0] ^ self._salt).tolist()

    def pack(self, targets: Tree) -> list[bytes]:
        if _record_of(targets) != self._record:
            raise UnsafeToCache("the shape of the teacher's answer depends on the batch")
        leaves = tree.flatten(targets)
        records = np.empty(len(leaves[0]), self._record)
        for name, leaf in zip(self._record.names or (), leaves, strict=True):
            records[name] = leaf.numpy()
        return list(map(bytes, records.view(np.uint8).reshape(len(records), -1)))

    def unpack(self, rows: Sequence[bytes]) -> Tree:
        records = np.frombuffer(b"".join(rows), self._record)
        with on_host():
            leaves = [tf.constant(records[name]) for name in self._record.names or ()]
        return tree.pack_sequence_as(self._structure, leaves)


def _record_of(targets: Tree) -> np.dtype:
    if sum(x.shape[1:].num_elements() * x.dtype.size for x in tree.flatten(targets)) >= 2**31:
        raise UnsafeToCache("one row of the teacher's answer takes 2 GiB or more")
    leaves = enumerate(tree.flatten(targets))
    return np.dtype([(f"f{i}", x.dtype.as_numpy_dtype, tuple(x.shape[1:])) for i, x in leaves])
