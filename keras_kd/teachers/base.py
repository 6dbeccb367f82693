"""What the Distiller needs of a teacher, whatever its kind."""

import abc
from collections.abc import Callable, Collection, Iterable
from typing import Any

import keras

from keras_kd.common.types import Tap, Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.records import TapTable, TapValues


class UnsafeToCache(Exception):
    """The teacher's answer for a row does not follow from that row and known state alone."""


class Fingerprinter(abc.ABC):
    """Tells the cache whose targets it holds."""

    @property
    def is_opaque(self) -> bool:
        """Whether the teacher can only be told from another by asking it."""
        return False

    @property
    @abc.abstractmethod
    def nbytes(self) -> float:
        """How much a fingerprint has to read."""

    @abc.abstractmethod
    def __call__(self, often: bool) -> str:
        """A string that changes whenever the targets could. `often` is for one at every step."""

    @abc.abstractmethod
    def still_applies(self) -> bool:
        """Whether the teacher still runs as it was fingerprinted. It is asked for every batch."""

    @abc.abstractmethod
    def check_rows(self, inputs: Tree, targets: Tree) -> None:
        """Raises `UnsafeToCache` if a row of this batch would get other targets alone."""


class Teacher(abc.ABC):
    """A source of answers. It lives as long as its Distiller, and is never changed by it."""

    @property
    @abc.abstractmethod
    def given(self) -> Any:
        """What the user gave as the teacher."""

    @property
    @abc.abstractmethod
    def saved_model(self) -> keras.Model:
        """Whose weights are saved with the Distiller. It is empty for an external teacher."""

    @property
    @abc.abstractmethod
    def stored_keys(self) -> Collection[str]:
        """The entries of `x` that are its answers, and not the student's input."""

    @property
    @abc.abstractmethod
    def needs_rows(self) -> bool:
        """Whether it can only be traced after `meet`."""

    @property
    @abc.abstractmethod
    def preprocessing(self) -> Callable | None:
        """What the user gave as its preprocessing."""

    @property
    @abc.abstractmethod
    def preprocesses(self) -> bool:
        """Whether it gets other inputs than the batch's `x`."""

    @property
    @abc.abstractmethod
    def pipeline(self) -> Pipeline:
        """The Keras model that gives its answers, with its preprocessing. This opens a file."""

    @property
    @abc.abstractmethod
    def layers(self) -> list[keras.Layer]:
        """What is saved with the Distiller."""

    @abc.abstractmethod
    def separate_copy(self) -> Teacher:
        """The same teacher, sharing no layer with anything."""

    @abc.abstractmethod
    def meet(self, x: Tree) -> None:
        """Shows it a real batch."""

    @abc.abstractmethod
    def trace(self, taps: Iterable[Tap], x_spec: Tree, dtype: str | None) -> TeacherPass:
        """Finds the taps for batches like `x_spec`. `dtype` is a precision to compute in."""


class TeacherPass(abc.ABC):
    """A teacher, made ready to answer at some taps. It lives as long as a plan."""

    @property
    @abc.abstractmethod
    def table(self) -> TapTable:
        """What its taps look like."""

    @property
    @abc.abstractmethod
    def preprocesses(self) -> bool:
        """Whether `inputs` does anything."""

    @property
    @abc.abstractmethod
    def supports_xla(self) -> bool:
        """Whether `answers` can be compiled."""

    @abc.abstractmethod
    def checked_on(self, x: Tree, scored: Collection[str]) -> TeacherPass:
        """The pass after a trial on real rows, which also shows the heads of the `scored` taps."""

    @abc.abstractmethod
    def is_stale(self, thorough: bool) -> bool:
        """Whether the teacher has changed in a way that this pass does not follow.

        Args:
            thorough: Whether the answer may take as long as a trace. If not, it is cheap enough
                for every step.
        """

    @abc.abstractmethod
    def inputs(self, x: Tree) -> Tree:
        """What `answers` takes, and what the cache goes by, from the batch's `x`."""

    @property
    def consults(self) -> bool:
        """Whether `consult` does anything."""
        return False

    def consult(self, inputs: Tree) -> Tree:
        """The part of the pass that runs outside TensorFlow. No graph can hold it."""
        return None

    @abc.abstractmethod
    def answers(self, inputs: Tree, consulted: Tree) -> TapValues:
        """The values at its taps, eagerly or in the caller's graph."""

    @abc.abstractmethod
    def in_its_precision(self, run: Callable[[], Tree]) -> Tree:
        """Runs some of its layers as its own pass would."""

    @abc.abstractmethod
    def fingerprinter(self, summarize: Callable[[TapValues], Tree], inputs: Tree) -> Fingerprinter:
        """For the targets that `summarize` makes of its answers to batches like `inputs`.

        Raises:
            UnsafeToCache: If those must not be cached.
        """
