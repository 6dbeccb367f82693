"""Running means of the losses and the agreement, which do not depend on the batch size."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_kd.common.types import Logs, Tensor


class Entry(NamedTuple):
    """The keys that one mean is added to, each with a factor."""

    logs: Mapping[str, float]
    parts: Mapping[str, float]


class LossTracker(keras.Metric):
    """Adds up a fixed list of entries, each a mean with its own count.

    One variable holds them all: a step then pays for one update, not for a metric each.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        super().__init__(name="loss", dtype="float32")
        self._entries = entries
        self._sums = self.add_variable((3, len(entries)), "zeros", "float32", name="sums")

    def update_state(self, totals: Tensor, loss_totals: Tensor, counts: Tensor) -> None:
        """Takes each entry's total, its total as weighted in the loss, and its count."""
        self._sums.assign_add(tf.stack([totals, loss_totals, counts]))

    def result(self) -> Logs:
        totals, loss_totals, counts = tf.unstack(tf.convert_to_tensor(self._sums))
        loss = tf.reduce_sum(tf.math.divide_no_nan(loss_totals, counts))
        return {"loss": loss} | _added_up(totals, counts, (x.logs for x in self._entries))

    def parts(self) -> dict[str, float]:
        """The unweighted parts of the loss, by formulas that no schedule changes."""
        totals, _, counts = tf.unstack(tf.convert_to_tensor(self._sums))
        parts = _added_up(totals, counts, (x.parts for x in self._entries))
        return {key: float(part) for key, part in parts.items()}


def _added_up(totals: Tensor, counts: Tensor, keys: Iterable[Mapping[str, float]]) -> Logs:
    sums: Logs = {}
    for mean, own in zip(tf.unstack(tf.math.divide_no_nan(totals, counts)), keys, strict=True):
        for key, factor in own.items():
            value = mean if factor == 1 else factor * mean
            sums[key] = sums[key] + value if key in sums else value
    return sums
