"""A note inside a student's file of the score that made it the best, for a restarted run."""

import contextlib
import json
import re
import zipfile
from typing import NamedTuple

import h5py
import tensorflow as tf

from keras_kd.training.best_epochs import Score

_KEY = "keras_kd_best"


class Note(NamedTuple):
    """Keras ignores it: it is the comment of a `.keras` archive, or an attribute of an `.h5`."""

    score: Score
    rises: bool  # Whether more is better.
    student: str  # A digest of its weights' shapes.

    def text(self) -> str:
        return json.dumps({_KEY: self})

    @staticmethod
    def parse(text: str) -> Note | None:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            score, rises, student = json.loads(text)[_KEY]
            return Note(Score(*score), rises, student)
        return None


def write_note(path: str, note: Note) -> None:
    """Adds it to a local file."""
    if path.endswith(".h5"):
        with h5py.File(path, "a") as weights:
            weights.attrs[_KEY] = note.text()
    else:
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = note.text().encode()


def latest_note(pattern: str) -> str:
    """The text of the note in the newest file of a name such as `"best_{epoch}.keras"`, or `""`."""
    literals = (re.sub(r"[][*?\\]", r"\\\g<0>", x) for x in re.split(r"{.*?}", pattern))
    # A missing or damaged file has no student to protect.
    with contextlib.suppress(OSError, ValueError, tf.errors.OpError, zipfile.BadZipFile):
        paths = tf.io.gfile.glob("*".join(literals)) if "{" in pattern else [pattern]
        path = max(paths, key=lambda path: (tf.io.gfile.stat(path).mtime_nsec, len(path), path))
        with tf.io.gfile.GFile(path, "rb") as file:
            if not path.endswith(".h5"):
                return zipfile.ZipFile(file).comment.decode()
            with h5py.File(file, "r") as weights:
                return weights.attrs.get(_KEY, "")
    return ""
