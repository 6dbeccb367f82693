"""One teacher's rows, and the memory that the rows of several teachers share."""

import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

from keras_kd.teachers.cache.shards import Shards

_OVERHEAD = 160  # Bytes that Python spends on a row besides its content.

lock = threading.RLock()  # One for the process, since a section makes room in those of any cache.
_folders: weakref.WeakSet[Shards] = weakref.WeakSet()


class Budget:
    """A limit on memory. Sections that are not in use give way, the least recently used first."""

    def __init__(self, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.sections: weakref.WeakSet[Section] = weakref.WeakSet()

    def room(self, wanted: int) -> float:
        """The free bytes, after freeing `wanted` if that is possible."""
        free = self.max_bytes - sum(section.nbytes for section in self.sections)
        if free < wanted:
            idle = [section for section in self.sections if not section.in_use]
            for section in sorted(idle, key=lambda section: section.used_at):
                free += section.give_way(min(wanted, self.max_bytes) - free)
        return free


class Section:
    """The rows of the teacher with this fingerprint, in memory and perhaps in a folder."""

    def __init__(self, fingerprint: str, budget: Budget, folder: Path | None) -> None:
        self.fingerprint, self._budget = fingerprint, budget
        self._rows: dict[int, bytes] = {}
        self.nbytes = 0
        self.full = self.in_use = False
        self.used_at = time.monotonic()
        self.shards = Shards(folder, fingerprint) if folder else None
        with lock:
            budget.sections.add(self)
            if self.shards:
                _folders.add(self.shards)
                weakref.finalize(self, self.shards.flush)  # Also when Python exits.

    def __len__(self) -> int:
        return len(self._rows)

    def catch_up(self) -> None:
        """Learns what other runs have added to the folder, in this process or in another."""
        if self.shards:
            with lock:
                for shards in _folders:
                    shards.flush()
                self.shards.refresh()

    def begin_pass(self) -> None:
        self.in_use, self.full = True, False

    def end_pass(self) -> None:
        self.in_use, self.used_at = False, time.monotonic()

    def get(self, keys: Sequence[int]) -> list[bytes | None]:
        rows = list(map(self._rows.get, keys))
        if self.shards and None in rows:
            with lock:
                stored = self.shards.read([key for key in keys if key not in self._rows])
                self._add(stored)
            rows = [row or stored.get(key) for key, row in zip(keys, rows, strict=True)]
        return rows

    def put(self, keys: Sequence[int], rows: Sequence[bytes]) -> list[int]:
        """Returns the keys of the rows that were new and had room."""
        with lock:
            added = self._add(dict(zip(keys, rows, strict=True)))
            if self.shards:
                for key in added:
                    self.shards.append(key, self._rows[key])
        return added

    def flush(self) -> None:
        if self.shards:
            with lock:
                self.shards.flush()

    def remove(self, keys: Iterable[int]) -> None:
        with lock:
            for key in self._rows.keys() & keys:
                self.nbytes -= len(self._rows.pop(key)) + _OVERHEAD
            self._rows = dict(self._rows)  # A dict keeps its table when entries leave.
            self.full = False

    def clear(self) -> None:
        """Forgets the rows in memory, and does not write those that the folder lacks."""
        with lock:
            self._rows, self.nbytes, self.full = {}, 0, False
            if self.shards:
                self.shards.discard_pending()

    def give_way(self, wanted: float) -> int:
        """Frees that many bytes, or all that it has. Returns how many it freed."""
        before = self.nbytes
        while self._rows and before - self.nbytes < wanted:
            self.nbytes -= len(self._rows.popitem()[1]) + _OVERHEAD
        self._rows = self._rows or {}
        return before - self.nbytes

    def _add(self, rows: dict[int, bytes]) -> list[int]:
        sizes = {key: len(row) + _OVERHEAD for key, row in rows.items() if key not in self._rows}
        room, added = 0 if self.full else self._budget.room(sum(sizes.values())), []
        for key, size in sizes.items():
            if (room := room - size) < 0:
                self.full = True
                break
            self._rows[key] = rows[key]
            self.nbytes += size
            added.append(key)
        return added
