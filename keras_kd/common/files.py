"""Write a file whole or not at all."""

import contextlib
import errno
import os
import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike) -> Iterator[str]:
    """Yields a path to write at. If the block succeeds, the result takes the place of `path`.

    As when a file is written in place, a link is followed, and the permissions stay.
    """
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    target = _resolved(posixpath.join(folder, name))
    if Path(target).exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    # A fixed name, so that the next write clears what a killed one left.
    staging = posixpath.join(posixpath.dirname(target), f".{name}.partial")
    tf.io.gfile.makedirs(staging)
    try:
        if Path(target).exists():
            Path(staging).chmod(0o700)  # The file may be private.
        yield posixpath.join(staging, name)
        for written in tf.io.gfile.listdir(staging):  # Sharded weights are several files.
            _replace(posixpath.join(staging, written), _resolved(posixpath.join(folder, written)))
    finally:
        tf.io.gfile.rmtree(staging)


def copy_atomically(source: Path, target: str | os.PathLike) -> None:
    """Copies a file or a folder. Nothing is replaced until all is there; other files stay."""
    with contextlib.ExitStack() as renames:
        for part in [source] if source.is_file() else sorted(source.rglob("*")):
            inner = part.relative_to(source).parts
            if part.is_file():
                staged = renames.enter_context(atomic_write(posixpath.join(target, *inner)))
                tf.io.gfile.copy(part, staged, overwrite=True)
            else:
                tf.io.gfile.makedirs(posixpath.join(target, *inner))


def _resolved(path: str) -> str:
    return os.path.realpath(path) if Path(path).is_symlink() else path


def _replace(source: str, target: str) -> None:
    if Path(target).exists():
        old = Path(target).stat()
        with contextlib.suppress(AttributeError, PermissionError):  # Windows, or not the owner.
            os.chown(source, old.st_uid, old.st_gid)
        shutil.copymode(target, source)
    tf.io.gfile.rename(source, target, overwrite=True)
