"""What all runtimes share: matching a batch to a file's inputs, and naming its outputs."""

import abc
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from keras import tree

from keras_kd.common.rows import count_rows
from keras_kd.common.types import Shape, Tree

type Arrays = dict[str, np.ndarray]

# The names that exporters make up for the entries of a list.
_NUMBERED = re.compile(r"(args|inputs?|output|Identity)(_\d+)*(:0)?")


class FileInput(NamedTuple):
    shape: Shape | None  # `None` where even the rank is open.
    dtype: np.dtype


class BareCall(NamedTuple):
    """A model's pass on a batch that is in place already, for timing."""

    run: Callable[[], object]
    overhead: Callable[[], object] = lambda: None  # The same call, with no model behind it.
    repeats: int = 1  # For the whole batch, where a file takes a fixed number of rows.


class Runtime(abc.ABC):
    """An open file. A call takes a batch as a Keras model does, and gives an array or several."""

    inputs: dict[str, FileInput]
    keeps_order = False  # Whether the file lists its inputs as its author did.

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()

    @classmethod
    def require(cls) -> None:
        """Raises if the runtime is not installed."""
        return

    @classmethod
    def parts(cls, path: Path) -> list[Path]:
        """The files that make up the model at `path`."""
        return [path]

    @abc.abstractmethod
    def run(self, feed: Arrays) -> Arrays:
        """The outputs for inputs that fit the file exactly."""

    @abc.abstractmethod
    def bare_call(self, feed: Arrays) -> BareCall:
        """`run`, with as little Python around it as the runtime allows."""

    def __call__(self, x: Tree) -> Tree:
        rows = count_rows(x)
        with self._lock:
            parts = list(map(self.run, self.feeds(x)))
        outputs = parts[0]
        if self._fixed_rows not in (None, rows):
            outputs = {key: np.concatenate([part[key] for part in parts])[:rows] for key in outputs}
        if len(outputs) == 1:
            return next(iter(outputs.values()))
        return [outputs[key] for key in _in_order(outputs)] if _numbered(outputs) else outputs

    def feeds(self, x: Tree) -> list[Arrays]:
        """The batch as the file takes it: whole, or in parts of the file's fixed size."""
        feed = {name: self._fitted(name, value) for name, value in self._by_name(x).items()}
        rows, size = count_rows(feed), self._fixed_rows
        if size in (None, rows):
            return [feed]
        parts = np.arange(0, rows, size)[:, None] + np.arange(size)
        return [{name: value[part % rows] for name, value in feed.items()} for part in parts]

    @property
    def _fixed_rows(self) -> int | None:
        return next((x.shape[0] for x in self.inputs.values() if x.shape and x.shape[0]), None)

    def _by_name(self, x: Tree) -> Arrays:
        if isinstance(x, Mapping):
            known = {as_identifier(key): value for key, value in x.items()} | dict(x)
            if known.keys() >= self.inputs.keys():
                return {name: known[name] for name in self.inputs}
        leaves = tree.flatten(x)
        ordered = len(leaves) == 1 or (self.keeps_order and not isinstance(x, Mapping))
        if len(leaves) != len(self.inputs) or not (ordered or _numbered(self.inputs)):
            received = f"the keys {list(x)}" if isinstance(x, Mapping) else f"{len(leaves)} unnamed"
            raise ValueError(
                f"'{self.path}' takes the inputs {list(self.inputs)}. Give it a dict with those "
                f"keys. Received: {received}"
            )
        return dict(zip(self.inputs if ordered else _in_order(self.inputs), leaves, strict=True))

    def _fitted(self, name: str, value: np.ndarray) -> np.ndarray:
        shape, dtype = self.inputs[name]
        if shape and len(shape) == value.ndim + 1 and shape[-1] == 1:
            value = value[..., None]  # As a Keras model does.
        fits = shape is None or (
            len(shape) == value.ndim
            and all(a in (None, b) for a, b in zip(shape[1:], value.shape[1:], strict=True))
        )
        if fits and (dtype.kind == "O") == (value.dtype.kind == "O"):
            cast = np.ascontiguousarray(value, dtype)
            if dtype.kind in "fO" or np.array_equal(cast, value):
                return cast
        raise ValueError(
            f"The input '{name}' of '{self.path}' takes {_type_name(dtype)} of shape {shape}. "
            f"Received: {_type_name(value.dtype)} of shape {value.shape}"
        )


def as_identifier(name: str) -> str:
    """An input's name as TensorFlow writes it into a signature."""
    return re.sub(r"\W", "_", name)


def _numbered(names: Mapping[str, object]) -> bool:
    return all(map(_NUMBERED.fullmatch, names))


def _in_order(names: Mapping[str, object]) -> list[str]:
    return sorted(names, key=lambda name: list(map(int, re.findall(r"_(\d+)", name))))


def _type_name(dtype: np.dtype) -> str:
    return "strings" if dtype.kind == "O" else dtype.name
