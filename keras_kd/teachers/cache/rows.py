"""A batch as single rows: their keys, their bytes, and whether they stand alone."""

import functools
import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.types import Tensor, Tree
from keras_kd.teachers.cache.fingerprint import UnsafeToCache

# What a model that needs one fixed batch size raises on another.
BATCH_ERRORS = (tf.errors.OpError, TypeError, ValueError)
_PROBED_ROWS = 4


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


def take(batch: Tree, indices: Sequence[int]) -> Tree:
    return tree.map_structure(lambda x: tf.gather(x, list(indices)), batch, none_is_leaf=False)


def first(batch: Tree) -> Tree:
    """A few rows to try things on."""
    return tree.map_structure(lambda x: x[:_PROBED_ROWS], batch, none_is_leaf=False)


class Layout:
    """Keys and bytes for the inputs of one signature, whose targets look like `example`."""

    def __init__(self, signature: tuple, example: Tree) -> None:
        self._structure = tree.map_structure(lambda _: 0, example)
        self._record = _record_of(example)
        description = repr((signature, self._record.descr)).encode()
        # As a Python string, the method would send every call down TensorFlow's slow path.
        self._fingerprint = functools.partial(tf.fingerprint, method=tf.constant("farmhash64"))
        self._salt = np.frombuffer(hashlib.sha256(description).digest(), np.uint64)[0]

    def keys(self, inputs: Tree) -> list[int]:
        if isinstance(inputs, tf.Tensor):
            digests = self._fingerprint(inputs)
        else:
            parts = [self._fingerprint(leaf) for leaf in tree.flatten(inputs) if leaf is not None]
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
        leaves = [tf.constant(records[name]) for name in self._record.names or ()]
        return tree.pack_sequence_as(self._structure, leaves)


def check_independent(function: Callable[[Tree], Tree], inputs: Tree, tolerance: float) -> None:
    """Raises unless a row's answer is the same alone, among others, and among strange others.

    Args:
        function: From a batch to its answers.
        inputs: A real batch.
        tolerance: See `answers_match`.
    """
    sample = first(inputs)
    count = next(len(x) for x in tree.flatten(sample) if x is not None)
    mixed = tree.map_structure(lambda x: tf.concat([_strange(x), x], 0), sample, none_is_leaf=False)
    try:
        expected = function(sample)
        pairs = [
            (take(expected, [count - 1]), function(take(sample, [count - 1]))),
            (expected, take(function(mixed), range(count, 2 * count))),
        ]
        same = all(answers_match(*pair, tolerance) for pair in pairs)
    except BATCH_ERRORS as error:
        raise UnsafeToCache("the teacher cannot run on other batches than the real ones") from error
    if not same:
        raise UnsafeToCache("the teacher's answer for a row depends on the other rows")


def answers_match(first: Tree, second: Tree, tolerance: float) -> bool:
    """Whether two sets of answers differ by at most `tolerance` times the largest value."""
    for a, b in zip(tree.flatten(first), tree.flatten(second), strict=True):
        if a.shape != b.shape:
            return False
        if a.dtype.is_floating:  # Top classes may swap on a tie, but follow from these.
            a, b = (tf.cast(x, tf.float32).numpy() for x in (a, b))
            scale = np.abs(a[np.isfinite(a)]).max(initial=0.0)
            if not np.allclose(a, b, rtol=0, atol=tolerance * scale):
                return False
    return True


def _strange(x: Tensor) -> Tensor:
    """Rows that move a batch's mean, maximum and longest text, yet are valid input."""
    if x.dtype == tf.string:
        return tf.strings.join([x] * 3, separator=" ")
    if x.dtype.is_floating or x.dtype == tf.uint8:
        return x * 3 + 1
    return tf.zeros_like(x)


def _record_of(targets: Tree) -> np.dtype:
    leaves = enumerate(tree.flatten(targets))
    return np.dtype([(f"f{i}", x.dtype.as_numpy_dtype, tuple(x.shape[1:])) for i, x in leaves])
