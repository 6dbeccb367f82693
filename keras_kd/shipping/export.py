"""Write the student to a file, and put that in place once it has passed its check."""

import dataclasses
import os
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.checks import check_choice
from keras_kd.common.files import copy_atomically
from keras_kd.common.quiet import quietly
from keras_kd.common.types import Tree
from keras_kd.objective.agreement import Agreement
from keras_kd.runtimes import RUNTIMES
from keras_kd.runtimes.litert import NeedsTensorFlow
from keras_kd.shipping import trial_rows
from keras_kd.shipping.export_check import check_file
from keras_kd.shipping.served import served_model, signature_of
from keras_kd.shipping.writers import WRITERS
from keras_kd.training.setup import Setup

_CHECKED_ROWS, _CALIBRATED_ROWS = 32, 512


def export(
    setup: Setup,
    agreement: Agreement | None,
    filepath: str | os.PathLike,
    format: str,
    verbose: bool,
    input_signature: Tree,
    quantize: str | None,
    data: Tree,
    options: Mapping[str, Any],
) -> None:
    """See `Distiller.export`. `agreement` says where the student scores classes."""
    _check_arguments(filepath, format, quantize, data)
    RUNTIMES[format].require()
    student = dataclasses.replace(setup.student, hidden=())
    model = served_model(setup, student, input_signature)
    signature = _as_specs(input_signature[0]) if input_signature else None
    signature = signature_of(model, setup.data.x_spec) if signature is None else signature
    if data is None:
        rows = trial_rows.at_hand(setup.data.rows, signature, student)
    else:
        count = _CALIBRATED_ROWS if quantize else _CHECKED_ROWS
        rows = trial_rows.read(data, count, signature, setup.student.visible)
    calibration = [trial_rows.as_feed(x, signature) for x in rows] if quantize else None
    specs = input_signature or (None if signature is None else [signature])

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, Path(filepath).name or "student")
        try:
            with quietly():
                WRITERS[format](model, path, specs, calibration, options)
            runtime = RUNTIMES[format](path)
            answers = (runtime(trial_rows.for_file(x, signature, runtime)) for x in rows)
            lossy = bool(quantize or options.get("optimizations"))
            verdict = check_file(answers, student, rows, lossy, agreement)
        except Exception as error:  # Each converter and runtime has its own, with no common base.
            raise ValueError(_refusal(filepath, format, student.preprocesses, error)) from error
        if distribute.is_chief(setup.strategy):
            copy_atomically(path, filepath)
    distribute.wait_for_workers(setup.strategy)
    if verbose:
        print(f"Saved '{filepath}'. {verdict}")


def _check_arguments(
    filepath: str | os.PathLike, format: str, quantize: str | None, data: Tree
) -> None:
    check_choice("format", format, tuple(RUNTIMES))
    check_choice("quantize", quantize, (None, "int8"))
    if format == "litert" and not os.fspath(filepath).endswith(".tflite"):
        raise ValueError(f"A LiteRT `filepath` must end in '.tflite'. Received: '{filepath}'")
    if quantize and (format == "tf_saved_model" or data is None):
        raise ValueError(
            '`quantize` needs `format="litert"` or `"onnx"`, and real inputs as `data` to '
            f"calibrate on. Received: format={format!r}, data of type {type(data).__name__}"
        )


def _as_specs(given: Tree) -> Tree:
    return tree.map_structure(
        lambda x: tf.TensorSpec(x.shape, x.dtype, getattr(x, "name", None)), given
    )


def _refusal(filepath: str | os.PathLike, format: str, preprocesses: bool, error: Exception) -> str:
    reason = textwrap.shorten(str(error), 600)  # A converter's may hold the whole graph.
    advice = ""
    if isinstance(error, NeedsTensorFlow):
        advice += (
            " A recurrent layer does without them if `input_signature` has a fixed batch size."
            " For a runtime with the Flex delegate, `distiller.student.export` writes the file."
        )
    if preprocesses and format != "tf_saved_model":
        advice += (
            ' If the preprocessing is the cause, `format="tf_saved_model"` can hold it, and '
            "`distiller.student.export` leaves it out."
        )
    return f"'{filepath}' was not written. {reason}{advice}"
