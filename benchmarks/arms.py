"""Time several `fit` calls that take turns, an epoch at a time, each in a process of its own."""

import contextlib
import dataclasses
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from pairs import LANGUAGE_MODELS, PAIRS, random_data, random_text

import keras_kd as kd
from keras_kd.common.quiet import quietly

TAP = "stage3_sum"
# What to replace, and with which result, to turn each one off.
SHORTCUTS = {
    "Folding BatchNorm": ("teachers.passes.in_graph.fold_batch_norms", contextlib.nullcontext()),
    "Reading ahead": ("training.loop.Loop._may_read_ahead", False),
    "Pausing the cache": ("teachers.cache.repeats.RepeatWatch.end_pass", None),
}
FILES = {".keras": None, ".onnx": "onnx", ".tflite": "litert", "SavedModel": "tf_saved_model"}
KINDS = ["Keras model", *FILES, "Function", "Stored"]


@dataclasses.dataclass(frozen=True)
class Arm:
    """One way to train one pair's student."""

    pair: str
    trainer: str  # "alone", "peer" or "ours"
    source: str = "tf.data"  # or "arrays", "PyDataset", or "fresh" for inputs that never repeat
    features: bool = False
    scale: int = 1  # Of the number of examples.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For our Distiller.
    without: str | None = None  # One of `SHORTCUTS`.
    compile: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    kind: str = "Keras model"  # One of `KINDS`.


class Timing(NamedTuple):
    step_ms: float  # The median over the epochs after the first.
    fit_s: float  # From making the distiller to the end of `fit`.
    peak_mib: float
    cache_mib: float


def race(arms: list[Arm], epochs: int) -> list[Timing]:
    context = multiprocessing.get_context("spawn")
    pipes = []
    for arm in arms:
        ours, theirs = context.Pipe()
        context.Process(target=_run, args=(arm, epochs, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    replies = [pipe.recv() for pipe in pipes]  # All have their models and data.
    for _ in range(epochs + 1):
        for index, pipe in enumerate(pipes):
            pipe.send("go")
            replies[index] = pipe.recv()
    return replies


def peak_memory() -> float:
    """This process's, in MiB, on Linux. `getrusage` would carry over the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _run(arm: Arm, epochs: int, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    keras.utils.set_random_seed(0)
    if arm.without:
        name, result = SHORTCUTS[arm.without]
        mock.patch(f"keras_kd.{name}", lambda *_, **__: result).start()
    pair = (PAIRS | LANGUAGE_MODELS)[arm.pair]
    student = pair.student()
    teacher = None if arm.trainer == "alone" and not pair.tokens else pair.teacher()
    steps = pair.steps * arm.scale
    rows = steps * pair.batch
    x, y = random_text(rows, pair.tokens) if pair.tokens else random_data(student, rows)
    folder = tempfile.TemporaryDirectory()
    if arm.kind != KINDS[0]:
        teacher, x = _of_kind(arm.kind, teacher, x, Path(folder.name, f"teacher{arm.kind}"))
    data = _source(arm.source, x, y, pair.batch)
    turns: list[float] = []

    def wait_for_turn() -> None:
        pipe.send(None)
        pipe.recv()
        turns.append(-time.perf_counter())

    def end_turn(*_: Any) -> None:
        turns[-1] += time.perf_counter()
        wait_for_turn()

    wait_for_turn()
    model = _model(arm, teacher, student)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    kind = keras.Model if arm.trainer == "alone" else type(model)  # A KerasHub task adds a metric.
    kind.compile(model, "adam", loss, **arm.compile)
    turn_taker = keras.callbacks.LambdaCallback(on_epoch_end=end_turn)
    model.fit(**data, epochs=epochs, shuffle=False, verbose=0, callbacks=[turn_taker])
    turns[-1] += time.perf_counter()
    pipe.send(
        Timing(
            step_ms=1000 * statistics.median(turns[1:-1]) / steps,
            fit_s=sum(turns),
            peak_mib=peak_memory(),
            cache_mib=model.teacher_cache.nbytes / 2**20 if arm.trainer == "ours" else 0,
        )
    )


def _of_kind(kind: str, teacher: keras.Model, x: np.ndarray, path: Path) -> tuple[Any, Any]:
    """The teacher in that form, and the `x` that goes with it."""
    if kind == "Function":
        return teacher.predict_on_batch, x
    if kind == "Stored":
        return kd.teachers.Stored("answers"), {"x": x, "answers": teacher.predict(x, 256, 0)}
    teacher(x[:1])
    with quietly():
        teacher.export(str(path), FILES[kind], verbose=False) if FILES[kind] else teacher.save(path)
    return path, x


def _model(arm: Arm, teacher: keras.Model, student: keras.Model) -> keras.Model:
    if arm.trainer == "alone":
        return student
    if arm.trainer == "ours":
        losses = [kd.losses.Blend(), kd.losses.MMD(TAP, TAP)] if arm.features else None
        return kd.Distiller(teacher, student, **{"distillation_losses": losses, **arm.options})
    features = [keras.distillation.FeatureDistillation("mse", TAP, TAP)] * arm.features
    losses = [keras.distillation.LogitsDistillation(), *features]
    return keras.distillation.Distiller(teacher, student, losses)


def _source(kind: str, x: np.ndarray, y: np.ndarray, batch: int) -> dict[str, Any]:
    if kind == "arrays":
        return {"x": x, "y": y, "batch_size": batch}
    if kind == "PyDataset":
        return {"x": _Batches(x, y, batch)}
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch).cache()
    if kind == "fresh":
        shifts = tf.data.Dataset.counter().map(lambda i: tf.cast(i, tf.float32) / 1000)
        data = tf.data.Dataset.zip(data.repeat(), shifts).map(lambda xy, s: (xy[0] + s, xy[1]))
    # The autotuner stalls the end of short epochs at random, whoever trains.
    options = tf.data.Options()
    options.autotune.enabled = False
    return {
        "x": data.with_options(options),
        "steps_per_epoch": len(x) // batch if kind == "fresh" else None,
    }


class _Batches(keras.utils.PyDataset):
    def __init__(self, x: np.ndarray, y: np.ndarray, batch: int) -> None:
        super().__init__()
        self.batches = list(zip(*(np.split(a, len(x) // batch) for a in (x, y)), strict=True))

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.batches[index]
