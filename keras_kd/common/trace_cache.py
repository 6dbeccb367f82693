"""Trace a function once for each form of its argument, and call the traces cheaply."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from keras import tree

from keras_kd.common.private_api import flat_call
from keras_kd.common.specs import holds_strings
from keras_kd.common.types import Tensor, Tree


class _Trace(NamedTuple):
    specs: list[tf.TypeSpec]
    call: Callable[[Sequence[Tensor]], Tree]


class TraceCache:
    """A `tf.function` of one nested argument, whose sizes turn dynamic once they have varied.

    TensorFlow matches a nested argument to its trace on every call, which takes as long as a
    small student's whole step. This looks the trace up by the shapes.

    Args:
        function: What to trace.
        xla: Whether to compile it, unless its argument has strings, which XLA has not.
        any_worker: For a function with all-reduces: from whether this worker needs a new trace to
            whether any does. Workers number their all-reduces as they trace, so one that traced
            alone would hang the job. The batch size is then always dynamic, because synchronised
            BatchNorm makes one all-reduce fewer where it is static.
    """

    def __init__(
        self,
        function: Callable[[Tree], Tree],
        xla: bool = False,
        any_worker: Callable[[bool], bool] | None = None,
    ) -> None:
        self._function, self._xla, self._any_worker = function, xla, any_worker
        self._by_ranks: dict[tuple, _Trace] = {}
        self._by_shapes: dict[tuple, _Trace] = {}

    def __call__(self, argument: Tree) -> Tree:
        paths, leaves = zip(*tree.flatten_with_path(argument), strict=True)
        tensors = [x for x in leaves if x is not None]
        key = paths, *(None if x is None else (type(x), x.dtype, x.shape) for x in leaves)
        if self._any_worker or key not in self._by_shapes:
            ranks = paths, *(None if x is None else (x.dtype, x.shape.rank) for x in leaves)
            self._by_shapes[key] = self._trace_for(argument, tensors, ranks)
        return self._by_shapes[key].call(tensors)

    def _trace_for(self, argument: Tree, tensors: Sequence[Tensor], ranks: tuple) -> _Trace:
        specs = list(map(_any_rows if self._any_worker else tf.type_spec_from_value, tensors))
        if last := self._by_ranks.get(ranks):
            pairs = zip(specs, last.specs, strict=True)
            specs = [new.most_specific_common_supertype([old]) or new for new, old in pairs]
        needed = last is None or specs != last.specs
        if self._any_worker(needed) if self._any_worker else needed:
            self._by_ranks[ranks] = self._trace(argument, specs)
        return self._by_ranks[ranks]

    def _trace(self, argument: Tree, specs: list[tf.TypeSpec]) -> _Trace:
        def of_tensors(*tensors: Tensor) -> Tree:
            remaining = iter(tensors)
            return self._function(
                tree.pack_sequence_as(holes, [x and next(remaining) for x in flat])
            )

        holes = tree.map_structure(lambda _: True, argument, none_is_leaf=False)
        flat = tree.flatten(holes)
        function = tf.function(
            of_tensors, autograph=False, jit_compile=self._xla and not holds_strings(specs)
        )
        traced = function.get_concrete_function(*specs)
        results = tf.nest.flatten(traced.structured_outputs)
        dense = all(isinstance(x, tf.TensorSpec | tf.Tensor) for x in [*specs, *results])
        if dense and not self._any_worker:  # An all-reduce captures a new key for every call.
            return _Trace(specs, flat_call(traced))
        return _Trace(specs, lambda tensors: traced(*tensors))


def _any_rows(x: Tensor) -> tf.TypeSpec:
    if isinstance(x, tf.Tensor) and x.shape.rank:
        return tf.TensorSpec((None, *x.shape[1:]), x.dtype)
    return tf.type_spec_from_value(x)
