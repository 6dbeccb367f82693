"""Run a model's file in the runtime of its format, from NumPy to NumPy."""

from pathlib import Path

from keras_kd.runtimes.base import Runtime
from keras_kd.runtimes.litert import LiteRT
from keras_kd.runtimes.onnx import Onnx
from keras_kd.runtimes.saved_model import SavedModel

# By the names that Keras's `export` has for the formats.
RUNTIMES: dict[str, type[Runtime]] = {"tf_saved_model": SavedModel, "litert": LiteRT, "onnx": Onnx}


def runtime_for(path: Path) -> type[Runtime] | None:
    if (path / "saved_model.pb").exists():
        return SavedModel
    return RUNTIMES.get({".tflite": "litert", ".onnx": "onnx"}.get(path.suffix.lower(), ""))
