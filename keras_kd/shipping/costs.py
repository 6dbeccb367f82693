"""A model's size, and its speed on this machine."""

import functools
import math
import statistics
import time
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.preprocessing import Pipeline

_ROUNDS, _SECONDS_A_ROUND = 7, 0.02


def costs(models: Sequence[keras.Model], x: Tree) -> list[dict[str, float]]:
    """Each model's size, and its median speed on one row and on the batch `x`, timed in turns."""
    row = take_rows(x, slice(1))
    timers = [[_Timer(model, batch) for batch in (row, x)] for model in models]
    for _ in range(_ROUNDS):
        for pair in timers:
            for timer in pair:
                timer.take_turn()
    return [
        {
            "parameters": model.count_params(),
            "size_bytes": sum(
                math.prod(w.shape) * tf.as_dtype(w.dtype).size for w in model.weights
            ),
            "latency_ms": 1000 * statistics.median(single.seconds),
            "throughput": count_rows(x) / statistics.median(batch.seconds),
        }
        for model, (single, batch) in zip(models, timers, strict=True)
    ]


class _Timer:
    def __init__(self, model: keras.Model, x: Tree) -> None:
        def outputs(x: Tree) -> list[Tensor]:
            return tf.nest.flatten(Pipeline(model)(x), expand_composites=True)

        # Traced by hand, or TensorFlow would warn of retracing from the third model on.
        traced = tf.function(outputs, autograph=False).get_concrete_function(x)
        self._call = functools.partial(traced, x)
        self._call()
        self.seconds: list[float] = []

    def take_turn(self) -> None:
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < _SECONDS_A_ROUND:
            np.asarray(self._call()[-1])  # Waits for the device.
            calls += 1
        self.seconds.append((time.perf_counter() - start) / calls)
