"""Apply the replicas' gradients so that all together make one device's update."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_kd.common.private_api import without_merge_calls
from keras_kd.common.types import Strategy, Tensor
from keras_kd.distribute.replicas import total

_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


def apply(optimizer: keras.Optimizer, gradients: Sequence[Tensor], weights: Sequence) -> None:
    """Takes all the weights that the optimizer has. One whose gradient is `None` stays as it is."""
    pairs = list(zip(weights, gradients, strict=True))
    idle = [weight for weight, gradient in pairs if gradient is None]
    if len(idle) == len(pairs):
        raise ValueError("No gradient leads from the losses to a trainable weight of the student.")
    pairs = [pair for pair in pairs if pair[1] is not None]
    if not any(isinstance(x, keras.optimizers.MultiOptimizer) for x in _nested(optimizer)):
        idle = []  # Only that one insists on a gradient for each weight.
    pairs += [(weight, tf.zeros_like(weight)) for weight in idle]
    with restored(idle):
        _apply(optimizer, [gradient for _, gradient in pairs], [weight for weight, _ in pairs])


@contextlib.contextmanager
def restored(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Gives the variables their old values back after the block."""
    before = [tf.identity(variable.value) for variable in variables]
    yield
    for variable, value in zip(variables, before, strict=True):
        variable.assign(value)


@contextlib.contextmanager
def thresholds_shared(optimizer: keras.Optimizer | None, replicas: int) -> Iterator[None]:
    """Each replica clips the mean gradient, so at its share of the threshold."""
    thresholds = [] if _accumulates(optimizer) else _thresholds(optimizer)
    for owner, name, value in thresholds:
        setattr(owner, name, value / replicas)
    try:
        yield
    finally:
        for owner, name, value in thresholds:
            setattr(owner, name, value)


def _apply(optimizer: keras.Optimizer, gradients: list[Tensor], weights: list) -> None:
    context = tf.distribute.get_replica_context()
    replicas = context.num_replicas_in_sync

    def once(strategy: Strategy, sums: list) -> None:
        with without_merge_calls(strategy):
            optimizer.apply(list(strategy.experimental_local_results(sums)[0]), weights)

    if replicas > 1 and _accumulates(optimizer):
        # Keras then updates under a condition, inside which replicas cannot meet.
        context.merge_call(once, args=(total(list(map(tf.convert_to_tensor, gradients))),))
        return
    # Keras clips and looks for overflow before it adds the replicas up. Give each the mean.
    if replicas > 1 and (_thresholds(optimizer) or hasattr(optimizer, "inner_optimizer")):
        gradients = [tf.math.scalar_mul(1 / replicas, g) for g in total(gradients)]
    optimizer.apply(gradients, weights)


def _nested(optimizer: Any) -> list[Any]:
    """The optimizer, and those inside a `LossScaleOptimizer` or a `MultiOptimizer`."""
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer, *_nested(optimizer.inner_optimizer)]
    return [optimizer, *getattr(optimizer, "optimizers", [])]


def _accumulates(optimizer: keras.Optimizer | None) -> bool:
    return any(getattr(x, "gradient_accumulation_steps", None) for x in _nested(optimizer))


def _thresholds(optimizer: keras.Optimizer | None) -> list[tuple[Any, str, float]]:
    found = ((x, name, getattr(x, name, None)) for x in _nested(optimizer) for name in _CLIPPING)
    return [(owner, name, value) for owner, name, value in found if value]
