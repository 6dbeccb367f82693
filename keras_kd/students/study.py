"""What `shrink` and `inherit` share: measuring the teacher, and filling a student from it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import tree

from keras_kd.common.rows import take_rows
from keras_kd.common.types import Tree
from keras_kd.students import importance
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.importance import Importance
from keras_kd.students.refit import refit, refitted_layers
from keras_kd.students.sample import read_sample, without_spare_padding
from keras_kd.students.tracing import LayerCall
from keras_kd.students.transfer import Pairs, Transfer

_MAX_VALUES = 2**26  # Of one layer's input for the whole sample: 256 MiB.
_MIN_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Study:
    """A teacher's channels, and what they are worth."""

    graph: ChannelGraph
    row: Tree  # One as it came, for which costs are counted.
    inputs: Tree
    importance: Importance
    verbose: bool

    @classmethod
    def of(
        cls,
        teacher: keras.Model,
        x: Tree,
        verbose: bool,
        is_closed: Callable[[LayerCall], bool] | None = None,
    ) -> Self:
        """`is_closed` is for `ChannelGraph`."""
        given = read_sample(teacher, x)
        graph = ChannelGraph(teacher, row := take_rows(given, slice(1)), is_closed)
        inputs = _as_many_as_fit(graph, given)
        advance = _progress("Measuring the teacher", len(importance.reading_layers(graph)), verbose)
        return cls(graph, row, inputs, importance.measure(graph, inputs, advance), verbose)

    def fill(self, student: ChannelGraph, pairs: Pairs) -> None:
        """Gives the student the best of the teacher's channels, and refits it."""
        transfer = Transfer(self.graph, student, pairs, self.importance.orders)
        transfer.copy()
        count = len(refitted_layers(transfer))
        refit(transfer, self.inputs, _progress("Refitting the student", count, self.verbose))


def check_model(name: str, model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`{name}` must be a `keras.Model`. Received: {name}={model!r}")


def _as_many_as_fit(graph: ChannelGraph, given: Tree) -> Tree:
    """The first rows, for which no layer's input is too large."""
    largest = max(x.shape.num_elements() or 1 for call in graph.calls for x in call.inputs)
    cropped = without_spare_padding(graph.model, given)
    before, after = (
        sum(np.size(x[0]) for x in tree.flatten(t) if x is not None) for t in (given, cropped)
    )
    rows = max(_MIN_ROWS, int(_MAX_VALUES / (largest * after / before)))
    return without_spare_padding(graph.model, take_rows(cropped, slice(rows)))


def _progress(title: str, steps: int, verbose: bool) -> Callable[[], None]:
    if verbose and steps:
        print(title)
    bar = keras.utils.Progbar(steps, verbose=int(verbose), interval=0.5, unit_name="layer")
    return lambda: bar.add(1)
