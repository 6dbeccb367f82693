"""The time that combining a generalist's and its specialists' answers takes, the networks aside."""

import statistics
import timeit

import numpy as np
import tensorflow as tf

from keras_kd.specialists.consensus import consensus

ROWS, CLASSES, SPECIALISTS = 1000, 1000, 20


def seconds(active_share: float) -> float:
    """For specialists of 100 random classes each, which therefore overlap."""
    rng = np.random.default_rng(0)
    clusters = [rng.choice(CLASSES, 100, replace=False).tolist() for _ in range(SPECIALISTS)]
    general = tf.random.normal((ROWS, CLASSES), stddev=3.0)
    special = [tf.random.normal((ROWS, 101), stddev=3.0) for _ in clusters]
    active = tf.random.uniform((ROWS, SPECIALISTS)) < active_share
    combine = tf.function(lambda *answers: consensus(*answers, clusters), autograph=False)
    times = timeit.repeat(lambda: combine(general, special, active), number=1, repeat=6)
    return statistics.median(times[1:])
