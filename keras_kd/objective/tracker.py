"""Running means of the losses and the agreement, which do not depend on the batch size."""

from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from keras_kd.common.types import Tensor


class LossTracker(keras.Metric):
    """Adds up a fixed list of entries, each a mean with its own count.

    One variable holds them all: a step then pays for one update, not for a metric each.

    Args:
        entries: For each entry, the log keys that its mean is added to, with a factor.
    """

    def __init__(self, entries: Sequence[Mapping[str, float]]) -> None:
        super().__init__(name="loss", dtype="float32")
        self._entries = entries
        self._sums = self.add_variable((3, len(entries)), "zeros", "float32", name="sums")

    def update_state(self, totals: Tensor, loss_totals: Tensor, counts: Tensor) -> None:
        """Takes each entry's total, its total as weighted in the loss, and its count."""
        self._sums.assign_add(tf.stack([totals, loss_totals, counts]))

    def result(self) -> dict[str, Tensor]:
        totals, loss_totals, counts = tf.unstack(tf.convert_to_tensor(self._sums))
        logs = {"loss": tf.reduce_sum(tf.math.divide_no_nan(loss_totals, counts))}
        means = tf.unstack(tf.math.divide_no_nan(totals, counts))
        for mean, entry in zip(means, self._entries, strict=True):
            for key, factor in entry.items():
                value = mean if factor == 1 else factor * mean
                logs[key] = logs[key] + value if key in logs else value
        return logs
