"""Trace a function, and run it on every local replica."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.batches import as_tensors
from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Logs, Strategy, Tensor, Tree
from keras_kd.distribute.batches import counted_rows, gather, split
from keras_kd.distribute.updates import thresholds_shared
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
    stacked: bool = False,
) -> Callable:
    """Makes a function from one argument for each local replica to the logs of all replicas.

    With `stacked`, the arguments have a further first axis, and it runs a step for each entry.
    """
    replicas = strategy.num_replicas_in_sync

    def run(arguments: Sequence[Tree]) -> Logs:
        with thresholds_shared(optimizer, replicas):
            logs = _run(strategy, step, arguments)[0]
        return logs | read_logs() if replicas > 1 else logs

    def any_worker(needs_trace: bool) -> bool:
        return bool(np.any(exchange(strategy, [int(needs_trace)])))

    function = functools.partial(_in_turn, run) if stacked else run
    if replicas > 1 and not mode.eager:
        return TraceCache(function, any_worker=any_worker)
    return _compiled(function, mode)


def predict_function(model: keras.Model, xla: bool) -> Callable:
    """Keras's `predict_function`, but no replica gets an empty batch, and XLA no strings."""
    strategy = model.distribute_strategy
    step = on_replicas(strategy, model.predict_step, Mode(model.run_eagerly, xla))

    def predict(batch: Tree) -> Tree:
        batches, counted = split(strategy, as_tensors(batch))
        outputs = map(counted_rows, step(batches), counted)
        return gather(strategy, list(outputs))

    return lambda batches: tree.map_structure(lambda *x: tf.concat(x, 0), *map(predict, batches))


def _in_turn(run: Callable, stacks: Tree) -> Logs:
    step = tf.function(run, autograph=False)

    def at(index: Tensor) -> Logs:
        return step(tree.map_structure(lambda x: x[index], stacks, none_is_leaf=False))

    def body(index: Tensor) -> list[Tensor]:
        at(index)
        return [index + 1]

    last = tf.shape(next(x for x in tree.flatten(stacks) if x is not None))[0] - 1
    return at(*tf.while_loop(lambda index: index < last, body, [0], parallel_iterations=1))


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
