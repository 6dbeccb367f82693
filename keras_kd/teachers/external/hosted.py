"""Teachers that run on the host, outside TensorFlow.

Such a teacher is consulted before a graph runs, and its answers enter that graph as arguments. Its
exceptions then stay its own, and it may run TensorFlow itself, which inside a graph can deadlock.
"""

import abc
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.checks import check_choice
from keras_kd.common.rows import count_rows
from keras_kd.common.scopes import outside_any_strategy
from keras_kd.common.specs import any_batch_like
from keras_kd.common.types import Tensor, Tree
from keras_kd.runtimes.base import BareCall
from keras_kd.teachers.external.base import External, StandIn


class Hosted(External):
    """A teacher from NumPy to NumPy."""

    is_opaque = False  # Whether its answers can change with nothing else to show for it.

    def __init__(self, data_format: str | None) -> None:
        formats = None, "channels_last", "channels_first"
        self.data_format = check_choice("data_format", data_format, formats)
        self.answer_spec: Tree = None  # That of the answers that were last `met`.
        self.is_half_precision = False

    @abc.abstractmethod
    def identity(self) -> str:
        """Names its answers in the cache, as they are now."""

    @abc.abstractmethod
    def __call__(self, x: Tree) -> Any:
        """Its answers for a batch of NumPy arrays, as they come."""

    def bare_call(self, x: Tree) -> BareCall:
        """Its call on this batch, for timing."""
        return BareCall(lambda: self(x))

    @functools.cached_property
    def stand_in(self) -> HostedModel:
        return HostedModel(self, self.name)

    @property
    def model(self) -> keras.Model:
        return self.stand_in

    def consult(self, inputs: Tree) -> Tree:
        """Its answers for a batch of tensors, in float32 with their channels last."""
        raw = outside_any_strategy(self, as_numpy(inputs))
        answers = self._arrays(raw)
        rows = count_rows(inputs)
        if answers is None or any(x.shape[:1] != (rows,) for x in tree.flatten(answers)):
            shapes = answers is not None and tree.map_structure(lambda x: str(x.shape), answers)
            raise ValueError(
                f"The teacher '{self.name}' must give an array of numbers, or a dict of them, with "
                f"a row for each of the {rows} in its batch. Received: {shapes or type(raw)}"
            )
        return tree.map_structure(self._tensor, answers)

    def meet(self, inputs: Tree) -> None:
        """Learns what its answers look like, without which it cannot be traced."""
        self.answer_spec = any_batch_like(self.consult(inputs))

    def _arrays(self, raw: Any) -> Tree:
        """Leaves out what holds no numbers, such as a Hugging Face model's cache of keys."""
        if isinstance(raw, Mapping):
            items = ((str(key), self._arrays(value)) for key, value in raw.items())
            return {key: value for key, value in items if value is not None} or None
        if isinstance(raw, tuple):
            return [value for value in map(self._arrays, raw) if value is not None] or None
        if hasattr(raw, "detach"):  # PyTorch's, whose bfloat16 NumPy cannot take.
            self.is_half_precision |= raw.is_floating_point() and raw.element_size() == 2
            raw = raw.detach().cpu().float()
        if not (hasattr(raw, "__array__") or isinstance(raw, list)):
            return None
        array = np.asarray(raw)
        self.is_half_precision |= "float16" in array.dtype.name
        return None if array.dtype.kind in "OSU" else array

    def _tensor(self, array: np.ndarray) -> Tensor:
        if self.data_format == "channels_first" and array.ndim > 2:
            array = np.moveaxis(array, 1, -1)
        return tf.constant(array.astype("float32", copy=False))


class _Supplied(threading.local):
    def __init__(self) -> None:
        self.answers: dict[Hosted, Tree] = {}


_supplied = _Supplied()


@contextlib.contextmanager
def supplying(hosts: Sequence[Hosted], answers: Sequence[Tree]) -> Iterator[None]:
    """Inside the block, the hosts' models give these answers, and consult nothing."""
    before = _supplied.answers
    _supplied.answers = before | dict(zip(hosts, answers, strict=True))
    try:
        yield
    finally:
        _supplied.answers = before


class HostedModel(StandIn):
    source: Hosted

    def __init__(self, source: Hosted, name: str) -> None:
        super().__init__(source, name)
        self.supports_jit = False

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        if self.source in _supplied.answers:
            return _supplied.answers[self.source]
        return self.source.consult(inputs) if tf.executing_eagerly() else self._in_graph(inputs)

    def _in_graph(self, inputs: Tree) -> Tree:
        """Shows a trace the answers' shapes, and the inputs that they are made from."""
        if (specs := self.source.answer_spec) is None:
            raise ValueError(
                f"The teacher '{self.source.name}' cannot be traced before it has seen real rows."
            )
        flat = tree.flatten(specs)
        outputs = tf.py_function(
            lambda *leaves: tree.flatten(
                self.source.consult(tree.pack_sequence_as(inputs, leaves))
            ),
            tree.flatten(inputs),
            [spec.dtype for spec in flat],
        )
        for output, spec in zip(outputs, flat, strict=True):
            output.set_shape((count_rows(inputs), *spec.shape[1:]))
        return tree.pack_sequence_as(specs, outputs)


def as_numpy(batch: Tree) -> Tree:
    """Copies, which the teacher may change."""

    def array(x: Tensor) -> np.ndarray:
        return (tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x).numpy()

    return tree.map_structure(array, batch, none_is_leaf=False)
