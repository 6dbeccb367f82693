"""Train CIFAR-100 networks on one schedule, and keep each one so that a study can resume."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_kd as kd

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import common
from resnet import resnet

BATCH = 64
VALIDATION_SHARE = 0.1
CACHE_BYTES = 4 * 2**30


def convnet(widths: Sequence[int], classes: int = 100) -> keras.Model:
    """Three stages of two convolutions, with the taps of `resnet` at a fraction of its cost."""
    images = keras.Input((32, 32, 3))
    x = layers.Rescaling(1 / 64, offset=-2)(images)
    for number, width in enumerate(widths, start=1):
        stage = f"stage{number}"
        x = layers.Conv2D(width, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.BatchNormalization(momentum=0.9)(x)
        x = layers.ReLU(name="stem" if number == 1 else f"{stage}_start")(x)
        x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
        x = layers.BatchNormalization(momentum=0.9, name=f"{stage}_sum")(x)
        x = layers.ReLU(name=stage)(x)
    pooled = layers.GlobalAveragePooling2D(name="pooled")(x)
    return keras.Model(images, layers.Dense(classes)(pooled))


@dataclasses.dataclass(frozen=True)
class Setting:
    """The two networks and the schedule that every arm shares."""

    teacher: Callable[[], keras.Model]
    student: Callable[[], keras.Model]
    teacher_epochs: int
    epochs: int
    views: int | None  # How many fixed augmentations of each image the students see.
    rate: Callable[[int], Any]  # From the number of steps to the learning rate's schedule.


def cosine(steps: int, peak: float = 0.1) -> Any:
    warmup = steps // 20
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=peak, warmup_steps=warmup
    )


def _three_drops(steps: int) -> Any:
    drops = [steps * epoch // 240 for epoch in (150, 180, 210)]
    return keras.optimizers.schedules.PiecewiseConstantDecay(drops, [5e-2, 5e-3, 5e-4, 5e-5])


SETTINGS = {
    "short": Setting(
        lambda: convnet((64, 128, 256)), lambda: convnet((16, 48, 96)), 56, 12, 4, cosine
    ),
    "published": Setting(lambda: resnet(32, 4), lambda: resnet(8, 4), 240, 240, None, _three_drops),
}


class Runs:
    """CIFAR-100 with the end of its training set held out, and the networks trained on the rest."""

    def __init__(self, setting: Setting, folder: Path, data_dir: str | None) -> None:
        splits = common.load_images("cifar100", data_dir, None)
        self.splits = common.with_validation(*splits, VALIDATION_SHARE)
        self.class_names = common.class_names("cifar100", data_dir)
        self.setting, self.folder = setting, folder
        self.cache = kd.TeacherCache(folder / "teacher_cache", max_bytes=CACHE_BYTES)

    def teacher(self) -> keras.Model:
        def train(network: keras.Model) -> None:
            self.fit("teacher", network, self.setting.teacher_epochs, all_views=True)

        return self.model("teacher", train, self.setting.teacher)

    def model(
        self,
        name: str,
        train: Callable[[keras.Model], None],
        make: Callable[[], keras.Model] | None = None,
        seed: int = 0,
    ) -> keras.Model:
        """The network called `name`, by default a student. It is trained if it is not on disk."""

        def trained() -> keras.Model:
            keras.utils.set_random_seed(seed)
            network = (make or self.setting.student)()
            train(network)
            return network

        with contextlib.redirect_stdout(sys.stderr):
            return common.trained_once(self.folder / f"{name}.keras", trained)

    def fit(
        self,
        name: str,
        model: keras.Model,
        epochs: int,
        data: common.Split | None = None,
        *,
        labels: bool = True,
        all_views: bool = False,
        seed: int = 0,
    ) -> None:
        """Trains a network or a distiller, and adds each epoch's CPU time to the name's record."""
        views = None if all_views else self.setting.views
        batches = common.cropped_and_flipped(data or self.splits["train"], BATCH, seed, views)
        model.compile(
            # Keras's decay bypasses the momentum, so 5e-3 here acts as the papers' 5e-4.
            keras.optimizers.SGD(self.setting.rate(epochs * len(batches)), 0.9, weight_decay=5e-3),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True) if labels else None,
        )
        model(self.splits["train"][0][:1])  # A backup needs the peer's Distiller built.
        stage = name if labels else f"{name}, first stage"
        callbacks = [
            keras.callbacks.BackupAndRestore(self.folder / stage, delete_checkpoint=False),
            _Clock(),
            keras.callbacks.CSVLogger(self.folder / f"{stage}.csv", append=True),
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        model.fit(batches, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=2)

    def log(self, stage: str) -> np.ndarray:
        """What `fit` logged in each epoch, by key."""
        return np.genfromtxt(self.folder / f"{stage}.csv", delimiter=",", names=True, ndmin=1)

    def seconds(self, name: str) -> float:
        stages = [x for x in (name, f"{name}, first stage") if (self.folder / x).exists()]
        return sum(self.log(stage)["seconds"].sum() for stage in stages)


def accuracy(model: keras.Model, data: common.Split) -> float:
    """In percent."""
    scores = model.predict(data[0], batch_size=250, verbose=0)
    return 100 * np.mean(scores.argmax(axis=1) == data[1])


class _Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: dict) -> None:
        self._start = time.process_time()

    def on_epoch_end(self, epoch: int, logs: dict) -> None:
        logs["seconds"] = time.process_time() - self._start
