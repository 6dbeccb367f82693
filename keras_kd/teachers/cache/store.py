"""The teacher's answers by the fingerprint of their input, in bounded memory."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_kd.teachers.cache.shards import Shards

_OVERHEAD = 160  # Bytes that Python spends on a row besides its content.
_USEFUL_HIT_RATE = 0.1
_SENTINELS = 1024
_BATCHES_A_LOOK = 4  # While asleep.


@dataclasses.dataclass
class _Trial:
    """Whether caching pays for one stream of data: the training data, or the validation data."""

    unproven: list[int] = dataclasses.field(default_factory=list)  # Added since a useful pass.
    hits: int = 0
    lookups: int = 0
    useless_passes: int = 0
    asleep: bool = False
    sentinels: set[int] = dataclasses.field(default_factory=set)  # Keys whose return wakes it.
    wake_below: float = 0
    patient: bool = False
    batches: int = 0


@keras.saving.register_keras_serializable("keras_kd")
class TeacherCache:
    """Remembers what the losses need from the teacher for each input row.

    It never changes a result: where it could, it starts afresh or steps aside, and says why in
    `status`. `hits`, `misses`, `hit_rate`, `rows` and `nbytes` show what it does.

    Args:
        folder: Also keep the rows in this folder, for later runs.
        max_bytes: The most memory that the rows may take. 0 turns the cache off.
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
        self.identity: str | None = None
        self.nbytes = 0
        self._rows: dict[int, bytes] = {}
        self._shards: Shards | None = None
        self._full = False
        self._trials = {training: _Trial(patient=bool(self.folder)) for training in (True, False)}

    def open(self, identity: str) -> None:
        """Starts afresh for the teacher with this fingerprint, with what the folder has of it."""
        self.close("on")
        if self.folder:
            self._shards = Shards(self.folder, identity)
            for key, row in self._shards.read():
                if key not in self._rows and not self._add(key, row):
                    break
        self.identity = identity

    def wake(self) -> None:
        """Gives new data a new chance."""
        for trial in self._trials.values():
            trial.asleep = False

    def looks_at_next(self, training: bool) -> bool:
        """Whether to look the next batch up. Asleep, a few suffice to notice a repeat."""
        trial = self._trials[training]
        trial.batches += 1
        return not trial.asleep or trial.batches % _BATCHES_A_LOOK == 0

    def get(self, keys: Sequence[int], training: bool) -> list[bytes | None]:
        rows = list(map(self._rows.get, keys))
        trial, misses = self._trials[training], rows.count(None)
        self.hits += len(keys) - misses
        self.misses += misses
        trial.hits += len(keys) - misses
        trial.lookups += len(keys)
        if trial.asleep:
            trial.sentinels.difference_update(keys)
            if len(trial.sentinels) < trial.wake_below:  # The inputs do repeat, only slowly.
                self._trials[training] = _Trial(patient=True)
                self.status = "on"
        return rows

    def accepts(self, training: bool) -> bool:
        return not (self._full or self._trials[training].asleep)

    def put(self, keys: Sequence[int], rows: Sequence[bytes], training: bool) -> None:
        for key, row in zip(keys, rows, strict=True):
            if self.accepts(training) and key not in self._rows and self._add(key, row):
                self._trials[training].unproven.append(key)
                if self._shards:
                    self._shards.append(key, row)

    def end_pass(self) -> None:
        """Writes the new rows out, and frees those that two passes in a row had no use for."""
        if self._shards:
            self._shards.flush()
        for trial in self._trials.values():
            if trial.lookups and not trial.asleep:
                self._judge(trial)
            trial.hits = trial.lookups = 0

    def _add(self, key: int, row: bytes) -> bool:
        self._full = self.nbytes + len(row) + _OVERHEAD > self.max_bytes
        if self._full:
            self.status = "full"
        else:
            self._rows[key] = row
            self.nbytes += len(row) + _OVERHEAD
        return not self._full

    def _judge(self, trial: _Trial) -> None:
        if trial.hits >= _USEFUL_HIT_RATE * trial.lookups:
            trial.unproven, trial.useless_passes = [], 0
            return
        trial.useless_passes += 1
        if trial.useless_passes < 2 or (trial.patient and not self._full):
            return
        self.status = "the rows do not fit" if self._full else "the inputs do not repeat"
        trial.sentinels = set() if self._full else set(trial.unproven[:_SENTINELS])
        trial.wake_below = 0.9 * len(trial.sentinels)
        for key in trial.unproven:
            self.nbytes -= len(self._rows.pop(key)) + _OVERHEAD
        self._rows = dict(self._rows)  # A dict keeps its table when entries leave.
        trial.unproven, trial.useless_passes, trial.asleep, self._full = [], 0, True, False
