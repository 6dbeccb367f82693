"""Callbacks for a Distiller."""

import os

import keras

from keras_kd.distribute import destination

__all__ = ["StudentCheckpoint"]


class StudentCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the student alone after an epoch, in a file that loads without `keras_kd`.

    A kill during the write leaves the last good file.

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

    def set_model(self, model: keras.Model) -> None:
        if not hasattr(model, "student"):
            raise TypeError(f"`StudentCheckpoint` needs a `kd.Distiller`. Received: {model}")
        super().set_model(_SavesStudent(model))

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        if self._may_use_training_loss:
            monitor = "val_loss" if "val_loss" in (logs or {}) else "loss"
            if monitor == "loss" and self.monitor == "val_loss" and self.best is not None:
                return  # An epoch between two validations.
            if monitor != self.monitor and self.monitor == "loss":
                self.best = None  # The first validation; training losses do not compare with it.
            self.monitor = monitor
        super().on_epoch_end(epoch, logs)


class _SavesStudent:
    """What `ModelCheckpoint` sees: the Distiller's metrics, and the student's files."""

    def __init__(self, distiller: keras.Model) -> None:
        self._distiller = distiller

    @property
    def metrics(self) -> list[keras.Metric]:
        return self._distiller.metrics

    def save(self, filepath: str, overwrite: bool) -> None:
        with destination(filepath, self._distiller.distribute_strategy) as path:
            self._distiller.student.save(path)

    def save_weights(self, filepath: str, overwrite: bool) -> None:
        with destination(filepath, self._distiller.distribute_strategy) as path:
            self._distiller.student.save_weights(path)
