"""What a batch says about which of its positions count, and how much."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
from keras import tree
from keras.utils import unpack_x_y_sample_weight

from keras_kd.common.types import Tensor, Tree
from keras_kd.objective import reduction
from keras_kd.objective.labels import LabelLoss
from keras_kd.probing.padding import PaddingInputs
from keras_kd.probing.preprocessing import Ready
from keras_kd.probing.records import TapInfo, TapTable


class Counting(NamedTuple):
    """For one tap. The models' own masks come on top of these."""

    masks: list[Tensor]
    weights: Tensor | None


class BatchCounting:
    """Reads the sample weights, the ignored labels, and a padding mask that the student lacks."""

    def __init__(self, batch: Tree, student: TapTable, label_losses: Sequence[LabelLoss]) -> None:
        x, y, self._sample_weight = unpack_x_y_sample_weight(batch)
        self.labelled_batch = y, self._sample_weight
        given = PaddingInputs(x.padding if isinstance(x, Ready) else x)
        unseen = len(given.names) == 1 and not any(tap.padding for tap in student.by_tap.values())
        self.padding = [given.mask(given.names[0])] if unseen else []
        self._labelled = [(label_loss, label_loss.labelled(y)) for label_loss in label_losses]

    @property
    def position_shapes(self) -> list[tf.TensorShape]:
        """Of the masks and weights that have a value for each position."""
        parts = tree.flatten([self.padding, self._sample_weight, [x for _, x in self._labelled]])
        shapes = [x.shape for x in parts if x is not None]
        return [shape for shape in shapes if shape[1:].num_elements() != 1]

    def at(self, tap: TapInfo) -> Counting:
        # An inner tap serves all outputs, so only a sole label loss can rule its positions out.
        inner = not tap.is_output and len(self._labelled) == 1
        labelled = [mask for label_loss, mask in self._labelled if inner or label_loss.is_on(tap)]
        return Counting(self.padding + [x for x in labelled if x is not None], self._weights(tap))

    def _weights(self, tap: TapInfo) -> Tensor | None:
        """An output's own sample weights. Any other tap gets the mean of the outputs' weights."""
        given = [weights for weights in tree.flatten(self._sample_weight) if weights is not None]
        if (own := tap.own_part(self._sample_weight)) is not None or len(given) <= 1:
            return own
        return tf.reduce_mean([reduction.per_example(weights) for weights in given], axis=0)
