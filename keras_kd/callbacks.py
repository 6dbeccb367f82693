"""Callbacks for a Distiller."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from keras_kd import distribute
from keras_kd.probing.taps import is_built
from keras_kd.training.best_epochs import best_scores
from keras_kd.training.best_note import Note, latest_note, write_note

__all__ = ["StudentCheckpoint"]


class StudentCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the student alone after an epoch, in a file that loads without `keras_kd`.

    A kill during the write leaves the last good file. The file notes its student's score, so a
    restarted run only replaces it with a better one. Delete it to start a new contest.

    Args:
        filepath: Ends in `.keras`, or in `.weights.h5` with `save_weights_only=True`. It may hold
            fields such as `{epoch}`.
        monitor: The log that decides which student is the best. By default `val_loss`, or `loss`
            where there is no validation data.
        save_best_only: Keep the best student. With `False`, keep the latest.
        verbose, save_weights_only, mode, save_freq, initial_value_threshold: As for
            `keras.callbacks.ModelCheckpoint`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student)
    distiller.compile("adam", loss)
    checkpoint = kd.callbacks.StudentCheckpoint("best.keras")
    distiller.fit(x, y, epochs=2, validation_split=0.25, callbacks=[checkpoint])
    best = keras.saving.load_model("best.keras")
    ```
    """

    monitor: str
    best: float | None

    def __init__(
        self,
        filepath: str | os.PathLike,
        monitor: str | None = None,
        save_best_only: bool = True,
        *,
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(
            filepath,
            monitor or "val_loss",
            verbose,
            save_best_only,
            save_weights_only,
            mode,
            save_freq,
            initial_value_threshold,
        )
        self._may_use_training_loss = monitor is None
        self._earlier: Note | None = None  # That of an earlier run, for as long as it is the best.

    def set_model(self, model: keras.Model) -> None:
        if not hasattr(model, "student"):
            raise TypeError(f"`StudentCheckpoint` needs a `kd.Distiller`. Received: {model}")
        super().set_model(_SavesStudent(model, self._note))

    def on_train_begin(self, logs: dict | None = None) -> None:
        if not self.save_best_only or self in best_scores:
            return
        note = Note.parse(distribute.from_chief(self.model.strategy, latest_note(self.filepath)))
        monitors = ("loss", "val_loss") if self._may_use_training_loss else (self.monitor,)
        if note and note.score.monitor in monitors and self.model.may_be(note):
            value = note.score.value
            if self.best is None or (value >= self.best if note.rises else value <= self.best):
                self.monitor, self.best, self._earlier = note.score.monitor, value, note
                best_scores[self] = note.score

    def on_train_end(self, logs: dict | None = None) -> None:
        if self._earlier and best_scores[self] is self._earlier.score:
            warnings.warn(
                f"'{self.filepath}' still holds the student of an earlier run, whose "
                f"{self.monitor} of {self.best:.4g} this one did not beat. To keep this run's "
                "student, call `distiller.student.save`.",
                stacklevel=2,
            )

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        if self._may_use_training_loss:
            monitor = "val_loss" if "val_loss" in (logs or {}) else "loss"
            if monitor == "loss" and self.monitor == "val_loss" and self.best is not None:
                return  # An epoch between two validations.
            if monitor != self.monitor and self.monitor == "loss":
                self.best = None  # The first validation; training losses do not compare with it.
            self.monitor = monitor
        super().on_epoch_end(epoch, logs)

    def _note(self) -> Note | None:
        score = best_scores.get(self)
        return score and Note(score, bool(self.monitor_op(1, 0)), self.model.digest)


class _SavesStudent:
    """What `ModelCheckpoint` sees: the Distiller's metrics, and the student's files."""

    def __init__(self, distiller: keras.Model, note: Callable[[], Note | None]) -> None:
        self._distiller, self._note = distiller, note
        self.strategy = distiller.distribute_strategy

    @property
    def metrics(self) -> list[keras.Metric]:
        return self._distiller.metrics

    @property
    def digest(self) -> str:
        """Tells students of other sizes apart."""
        shapes = sorted(tuple(weight.shape) for weight in self._distiller.student.weights)
        return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]

    def may_be(self, note: Note) -> bool:
        """Whether the note is of a student like this one, which may not have its weights yet."""
        return note.student == self.digest or not is_built(self._distiller.student)

    def save(self, filepath: str, overwrite: bool) -> None:
        self._write(filepath, self._distiller.student.save)

    def save_weights(self, filepath: str, overwrite: bool) -> None:
        self._write(filepath, self._distiller.student.save_weights)

    def _write(self, filepath: str, save: Callable[[str], None]) -> None:
        with tempfile.TemporaryDirectory() as scratch:  # Only a local file can take the note.
            save(local := str(Path(scratch, Path(filepath).name)))
            if note := self._note():
                write_note(local, note)
            with distribute.destination(filepath, self.strategy) as path:
                tf.io.gfile.copy(local, path, overwrite=True)
