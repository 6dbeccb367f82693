"""The cache's folder: `v1/<teacher's fingerprint>/<random name>.npz`.

A file holds `keys` (n, uint64), `rows` (n x width, uint8) and `teacher`, the fingerprint. Files
are only ever added, each by a rename, so a kill or a second run cannot harm one.
"""

import collections
import contextlib
import errno
import functools
import time
import uuid
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

FORMAT_VERSION = 1
_FLUSH_BYTES, _FLUSH_SECONDS = 64 * 2**20, 60


class Shards:
    """One teacher's files. Only their keys are held in memory: rows are read when asked for."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._folder = folder / f"v{FORMAT_VERSION}" / fingerprint
        self._pending: dict[int, bytes] = {}
        self._pending_bytes, self._flushed_at = 0, time.monotonic()
        self._seen: set[Path] = set()
        self._files: list[_Shard] = []
        self._keys = np.empty(0, np.uint64)  # Sorted.
        self._places = np.empty((0, 2), np.int32)  # For each key, its file and its row there.
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # `flush` warns of those.
                raise ValueError(
                    f"`teacher_cache` must be a folder that can be made ({error.strerror}). "
                    f"Received: teacher_cache='{folder}'"
                ) from error

    @property
    def flush_is_due(self) -> bool:
        late = time.monotonic() - self._flushed_at > _FLUSH_SECONDS
        return bool(self._pending) and (late or self._pending_bytes >= _FLUSH_BYTES)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def refresh(self) -> None:
        """Reads the keys of the files that have appeared since the last call."""
        keys, places = [self._keys], [self._places]
        for path in sorted(set(self._folder.glob("*.npz")) - self._seen):
            self._seen.add(path)
            with _skipped_if_damaged(path):
                own = _keys_in(path, self._fingerprint)
                keys.append(own)
                places.append(np.c_[np.full(len(own), len(self._files)), : len(own)])
                self._files.append(_Shard(path))
        if len(keys) > 1:
            order = np.argsort(joined := np.concatenate(keys), kind="stable")
            self._keys, self._places = joined[order], np.concatenate(places, dtype="int32")[order]

    def read(self, keys: Sequence[int]) -> dict[int, bytes]:
        """The rows that the files have of these keys."""
        wanted = np.array(keys, np.uint64)
        starts, ends = (self._keys.searchsorted(wanted, side) for side in ("left", "right"))
        by_file: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for index in np.flatnonzero(ends > starts).tolist():
            for file, row in self._places[starts[index] : ends[index]].tolist():
                if self._files[file].layout:  # A later file may make up for a damaged one.
                    by_file[file][keys[index]] = row
                    break
        found: dict[int, bytes] = {}
        for file, rows in by_file.items():
            found |= self._files[file].read(rows)
        return found

    def append(self, key: int, row: bytes) -> None:
        self._pending[key] = row
        self._pending_bytes += len(row)

    def discard_pending(self) -> None:
        self._pending, self._pending_bytes = {}, 0

    def flush(self) -> None:
        by_width: dict[int, dict[int, bytes]] = collections.defaultdict(dict)
        for key, row in self._pending.items():
            by_width[len(row)][key] = row
        self.discard_pending()
        for rows in by_width.values():
            self._write(rows)
            self._flushed_at = time.monotonic()

    def _write(self, rows: dict[int, bytes]) -> None:
        keys = np.fromiter(rows, np.uint64)
        content = np.frombuffer(b"".join(rows.values()), np.uint8).reshape(len(keys), -1)
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                np.savez(file, keys=keys, rows=content, teacher=self._fingerprint)
            partial.replace(partial.with_suffix(".npz"))
        except OSError as error:
            warnings.warn(
                f"Cannot write to the teacher cache in {self._folder} ({error.strerror}). "
                "Training goes on with the rows in memory.",
                stacklevel=2,
            )
            with contextlib.suppress(OSError):
                partial.unlink()


class _Shard:
    """One file, whose checksum is tested when its first row is wanted."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @functools.cached_property
    def layout(self) -> tuple[int, int] | None:
        """Where the rows start, and their width. `None` if the file is damaged."""
        with (
            _skipped_if_damaged(self._path),
            self._path.open("rb") as file,
            zipfile.ZipFile(file) as archive,
        ):
            if archive.testzip():
                raise ValueError("wrong checksum")
            with archive.open("rows.npy") as member:
                start = file.tell()  # `np.savez` does not compress.
                np.lib.format.read_magic(member)
                (_, width), *_ = np.lib.format.read_array_header_1_0(member)
                return start + member.tell(), width
        return None

    def read(self, numbers: dict[int, int]) -> dict[int, bytes]:
        """From each key's row number to its row."""
        assert self.layout
        (start, width), rows = self.layout, {}
        with contextlib.suppress(OSError), self._path.open("rb") as file:  # It may be deleted.
            for key, number in numbers.items():
                file.seek(start + number * width)
                rows[key] = file.read(width)
        return {key: row for key, row in rows.items() if len(row) == width}


def _keys_in(path: Path, fingerprint: str) -> np.ndarray:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as shard:
        if shard["teacher"] != fingerprint:
            raise ValueError("another teacher's")
        return shard["keys"].astype(np.uint64).ravel()


@contextlib.contextmanager
def _skipped_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage can surface as nearly any error of zip or NumPy.
        warnings.warn(f"Skipping the damaged cache file {path}: {error}", stacklevel=2)
