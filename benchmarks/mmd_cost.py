"""The time and memory of MMD with its gradient."""

import multiprocessing
import statistics
import time
from collections.abc import Callable

import tensorflow as tf
from arms import peak_memory

import keras_kd as kd


def speed_up() -> float:
    """Of the polynomial kernel, the teacher's half included, over a 4-D broadcast."""
    maps = [tf.random.normal((64, 8, 8, 256)) for _ in range(2)]
    loss = kd.losses.MMD()
    steps = [_with_gradient(_broadcast), _with_gradient(lambda s, t: loss(s, loss.summarize(t)))]
    times: list[list[float]] = [[], []]
    for _ in range(8):
        for step, own, calls in zip(steps, times, (1, 20), strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                step(*maps)
            own.append((time.perf_counter() - start) / calls)
    return statistics.median(times[0][1:]) / statistics.median(times[1][1:])


def peak_mib(kernel: str) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_run_wide, [kernel])


def _run_wide(kernel: str) -> float:
    loss = kd.losses.MMD(kernel=kernel)
    step = _with_gradient(lambda s, t: loss(s, loss.summarize(t)))
    for _ in range(3):
        step(tf.random.normal((32, 14, 14, 256)), tf.random.normal((32, 14, 14, 1024)))
    return peak_memory()


def _broadcast(student: tf.Tensor, teacher: tf.Tensor) -> tf.Tensor:
    s, t = (
        tf.math.l2_normalize(tf.transpose(tf.reshape(x, (64, 64, -1)), (0, 2, 1)), axis=-1)
        for x in (student, teacher)
    )

    def kernel(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(tf.reduce_sum(x[:, None] * y[:, :, None], -1)), (1, 2))

    return kernel(t, t) + kernel(s, s) - 2 * kernel(t, s)


def _with_gradient(loss: Callable) -> Callable:
    @tf.function(autograph=False)
    def step(student: tf.Tensor, teacher: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(student)
            value = tf.reduce_mean(loss(student, teacher))
        return value, tape.gradient(value, student)

    return step
