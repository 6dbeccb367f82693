"""The base of the passes whose main part runs outside TensorFlow."""

import abc
import dataclasses
import hashlib
import math
from collections.abc import Callable

import tensorflow as tf

from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.specs import any_batch_like
from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Tree
from keras_kd.probing.records import TapValues
from keras_kd.teachers import trials
from keras_kd.teachers.base import Fingerprinter, UnsafeToCache
from keras_kd.teachers.cache.fingerprint import GraphFingerprint
from keras_kd.teachers.passes.in_graph import GraphPass


class ConsultingPass(GraphPass):
    """A subclass gives `consult`, and `answers` for the rest of the way."""

    @abc.abstractmethod
    def identity(self) -> str:
        """Names what `consult` gives."""

    @property
    def is_opaque(self) -> bool:
        return False

    @property
    def consults(self) -> bool:
        return True

    @property
    def supports_xla(self) -> bool:
        return False

    def fingerprinter(self, summarize: Callable[[TapValues], Tree], inputs: Tree) -> Fingerprinter:
        def targets(arguments: Tree) -> Tree:
            return summarize(self.answers(*arguments))

        spec = any_batch_like((inputs, self.consult(take_rows(inputs, slice(2)))))
        rest = GraphFingerprint(tf.function(targets, autograph=False).get_concrete_function(spec))
        return _Fingerprinter(self, TraceCache(targets), rest, self.rounding)


@dataclasses.dataclass(frozen=True)
class _Fingerprinter(Fingerprinter):
    teacher: ConsultingPass
    targets: TraceCache
    rest: GraphFingerprint
    rounding: float

    @property
    def is_opaque(self) -> bool:
        return self.teacher.is_opaque

    @property
    def nbytes(self) -> float:
        return math.inf if self.is_opaque else self.rest.nbytes

    def __call__(self, often: bool) -> str:
        parts = self.teacher.identity() + self.rest(often)
        return hashlib.sha256(parts.encode()).hexdigest()[:32]

    def still_applies(self) -> bool:
        return not self.teacher.staleness(thorough=False)

    def check_rows(self, inputs: Tree, targets: Tree) -> None:
        # Only real rows, as the user's code may refuse others; two, as it may squeeze one.
        rows = count_rows(inputs)
        few, expected = take_rows((inputs, targets), slice(max(rows - 2, min(rows - 1, 1)), None))
        found = self.targets((few, self.teacher.consult(few)))
        if not trials.answers_match(expected, found, self.rounding):
            raise UnsafeToCache(
                "the teacher's answer for a row is random, depends on the other rows, or has "
                "changed under the same `version`"
            )
