"""ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_kd.common.extras import import_extra
from keras_kd.common.strings import decoded
from keras_kd.runtimes.base import Arrays, BareCall, FileInput, Runtime

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class Onnx(Runtime):
    keeps_order = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        onnxruntime = import_extra("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        # Idle threads would spin, and take the cores from the student's step.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Not all that are available: one of them sends the inputs to a server.
        local = {"CUDAExecutionProvider", "CPUExecutionProvider"}
        providers = [x for x in onnxruntime.get_available_providers() if x in local]
        self._session = onnxruntime.InferenceSession(path, options, providers)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.inputs = {entry.name: _described(entry) for entry in self._session.get_inputs()}

    @classmethod
    def require(cls) -> None:
        for module in "onnxruntime", "onnx":
            import_extra(module, "onnx")

    @classmethod
    def parts(cls, path: Path) -> list[Path]:
        """A model may keep its weights in files beside it."""
        graph = import_extra("onnx", "onnx").load(path, "protobuf", load_external_data=False).graph
        entries = [entry for tensor in graph.initializer for entry in tensor.external_data]
        return [path, *sorted({path.parent / x.value for x in entries if x.key == "location"})]

    def run(self, feed: Arrays) -> Arrays:
        outputs = self._session.run(None, {name: decoded(value) for name, value in feed.items()})
        return dict(zip(self._outputs, map(_as_array, outputs), strict=True))

    def bare_call(self, feed: Arrays) -> BareCall:
        if any(value.dtype == object for value in feed.values()):  # Strings cannot be bound.
            return BareCall(lambda: self.run(feed))
        binding = self._session.io_binding()
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        for name in self._outputs:
            binding.bind_output(name)
        return BareCall(lambda: self._session.run_with_iobinding(binding))


def _described(entry: Any) -> FileInput:
    kind = entry.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in entry.shape)
    return FileInput(shape or None, np.dtype(_DTYPES.get(kind, kind)))


def _as_array(output: Any) -> np.ndarray:
    """A classifier from scikit-learn gives a dict of its classes for each row."""
    if isinstance(output, list):
        return np.array([list(row.values()) if isinstance(row, dict) else row for row in output])
    return output
