"""Trace a function, and run it on every local replica."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Logs, Strategy, Tree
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


def step_function(
    strategy: Strategy,
    step: Callable,
    mode: Mode,
    optimizer: keras.Optimizer | None,
    read_logs: Callable[[], Logs],
) -> Callable:
    """Makes a function from one argument for each local replica to the logs of all replicas."""
    replicas = strategy.num_replicas_in_sync

    def run(arguments: Sequence[Tree]) -> Logs:
        with thresholds_shared(optimizer, replicas):
            logs = _run(strategy, step, arguments)[0]
        return logs | read_logs() if replicas > 1 else logs

    def any_worker(needs_trace: bool) -> bool:
        return bool(np.any(exchange(strategy, [int(needs_trace)])))

    if replicas > 1 and not mode.eager:
        return TraceCache(run, any_worker=any_worker)
    return _compiled(run, mode)


def predict_function(model: keras.Model) -> Callable:
    """Keras's `predict_function` for several replicas, none of which gets an empty batch."""
    strategy = model.distribute_strategy
    step = on_replicas(strategy, model.predict_step, Mode(model.run_eagerly, xla=False))

    def predict(batch: Tree) -> Tree:
        batches, counted = split(strategy, batch)
        outputs = map(counted_rows, step(batches), counted)
        return gather(strategy, list(outputs))

    return lambda batches: tree.map_structure(lambda *x: tf.concat(x, 0), *map(predict, batches))


def _compiled(function: Callable, mode: Mode) -> Callable:
    return function if mode.eager else TraceCache(function, mode.xla)


def _run(strategy: Strategy, function: Callable, arguments: Sequence[Tree]) -> Sequence[Tree]:
    argument = arguments[0]
    if len(arguments) > 1:
        argument = strategy.experimental_distribute_values_from_function(
            lambda context: arguments[context.replica_id_in_sync_group % len(arguments)]
        )
    function = tf.autograph.experimental.do_not_convert(function)
    return strategy.experimental_local_results(strategy.run(function, args=(argument,)))
