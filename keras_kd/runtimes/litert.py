"""LiteRT's interpreter, and its converter's settings for int8."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_kd.common.extras import import_extra
from keras_kd.common.quiet import quietly
from keras_kd.runtimes.base import Arrays, BareCall, FileInput, Runtime


class NeedsTensorFlow(ValueError):
    """A file has operations that LiteRT leaves to TensorFlow's kernels."""


class LiteRT(Runtime):
    """Floats are quantised for an integer input, and integer outputs come back as floats."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        super().__init__(path)
        # Not mapped from the disk, where overwriting the file would crash the process.
        content = content or path.read_bytes()
        interpreter = import_extra("ai_edge_litert.interpreter", "litert").Interpreter
        self._interpreter = interpreter(model_content=content, num_threads=os.cpu_count())
        if operations := _tensorflow_operations(content):
            raise NeedsTensorFlow(
                f"'{path.name}' needs TensorFlow's own operations {operations}, which LiteRT does "
                "not have."
            )
        self._inputs, self._outputs = self._details()
        self._shapes: list[tuple[int, ...]] = []
        self.inputs = {name: _described(details) for name, details in self._inputs.items()}

    @classmethod
    def require(cls) -> None:
        import_extra("ai_edge_litert.interpreter", "litert")

    def run(self, feed: Arrays) -> Arrays:
        self.load(feed).invoke()
        return {
            name: _dequantized(self._interpreter.get_tensor(details["index"]), details)
            for name, details in self._outputs.items()
        }

    def bare_call(self, feed: Arrays) -> BareCall:
        # An interpreter holds one batch at a time, and its pass may overwrite it.
        own = LiteRT(self.path)
        return BareCall(lambda: own.load(feed).invoke(), overhead=lambda: own.load(feed))

    def load(self, feed: Arrays) -> Any:
        """The interpreter, with this batch in place."""
        if self._shapes != (shapes := [feed[name].shape for name in self._inputs]):
            for details, shape in zip(self._inputs.values(), shapes, strict=True):
                self._interpreter.resize_tensor_input(details["index"], shape)
            self._interpreter.allocate_tensors()
            self._shapes = shapes
        for name, details in self._inputs.items():
            self._interpreter.set_tensor(details["index"], _quantized(feed[name], details))
        return self._interpreter

    def _details(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Of the inputs and the outputs, by their names."""
        interpreter = self._interpreter
        if len(signatures := list(interpreter.get_signature_list())) > 1:
            raise ValueError(f"'{self.path}' must have one signature. Received: {signatures}")
        if signatures:
            runner = interpreter.get_signature_runner()
            return runner.get_input_details(), runner.get_output_details()
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        return {x["name"]: x for x in inputs}, {x["name"]: x for x in outputs}


def int8_settings(feeds: Callable[[], Iterable[Arrays]]) -> dict[str, Any]:
    """The converter's attributes for integer kernels throughout, calibrated on `feeds`."""
    return {
        "optimizations": [tf.lite.Optimize.DEFAULT],
        "representative_dataset": feeds,
        "target_spec": tf.lite.TargetSpec([tf.lite.OpsSet.TFLITE_BUILTINS_INT8]),
    }


def to_int8(function: Callable, specs: list[tf.TensorSpec], batch: list[np.ndarray]) -> bytes:
    """Converts a function with no variables. Its inputs and outputs stay floats, and in order."""
    named = [tf.TensorSpec(x.shape, x.dtype, f"input_{i}") for i, x in enumerate(specs)]
    traced = tf.function(function, autograph=False).get_concrete_function(*named)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module())
    feed = {spec.name: value for spec, value in zip(named, batch, strict=True)}
    vars(converter).update(int8_settings(lambda: [feed]))
    with quietly():
        return converter.convert()


def _tensorflow_operations(content: bytes) -> list[str]:
    model = import_extra("ai_edge_litert.schema_py_generated", "litert").Model.GetRootAs(content)
    names = (model.OperatorCodes(i).CustomCode() or b"" for i in range(model.OperatorCodesLength()))
    return sorted({x.decode().removeprefix("Flex") for x in names if x.startswith(b"Flex")})


def _described(details: dict[str, Any]) -> FileInput:
    shape = tuple(int(size) if size > 0 else None for size in details["shape_signature"])
    dtype = np.dtype("float32" if details["quantization"][0] else details["dtype"])
    return FileInput(shape or None, np.dtype(object) if dtype.kind == "S" else dtype)


def _quantized(value: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero = details["quantization"]
    if not scale:
        return value
    limits = np.iinfo(details["dtype"])
    return np.clip(np.round(value / scale + zero), limits.min, limits.max).astype(limits.dtype)


def _dequantized(value: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero = details["quantization"]
    return (value.astype("float32") - zero) * scale if scale else value
