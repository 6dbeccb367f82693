"""Trace a function, and run it on every local replica."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.trace_cache import DirectFunction
from keras_kd.common.types import Strategy, Tensor, Tree
from keras_kd.distribute.batches import counted_rows, gather, split
from keras_kd.distribute.replicas import thresholds_shared
from keras_kd.distribute.workers import exchange


class Mode(NamedTuple):
    """How a function is run."""

    eager: bool
    xla: bool


def on_replicas(strategy: Strategy, function: Callable, mode: Mode) -> Callable:
    """Makes a function from one argument for each local replica to one result for each."""
    return _compiled(lambda arguments: _run(strategy, function, arguments), mode)


def step_function(model: keras.Model, step: Callable, mode: Mode) -> Callable:
    """Makes a function from one argument for each local replica to the logs of all replicas."""
    strategy = model.distribute_strategy

    def run(arguments: Sequence[Tree]) -> dict[str, Tensor]:
        with thresholds_shared(model.optimizer, strategy.num_replicas_in_sync):
            logs = _run(strategy, step, arguments)[0]
        return logs | model.get_metrics_result() if strategy.num_replicas_in_sync > 1 else logs

    if strategy.num_replicas_in_sync > 1 and not mode.eager:
        return _TracedTogether(strategy, run)
    return _compiled(run, mode)


def predict_function(model: keras.Model) -> Callable:
    """Keras's `predict_function` for several replicas, none of which gets an empty batch."""
    strategy = model.distribute_strategy
    step = on_replicas(strategy, model.predict_step, Mode(model.run_eagerly, xla=False))

    def predict(batch: Tree) -> Tree:
        batches, shares = split(strategy, batch)
        outputs = map(counted_rows, step(batches), shares)
        return gather(strategy, list(outputs))

    return lambda batches: tree.map_structure(lambda *x: tf.concat(x, 0), *map(predict, batches))


class _TracedTogether:
    """A `tf.function` whose replicas all make the same all-reduces.

    Workers number them as they trace, so a worker that retraced alone would hang the job. And
    synchronised BatchNorm makes one fewer where the batch size is known, so it never is.
    """

    def __init__(self, strategy: Strategy, function: Callable) -> None:
        self._strategy, self._function = strategy, function
        self._specs: dict[tuple, tf.TypeSpec] = {}

    def __call__(self, arguments: Tree) -> Tree:
        leaves = tree.flatten_with_path(arguments)
        specs = {path: _any_rows(x) for path, x in leaves if x is not None}
        if _ranks(specs) == _ranks(self._specs):
            for path, old in self._specs.items():
                specs[path] = specs[path].most_specific_common_supertype([old]) or specs[path]
        if np.any(exchange(self._strategy, [int(specs != self._specs)])):
            signature = tree.pack_sequence_as(arguments, [specs.get(path) for path, _ in leaves])
            function = tf.function(self._function, autograph=False)
            self._specs, self._traced = specs, function.get_concrete_function(signature)
        return self._traced(arguments)


def _ranks(specs: dict[tuple, tf.TypeSpec]) -> dict[tuple, int]:
    return {path: spec.shape.rank for path, spec in specs.items()}


def _any_rows(x: Tensor) -> tf.TypeSpec:
    if isinstance(x, tf.Tensor) and x.shape.rank:
        return tf.TensorSpec((None, *x.shape[1:]), x.dtype)
    return tf.type_spec_from_value(x)


def _compiled(function: Callable, mode: Mode) -> Callable:
    return function if mode.eager else DirectFunction(function, mode.xla)


def _run(strategy: Strategy, function: Callable, arguments: Sequence[Tree]) -> Sequence[Tree]:
    argument = arguments[0]
    if len(arguments) > 1:
        argument = strategy.experimental_distribute_values_from_function(
            lambda context: arguments[context.replica_id_in_sync_group % len(arguments)]
        )
    function = tf.autograph.experimental.do_not_convert(function)
    return strategy.experimental_local_results(strategy.run(function, args=(argument,)))
