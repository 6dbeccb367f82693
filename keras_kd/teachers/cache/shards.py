"""The cache's folder: `v1/<teacher's fingerprint>/<random name>.npz`.

A file holds `keys` (n, uint64), `rows` (n x width, uint8) and `teacher`, the fingerprint. Files
are only ever added, each by a rename, so a kill or a second run cannot harm one.
"""

import collections
import contextlib
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

FORMAT_VERSION = 1
_FLUSH_BYTES = 64 * 2**20


class Shards:
    """One teacher's files."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._folder = folder / f"v{FORMAT_VERSION}" / fingerprint
        self._pending: dict[int, dict[int, bytes]] = collections.defaultdict(dict)  # By width.
        self._pending_bytes = 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"`teacher_cache` must be a folder that can be made ({error.strerror}). "
                f"Received: teacher_cache='{folder}'"
            ) from error

    def read(self) -> Iterator[tuple[int, bytes]]:
        for path in sorted(self._folder.glob("*.npz")):
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as shard:
                    if shard.zip.testzip() or shard["teacher"] != self._fingerprint:
                        raise ValueError("wrong checksum or teacher")
                    rows = list(zip(shard["keys"].tolist(), map(bytes, shard["rows"]), strict=True))
            except Exception as error:  # Damage can surface as nearly any error of zip or NumPy.
                warnings.warn(f"Skipping the damaged cache file {path}: {error}", stacklevel=2)
            else:
                yield from rows

    def append(self, key: int, row: bytes) -> None:
        self._pending[len(row)][key] = row
        self._pending_bytes += len(row)
        if self._pending_bytes >= _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        for width, rows in self._pending.items():
            keys = np.fromiter(rows, np.uint64)
            content = np.frombuffer(b"".join(rows.values()), np.uint8).reshape(len(keys), width)
            partial = self._folder / f"{uuid.uuid4().hex}.partial"
            try:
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
        self._pending.clear()
        self._pending_bytes = 0
