"""A training run that tests start, kill and restart: `resumable.py FOLDER [STEP_TO_DIE_AT]`."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from helpers import CLASSES, chain, cnn, compiled, fit, from_logits, integers, mixed_losses, normal

import keras_kd as kd


def run(folder, strategy, die_at=None, dropout=0.0):
    """Trains for 3 epochs of 3 steps. Returns the Distiller and the epochs that this call ran."""

    def maybe_die(batch, logs):
        if distiller.optimizer.iterations.numpy() == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        student = chain((8, 8, 3), keras.layers.Dropout(dropout), cnn(2), seed=2)
        optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3)
        distiller = compiled(cnn(1, 6), student, mixed_losses(), from_logits(), optimizer)
    callbacks = [
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        keras.callbacks.ModelCheckpoint(folder / "distiller.keras"),
        kd.callbacks.StudentCheckpoint(folder / "student.keras"),
        keras.callbacks.LambdaCallback(on_train_batch_end=maybe_die),
    ]
    data = normal(17, 8, 8, 3), integers(CLASSES, 17)
    history = fit(distiller, *data, batch_size=8, epochs=3, shuffle=True, callbacks=callbacks)
    return distiller, len(history["loss"])


if __name__ == "__main__":
    folder, die_at = Path(sys.argv[1]), int(sys.argv[2])
    if "TF_CONFIG" in os.environ:
        distiller, epochs = run(folder, tf.distribute.MultiWorkerMirroredStrategy(), die_at)
        np.savez(folder / f"weights-{os.environ['WORKER']}.npz", epochs, *distiller.get_weights())
    else:
        run(folder, tf.distribute.get_strategy(), die_at, dropout=0.3)
