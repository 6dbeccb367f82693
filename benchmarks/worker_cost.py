"""A step on two local workers, with a teacher and without. As a script, it is one worker."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
import warnings

import keras
import tensorflow as tf
from pairs import PAIRS, random_data

import keras_kd as kd

_STEPS, _TURNS = 150, 8


def step_ms() -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
    workers = [
        subprocess.Popen(
            [sys.executable, __file__],
            env={**os.environ, "TF_CONFIG": json.dumps(config)},
            stdout=subprocess.PIPE,
        )
        for config in configs
    ]
    chiefs, _ = (worker.communicate()[0] for worker in workers)
    return json.loads(chiefs)


def _work() -> None:
    warnings.simplefilter("ignore")
    strategy, pair = tf.distribute.MultiWorkerMirroredStrategy(), PAIRS["mlp-30"]
    keras.utils.set_random_seed(0)
    with strategy.scope():
        models = (
            kd.Distiller(None, pair.student(), []),
            kd.Distiller(pair.teacher(), pair.student()),
        )
        for model in models:
            model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = random_data(models[0].student, _STEPS * pair.batch)
    times: list[list[float]] = [[], []]
    for _ in range(_TURNS):
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model.fit(*data, batch_size=pair.batch, shuffle=False, verbose=0)
            own.append(1000 * (time.perf_counter() - start) / _STEPS)
    print(json.dumps([statistics.median(own[1:]) for own in times]))


if __name__ == "__main__":
    _work()
