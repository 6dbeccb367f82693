"""Find out whether a Keras teacher still computes what was traced of it."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_kd.common.types import Tensor, Trace
from keras_kd.probing.edits import Snapshot, has_custom_code
from keras_kd.probing.preprocessing import Pipeline, own_preprocessor
from keras_kd.probing.probe import ModelProbe
from keras_kd.teachers.cache.fingerprint import program_digest


class StalenessCheck:
    """Traces the teacher again whenever it may have been edited, and compares the graphs.

    Args:
        probe: The teacher as it was first traced.
        preprocessing: Likewise its preprocessing.
        retrace: Traces both anew.
    """

    def __init__(
        self,
        probe: ModelProbe,
        preprocessing: Trace,
        retrace: Callable[[], tuple[ModelProbe, Trace]],
    ) -> None:
        self._probe, self._retrace = probe, retrace
        self._first = _trace_of(probe), preprocessing
        self._strategy = tf.distribute.get_strategy()  # It decides how variables are captured.
        self._custom = any(map(has_custom_code, _parts(probe.pipeline)))
        self._stale = False
        self._remember()

    def __call__(self, thorough: bool) -> bool:
        """With `thorough`, it also looks for changes to what the teacher's own code reads."""
        # A new trace, as for a new batch size, has read all that again.
        thorough |= self._traces != self._probe.traced.experimental_get_tracing_count()
        if not self._stale and ((thorough and self._custom) or self._snapshot.differs()):
            with self._strategy.scope():
                probe, preprocessing = self._retrace()
                same = all(map(_same_function, self._first, (_trace_of(probe), preprocessing)))
            self._stale = not same or probe.table != self._probe.table
            self._remember()
        return self._stale

    def _remember(self) -> None:
        self._snapshot = Snapshot(self._probe.pipeline.layers)
        self._traces = self._probe.traced.experimental_get_tracing_count()


def _parts(pipeline: Pipeline) -> Sequence[Callable]:
    preprocessing = pipeline.preprocessing or own_preprocessor(pipeline.model)
    return [pipeline.model] if preprocessing is None else [pipeline.model, preprocessing]


def _trace_of(probe: ModelProbe) -> Trace:
    return probe.traced.get_concrete_function(probe.input_spec)


def _same_function(first: Trace, second: Trace) -> bool:
    return program_digest(first.graph) == program_digest(second.graph) and all(
        map(_same_capture, first.captured_inputs, second.captured_inputs)
    )


def _same_capture(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.dtype != tf.resource and np.array_equal(first, second))
