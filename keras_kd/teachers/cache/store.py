"""The teacher's answers by the fingerprint of their input, in bounded memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_kd.teachers.cache.shards import Shards

_OVERHEAD = 160  # Bytes that Python spends on a row besides its content.


@keras.saving.register_keras_serializable("keras_kd")
class TeacherCache:
    """Remembers what the losses need from the teacher for each input row.

    It never changes a result: where it could, it starts afresh or steps aside, and says why in
    `status`. `hits`, `misses`, `hit_rate`, `rows` and `nbytes` show what it does.

    Args:
        folder: Also keep the rows in this folder, for later runs.
        max_bytes: The most memory that the rows may take. 0 turns the cache off.

    Example:

    ```python
    cache = kd.TeacherCache("teacher_cache", max_bytes=2**30)
    distiller = kd.Distiller(teacher, student, teacher_cache=cache)
    distiller.compile("adam", loss)
    distiller.fit(x, y, epochs=2)
    assert cache.hit_rate == 0.5  # The second epoch did not run the teacher.
    ```
    """

    def __init__(self, folder: str | os.PathLike | None = None, max_bytes: int = 2 * 2**30) -> None:
        if not isinstance(max_bytes, int | float) or not max_bytes >= 0:
            raise ValueError(f"`max_bytes` must be at least 0. Received: max_bytes={max_bytes!r}")
        self.folder = None if folder is None else Path(folder).expanduser()
        self.max_bytes = max_bytes
        self.hits = self.misses = 0
        self.close("not used yet" if max_bytes else "turned off")

    @classmethod
    def from_argument(cls, value: Any) -> "TeacherCache":
        """The cache that the Distiller's `teacher_cache` stands for."""
        if isinstance(value, TeacherCache):
            return value
        if isinstance(value, bool) or value == "auto":
            return cls() if value else cls(max_bytes=0)
        if isinstance(value, str | os.PathLike) and value:
            return cls(folder=value)
        raise TypeError(
            '`teacher_cache` must be "auto", False, a folder or a `kd.TeacherCache`. '
            f"Received: teacher_cache={value!r}"
        )

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    @property
    def rows(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return (
            f"<TeacherCache: {self.status}, {self.hit_rate:.0%} hits, {self.rows:,} rows, "
            f"{self.nbytes / 2**20:.1f} MiB>"
        )

    def get_config(self) -> dict[str, Any]:
        return {"folder": self.folder and str(self.folder), "max_bytes": self.max_bytes}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TeacherCache":
        return cls(**config)

    def close(self, reason: str) -> None:
        """Forgets every row."""
        self.status = reason
        self.fingerprint: str | None = None
        self.nbytes = 0
        self.full = False
        self._rows: dict[int, bytes] = {}
        self._shards: Shards | None = None

    def open(self, fingerprint: str) -> None:
        """Starts afresh for the teacher with this fingerprint, with what the folder has of it."""
        self.close("on")
        if self.folder:
            self._shards = Shards(self.folder, fingerprint)
            for key, row in self._shards.read():
                if key not in self._rows and not self._add(key, row):
                    break
        self.fingerprint = fingerprint

    def get(self, keys: Sequence[int]) -> list[bytes | None]:
        rows = list(map(self._rows.get, keys))
        misses = rows.count(None)
        self.hits += len(keys) - misses
        self.misses += misses
        return rows

    def put(self, keys: Sequence[int], rows: Sequence[bytes]) -> list[int]:
        """Returns the keys of the rows that were new and had room."""
        added = []
        for key, row in zip(keys, rows, strict=True):
            if not self.full and key not in self._rows and self._add(key, row):
                added.append(key)
                if self._shards:
                    self._shards.append(key, row)
        return added

    def remove(self, keys: Sequence[int]) -> None:
        for key in self._rows.keys() & keys:
            self.nbytes -= len(self._rows.pop(key)) + _OVERHEAD
        self._rows = dict(self._rows)  # A dict keeps its table when entries leave.
        self.full = False

    def flush(self) -> None:
        if self._shards:
            self._shards.flush()

    def _add(self, key: int, row: bytes) -> bool:
        self.full = self.nbytes + len(row) + _OVERHEAD > self.max_bytes
        if self.full:
            self.status = "full"
        else:
            self._rows[key] = row
            self.nbytes += len(row) + _OVERHEAD
        return not self.full
