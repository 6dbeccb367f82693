"""What an int8 teacher costs a CIFAR-100 student. Run it again to go on after an interruption."""

import dataclasses
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tables
from cifar_runs import SETTINGS, Runs, accuracy
from tables import Table

import keras_kd as kd

SETTING = dataclasses.replace(SETTINGS["short"], teacher_epochs=5, epochs=3, views=2)
SEEDS = 0, 1, 2


def cifar(runs: Runs) -> Table:
    """CIFAR-100, test accuracy"""
    teacher, test = runs.teacher(), runs.splits["test"]

    def student(dtype: str | None, seed: int) -> keras.Model:
        def train(network: keras.Model) -> None:
            distiller = kd.Distiller(
                teacher, network, teacher_cache=runs.cache, teacher_dtype=dtype
            )
            runs.fit(f"{dtype}-{seed}", distiller, SETTING.epochs, seed=seed)

        return runs.model(f"{dtype}-{seed}", train, seed=seed)

    yield f"Teacher ({accuracy(teacher, test):.1f})", *(f"Seed {x}" for x in SEEDS), "Mean"
    for dtype in None, "int8":
        scores = [accuracy(student(dtype, seed), test) for seed in SEEDS]
        yield dtype or "float32", *(f"{x:.2f}" for x in [*scores, np.mean(scores)])


if __name__ == "__main__":
    parser = tables.training_parser(__doc__, "runs/int8_teacher")
    tables.run(parser, [cifar], lambda options: Runs(SETTING, options.out, options.data_dir))
