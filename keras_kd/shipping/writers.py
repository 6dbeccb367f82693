"""Write a Keras model in each format, in floats or in int8."""

import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_kd.common import repairs
from keras_kd.common.extras import import_extra
from keras_kd.common.types import Tree
from keras_kd.runtimes.litert import int8_settings
from keras_kd.runtimes.onnx import Onnx

# Real batches for int8, each with the inputs by their names and in their order.
type Calibration = Sequence[dict[str, np.ndarray]] | None
type Options = Mapping[str, Any]


def _saved_model(
    model: keras.Model, path: Path, specs: Tree, _: Calibration, options: Options
) -> None:
    model.export(path, "tf_saved_model", False, specs, **options)


def _litert(
    model: keras.Model, path: Path, specs: Tree, calibration: Calibration, options: Options
) -> None:
    settings = int8_settings(lambda: calibration) if calibration else {}
    model.export(path, "litert", False, specs, **settings | dict(options))


def _onnx(
    model: keras.Model, path: Path, specs: Tree, calibration: Calibration, options: Options
) -> None:
    repairs.teach_tf2onnx_erfc()
    model.export(str(path), "onnx", False, specs, **options)
    repairs.embed_onnx_constants(model, str(path))
    if calibration:
        feeds = map(Onnx(path).feeds, (list(batch.values()) for batch in calibration))
        parts = (part for feed in feeds for part in feed)
        reader = types.SimpleNamespace(get_next=lambda: next(parts, None))
        quantization = import_extra("onnxruntime.quantization", "onnx")
        quantization.quantize_static(path, path, reader, per_channel=True)


WRITERS: dict[str, Callable[[keras.Model, Path, Tree, Calibration, Options], None]] = {
    "tf_saved_model": _saved_model,
    "litert": _litert,
    "onnx": _onnx,
}
