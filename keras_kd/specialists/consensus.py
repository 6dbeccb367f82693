"""The distribution that is closest to a generalist's and to its active specialists'."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_kd.common.types import Tensor

_TINY, _TOLERANCE, _MAX_STEPS = 1e-300, 1e-8, 2000


def consensus(
    general: Tensor, special: Sequence[Tensor], active: Tensor, clusters: Sequence[Sequence[int]]
) -> Tensor:
    """The log of the q that minimises `KL(p_g || q) + sum_m KL(p_m || q)` over the active m.

    A specialist's dustbin is compared with the sum of q over the classes that it does not have.

    Args:
        general: The generalist's logits, (batch, classes).
        special: Each specialist's corrected logits, (batch, its classes + 1).
        active: Which specialists count for each row, (batch, specialists).
        clusters: Each specialist's classes.
    """
    classes, active = general.shape[-1], tf.cast(active, tf.float64)
    p_general, *p_special = (tf.nn.softmax(tf.cast(x, tf.float64)) for x in (general, *special))
    p_special = [p * active[:, m, None] for m, p in enumerate(p_special)]
    own = tf.concat([p[:, :-1] for p in p_special], axis=1)
    named = tf.maximum(p_general + _sum_by(own, np.concatenate(clusters), classes), _TINY)

    # Classes that lie in the same dustbins keep their proportions, so only their sums are sought.
    in_dustbin = np.array([~np.isin(range(classes), cluster) for cluster in clusters])
    patterns, group = np.unique(in_dustbin, axis=1, return_inverse=True)
    group = group.reshape(-1)
    named_sums = _sum_by(named, group, patterns.shape[1])
    dustbins = tf.stack([p[:, -1] for p in p_special], axis=1)
    sums = _share_out(named_sums, dustbins, tf.constant(patterns, tf.float64))
    log_scales = tf.gather(tf.math.log(sums) - tf.math.log(named_sums), group, axis=1)
    return tf.cast(tf.math.log(named) + log_scales, tf.float32)


def _share_out(named: Tensor, dustbins: Tensor, patterns: Tensor) -> Tensor:
    """Gives each dustbin's mass to its groups in proportion to q, until q stays as it is."""

    def step(_: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        rates = dustbins / tf.matmul(q, patterns, transpose_b=True)
        mass = named + q * tf.matmul(rates, patterns)
        return q, mass / tf.reduce_sum(mass, axis=1, keepdims=True)

    def moves(last: Tensor, q: Tensor) -> Tensor:
        return tf.reduce_any(tf.abs(q - last) > _TOLERANCE * q)

    return tf.while_loop(moves, step, step(named, named), maximum_iterations=_MAX_STEPS)[1]


def _sum_by(columns: Tensor, targets: np.ndarray, count: int) -> Tensor:
    return tf.transpose(tf.math.unsorted_segment_sum(tf.transpose(columns), targets, count))
