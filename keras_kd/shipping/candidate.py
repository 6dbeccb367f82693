"""One of the models that are compared: its answers, and what they cost."""

import functools
import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.specs import spec_of
from keras_kd.common.types import Tensor, Tree
from keras_kd.distribute import rows_of
from keras_kd.probing import taps
from keras_kd.probing.preprocessing import preprocess
from keras_kd.probing.probe import Reader

_ROUNDS, _SECONDS_A_ROUND = 7, 0.02


class Answer(NamedTuple):
    """In float64, with the classes last."""

    scores: np.ndarray
    mask: np.ndarray | None


class Candidate:
    """A model, traced on the first batch `x`, and the output of it that is judged."""

    def __init__(self, name: str, model: keras.Model, output: taps.Tap, x: Tree) -> None:
        self.model = model
        self._reader = Reader(f"model '{name}'", model, None, [output])
        self._read = tf.function(
            lambda x: self._reader.read(self._reader.inputs(x), training=False)[1],
            autograph=False,
            reduce_retracing=True,
        )
        taps.build(model, spec_of(self._reader.inputs(x)))
        self._read.get_concrete_function(x)
        if output is None and len(self._reader.outputs) > 1:
            names = [port.name for port in self._reader.outputs]
            raise ValueError(f"Model '{name}' has the outputs {names}. Choose one with `output=`.")
        self.port = self._reader.ports[0 if output is None else output]
        self._reader.settle_heads(x, [self.port])

    def answer(self, x: Tree, task: str) -> Answer:
        """The logits, or for regression the values."""
        reading = self._read(x)[self.port.key]
        scores = (self.port.feature if task == "regression" else self.port.logits)(reading)
        mask = None if reading.mask is None else np.asarray(reading.mask)
        return Answer(np.asarray(scores, "float64"), mask)


def costs(models: Sequence[keras.Model], x: Tree) -> list[dict[str, float]]:
    """Each model's size, and its median speed on one row and on the batch `x`, timed in turns."""
    row = tree.map_structure(_first_row, x, none_is_leaf=False)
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
            "throughput": rows_of(x) / statistics.median(batch.seconds),
        }
        for model, (single, batch) in zip(models, timers, strict=True)
    ]


def _first_row(batch: Tensor) -> Tensor:
    if isinstance(batch, tf.SparseTensor):
        return tf.sparse.slice(batch, [0] * batch.shape.rank, [1, *batch.shape[1:]])
    return batch[:1]


class _Timer:
    def __init__(self, model: keras.Model, x: Tree) -> None:
        def outputs(x: Tree) -> list[Tensor]:
            x = preprocess(model, None, x, training=False)
            return tf.nest.flatten(model(x, training=False), expand_composites=True)

        # Traced by hand, or TensorFlow would warn of retracing from the third model on.
        traced = tf.function(outputs, autograph=False).get_concrete_function(x)
        self._call = functools.partial(traced, x)
        self._call()
        self.seconds: list[float] = []

    def take_turn(self) -> None:
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < _SECONDS_A_ROUND:
            self._call()[-1].numpy()  # Waits for the device.
            calls += 1
        self.seconds.append((time.perf_counter() - start) / calls)
