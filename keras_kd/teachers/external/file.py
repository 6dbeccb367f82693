"""A model's file as the teacher."""

import hashlib
import os
from pathlib import Path
from typing import Any, Self

import keras

from keras_kd.common.types import Tree
from keras_kd.runtimes import Runtime, runtime_for
from keras_kd.runtimes.base import BareCall
from keras_kd.teachers.external.hosted import Hosted


@keras.saving.register_keras_serializable("keras_kd")
class File(Hosted):
    """A `.keras`, `.onnx` or `.tflite` file, or a SavedModel's folder, run in its own runtime.

    A bare path does as well, unless you need the option. The layers of a `.keras` file are taps;
    of the others, the outputs are. Several inputs are matched to a dict's keys by their names.

    A saved Distiller holds the file's `path` and `sha256`, and opens it when it trains on. If the
    file has moved, set `distiller.teacher.path`.

    Args:
        path: Where the file is.
        data_format: `"channels_first"` where its outputs are maps laid out as PyTorch's are.

    Example:

    ```python
    teacher.export("served")
    distiller = kd.Distiller(kd.teachers.File("served"), student)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    def __init__(self, path: str | os.PathLike, *, data_format: str | None = None) -> None:
        super().__init__(data_format)
        self.path: str | os.PathLike = Path(path).expanduser().absolute()
        self.name = Path(path).stem
        self.sha256: str | None = None
        self._opened: keras.Model | Runtime | None = None

    def identity(self) -> str:
        return str(self.sha256)

    @property
    def model(self) -> keras.Model:
        return self.open() if self.holds_keras else self.stand_in

    @property
    def holds_keras(self) -> bool:
        return Path(self.path).suffix == ".keras"

    @property
    def nbytes(self) -> int:
        return sum(part.stat().st_size for part in self._parts())

    def open(self) -> Any:
        """The Keras model or the runtime, of the file as it was when this was first called."""
        if self._opened is None:
            path = Path(self.path).expanduser()
            runtime = self._runtime(path)
            try:
                digest = _digest(self._parts())
                if self.sha256 in (None, digest):
                    self._opened = runtime(path) if runtime else _load_keras(path)
            except Exception as error:  # Each runtime has its own, with no common base.
                raise ValueError(f"The model '{path}' cannot be loaded. {error}") from error
            if self._opened is None:
                raise ValueError(
                    f"'{path}' is not the teacher that this Distiller was saved with. Set "
                    f"`distiller.teacher.path` to the file with the hash {self.sha256}, or its "
                    f"`sha256` to None to go on with this one. Received: {digest}"
                )
            self.sha256 = digest
        return self._opened

    def __call__(self, x: Tree) -> Any:
        answers = self.open().predict_on_batch(x) if self.holds_keras else self.open()(x)
        return tuple(answers) if isinstance(answers, list) else answers

    def bare_call(self, x: Tree) -> BareCall:
        feeds = self.open().feeds(x)
        return self.open().bare_call(feeds[0])._replace(repeats=len(feeds))

    def get_config(self) -> dict[str, Any]:
        path = os.fspath(Path(self.path).expanduser().absolute())
        return {"path": path, "sha256": self.sha256, "data_format": self.data_format}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        file = cls(config["path"], data_format=config["data_format"])
        file.sha256 = config["sha256"]
        return file

    def _runtime(self, path: Path) -> type[Runtime] | None:
        if not path.exists():
            moved = " If it has moved, set `distiller.teacher.path`." * bool(self.sha256)
            raise FileNotFoundError(f"There is no model at '{path}'.{moved}")
        if runtime := runtime_for(path):
            runtime.require()
        elif not self.holds_keras:
            raise ValueError(
                "A model's path must be that of a `.keras`, `.onnx` or `.tflite` file, or of a "
                f"SavedModel's folder. Received: '{path}'"
            )
        return runtime

    def _parts(self) -> list[Path]:
        path = Path(self.path).expanduser()
        return (runtime_for(path) or Runtime).parts(path)


def _digest(parts: list[Path]) -> str:
    """The SHA-256 of the files, one after the other."""
    digest = hashlib.sha256()
    for part in parts:
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _load_keras(path: Path) -> keras.Model:
    try:  # Its loss shows what its outputs are.
        return keras.saving.load_model(path)
    except TypeError, ValueError:  # But a loss or metric of its author's own is no obstacle.
        return keras.saving.load_model(path, compile=False)
