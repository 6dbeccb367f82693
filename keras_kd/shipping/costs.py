"""A model's size, and its speed on this machine."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.types import Tree
from keras_kd.runtimes.base import BareCall
from keras_kd.runtimes.saved_model import traced_call
from keras_kd.shipping.candidate import Candidate
from keras_kd.teachers.external import kinds
from keras_kd.teachers.external.file import File
from keras_kd.teachers.external.hosted import Hosted, as_numpy

_ROUNDS, _SECONDS_A_ROUND = 7, 0.02
_SHORTEST = 1e-6  # Seconds. Less is lost in the noise of the call around it.


def costs(candidates: Sequence[Candidate], x: Tree) -> list[dict[str, float]]:
    """Each model's size, and its median speed on one row and on the batch `x`, timed in turns."""
    timed = [each for each in candidates if not kinds.stored_keys(each.given)]
    row = take_rows(x, slice(1))
    timers = {each: [_Timer(_bare_call(each, batch)) for batch in (row, x)] for each in timed}
    for _ in range(_ROUNDS):
        for pair in timers.values():
            for timer in pair:
                timer.take_turn()
    speeds = {
        each: {"latency_ms": 1000 * single.seconds, "throughput": count_rows(x) / batch.seconds}
        for each, (single, batch) in timers.items()
    }
    return [_size(each) | speeds.get(each, {}) for each in candidates]


def _size(candidate: Candidate) -> dict[str, float]:
    given, model, size = candidate.given, candidate.pipeline.model, {}
    if not kinds.externals(given):
        nbytes = sum(math.prod(w.shape) * tf.as_dtype(w.dtype).size for w in model.weights)
        size = {"parameters": model.count_params(), "size_bytes": nbytes}
    return size | ({"size_bytes": given.nbytes} if isinstance(given, File) else {})


def _bare_call(candidate: Candidate, x: Tree) -> BareCall:
    """The model's pass in its own runtime."""
    given, pipeline = candidate.given, candidate.pipeline
    if not kinds.hosts(given):
        return traced_call(pipeline, x)
    if not isinstance(given, Hosted):  # An ensemble.
        return BareCall(lambda: pipeline(x))
    return given.bare_call(as_numpy(pipeline.visible(x)))


class _Timer:
    def __init__(self, call: BareCall) -> None:
        self._call = call
        self._differences: list[float] = []
        call.run()
        call.overhead()

    @property
    def seconds(self) -> float:
        return max(statistics.median(self._differences), _SHORTEST) * self._call.repeats

    def take_turn(self) -> None:
        whole = _seconds(self._call.run, _SECONDS_A_ROUND)
        self._differences.append(whole - _seconds(self._call.overhead, _SECONDS_A_ROUND / 4))


def _seconds(call: Callable[[], object], at_least: float) -> float:
    times: list[float] = []
    start = now = time.perf_counter()
    while now - start < at_least:
        call()
        before, now = now, time.perf_counter()
        times.append(now - before)
    return statistics.median(times)
