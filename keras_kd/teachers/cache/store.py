"""The teacher's answers by the fingerprint of their input, in bounded memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_kd.teachers.cache.section import Budget, Section, lock

_DEFAULT_BYTES = 2 * 2**30
_PROCESS_BUDGET = Budget(_DEFAULT_BYTES)
_SWITCHES = {"auto", "on", "off", "true", "false", "yes", "no", "none", "memory", "disabled"}


@keras.saving.register_keras_serializable("keras_kd")
class TeacherCache:
    """Remembers what the losses need from the teacher for each input row.

    It never changes a result: where it could, it starts afresh or steps aside, and says why in
    `status`. `hits`, `misses`, `hit_rate`, `rows` and `nbytes` show what it does. Distillers can
    share one, even in several threads.

    Args:
        folder: Also keep the rows in this local folder, for later runs.
        max_bytes: The most memory that the rows may take. 0 turns the cache off. All caches with
            the default of 2 GiB share those, and one that is idle gives way to one in use.

    Example:

    ```python
    cache = kd.TeacherCache("teacher_cache", max_bytes=2**30)
    distiller = kd.Distiller(teacher, student, teacher_cache=cache)
    distiller.compile("adam", loss)
    distiller.fit(x, y, epochs=2)
    assert cache.hit_rate == 0.5  # The second epoch did not run the teacher.
    ```
    """

    def __init__(
        self, folder: str | os.PathLike | None = None, max_bytes: int = _DEFAULT_BYTES
    ) -> None:
        if not isinstance(max_bytes, int | float) or not max_bytes >= 0:
            raise ValueError(f"`max_bytes` must be at least 0. Received: max_bytes={max_bytes!r}")
        if isinstance(folder, str) and (folder.strip().lower() in _SWITCHES or "://" in folder):
            raise ValueError(
                '`teacher_cache` must be "auto", False, or a local folder such as "./cache". '
                f"Received: teacher_cache={folder!r}"
            )
        self.folder = None if folder is None else Path(folder).expanduser()
        self.status = "not used yet" if max_bytes else "turned off"
        self.hits = self.misses = 0
        self._budget = _PROCESS_BUDGET if max_bytes == _DEFAULT_BYTES else Budget(max_bytes)
        self._sections: dict[str, Section] = {}

    @classmethod
    def from_argument(cls, value: Any) -> TeacherCache:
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
    def max_bytes(self) -> float:
        return self._budget.max_bytes

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    @property
    def rows(self) -> int:
        return sum(map(len, list(self._sections.values())))

    @property
    def nbytes(self) -> int:
        return sum(section.nbytes for section in list(self._sections.values()))

    def __repr__(self) -> str:
        return (
            f"<TeacherCache: {self.status}, {self.hit_rate:.0%} hits, {self.rows:,} rows, "
            f"{self.nbytes / 2**20:.1f} MiB>"
        )

    def get_config(self) -> dict[str, Any]:
        return {"folder": self.folder and str(self.folder), "max_bytes": self.max_bytes}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TeacherCache:
        return cls(config["folder"] and Path(config["folder"]), config["max_bytes"])

    def section(self, fingerprint: str) -> Section:
        """The rows of the teacher with this fingerprint."""
        with lock:
            self._sections = {key: x for key, x in self._sections.items() if len(x) or x.in_use}
            if fingerprint not in self._sections:
                self._sections[fingerprint] = Section(fingerprint, self._budget, self.folder)
            self._sections[fingerprint].begin_pass()
            return self._sections[fingerprint]

    def count(self, rows: Sequence[bytes | None]) -> int:
        """Counts the results of a look-up. Returns how many were hits."""
        misses = rows.count(None)
        with lock:
            self.hits += len(rows) - misses
            self.misses += misses
        return len(rows) - misses
