"""Compare what an exported file gives with what the student does."""

import warnings
from collections.abc import Iterable, Sequence

import keras
import numpy as np
from keras import tree

from keras_kd.common.errors import relative_error
from keras_kd.common.interception import all_layers
from keras_kd.common.rows import count_rows
from keras_kd.common.types import Tree
from keras_kd.objective.agreement import Agreement
from keras_kd.probing.heads import Head
from keras_kd.probing.preprocessing import Pipeline

# The largest relative errors: by rounding in 32 bits and in 16, and by quantisation.
_FLOAT, _HALF, _LOSSY = 1e-3, 5e-2, 0.5


def check_file(
    answers: Iterable[Tree],
    student: Pipeline,
    batches: Sequence[Tree],
    lossy: bool,
    agreement: Agreement | None,
) -> str:
    """Raises unless the file's `answers` are the student's. Returns a sentence on what it found."""
    if not batches:
        warnings.warn("The file loads, but was not run. Pass `data` to check it.", stacklevel=4)
        return "It loads."
    with keras.StatelessScope():  # So that a random layer's seed stays as it was.
        first, again = (_predicted(student, batches[0]) for _ in range(2))
    is_random = max(map(relative_error, first, again)) > _FLOAT
    errors, same, rows = [], [], sum(map(count_rows, batches))
    for x, answer in zip(batches, answers, strict=True):
        with keras.StatelessScope():
            found, expected = tree.flatten(answer), _predicted(student, x)
        if (shapes := [y.shape for y in found]) != (wanted := [y.shape for y in expected]):
            raise ValueError(f"It gives outputs of shapes {shapes}, and the student {wanted}.")
        errors.append(list(map(relative_error, found, expected)))
        same += _same_decisions(found, expected, agreement)
    if is_random:
        return "It runs. The student is random in inference, so only the shapes were compared."
    error = np.sqrt(np.mean(np.square(errors), axis=0)).max()
    half = any("float16" in layer.compute_dtype for layer in all_layers(student.model))
    if not error <= (allowed := _LOSSY if lossy else _HALF if half else _FLOAT):
        raise ValueError(
            f"Its outputs differ from `predict`'s by {error:.2%} of their spread, and "
            f"{allowed:.1%} is allowed."
        )
    if not lossy:
        return f"It gives what `predict` does, on {rows} rows."
    agrees = f", and its agreement with it is {np.mean(same):.1%}" if same else ""
    return f"On {rows} rows it is within {error:.1%} of the float student's spread{agrees}."


def _predicted(student: Pipeline, x: Tree) -> list[np.ndarray]:
    return [np.asarray(y) for y in tree.flatten(student(x)) if y is not None]


def _same_decisions(
    found: list[np.ndarray], expected: list[np.ndarray], agreement: Agreement | None
) -> list[bool]:
    if not agreement or (index := agreement.student.output_index) is None:
        return []
    output = agreement.student

    def decisions(scores: np.ndarray) -> np.ndarray:
        if agreement.task == "sigmoid" or output.shape[-1] == 1:
            return scores > (0.5 if output.head is Head.SIGMOID else 0.0)
        return np.asarray(scores.argmax(output.channel_axis))

    return np.ravel(decisions(found[index]) == decisions(expected[index])).tolist()
