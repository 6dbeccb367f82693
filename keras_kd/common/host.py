"""Keep work on the CPU, where the data is, so that nothing is copied back from a GPU."""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Tree


def on_host() -> contextlib.AbstractContextManager:
    return tf.device("CPU:0")


def for_each_on_host(function: Callable[[Tree], Tree], eager: bool) -> Callable[[Sequence], list]:
    """Maps a function over the local replicas' batches as an input pipeline would: without XLA."""
    traced = function if eager else TraceCache(function)

    def mapped(batches: Sequence[Tree]) -> list[Tree]:
        with on_host():
            return list(map(traced, batches))

    return mapped
