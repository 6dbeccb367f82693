"""`weight="auto"`: give a term a set share of the main loss's gradient."""

from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_kd import distribute, schedules
from keras_kd.losses import DistillationLoss
from keras_kd.types import Tensor

SHARE = 0.5
_LARGEST = 1e5  # Beyond it the term's gradient is rounding noise, as for a copy of the teacher.
_SCALE = 128.0  # Keeps small gradients of a float16 student from vanishing.


class AutoWeights:
    """The weights of a Distiller's losses, with a value for those that are `"auto"`.

    Such a weight is 0 until a training batch gives both gradients, and then stays as it is.
    """

    def __init__(self, losses: Sequence[DistillationLoss]) -> None:
        self._losses = list(losses)
        self._variable = keras.Variable("zeros", (len(losses),), "float32", trainable=False)
        self.values = [0.0] * len(losses)

    @property
    def pending(self) -> list[int]:
        """The positions of the losses that still lack a weight."""
        return [i for i, x in enumerate(self._losses) if is_auto(x) and not self.values[i]]

    def assign(self, values: Sequence[float]) -> None:
        self.values = list(values)
        self._variable.assign(np.array(values, "float32"))

    def weight_of(self, loss: DistillationLoss, step: Tensor) -> Tensor:
        if is_auto(loss):
            return self._variable[self._losses.index(loss)]
        return schedules.value_at(loss.weight, step)

    def measure(
        self, forward: Callable[[], Mapping[str, Tensor]], weights: Sequence[keras.Variable]
    ) -> dict[str, Tensor]:
        """The squared norms of the global batch's gradients, for each of the student's weights.

        It runs on each replica, and changes nothing.

        Args:
            forward: Gives the parts of the loss: `"loss"`, and one for each "auto" loss's name.
            weights: The student's.
        """
        ones = [(self._variable, tf.ones(self._variable.shape))]
        with keras.StatelessScope(ones), tf.GradientTape(persistent=True) as tape:
            parts = {name: _SCALE * part for name, part in forward().items()}
        norms = {}
        for name, part in parts.items():
            gradients = tape.gradient(part, weights)
            dense = [tf.zeros(()) if g is None else tf.convert_to_tensor(g) for g in gradients]
            squares = [tf.reduce_sum(tf.cast(g, tf.float64) ** 2) for g in distribute.total(dense)]
            norms[f"gradient of {name}"] = tf.stack(squares)
        return norms

    def settle(self, norms: Mapping[str, Tensor]) -> None:
        """Sets each pending weight that `measure`'s result allows, from the weights it reaches."""
        values, main = list(self.values), np.asarray(norms["gradient of loss"])
        for index in self.pending:
            own = np.asarray(norms[f"gradient of {self._losses[index].name}"])
            with np.errstate(all="ignore"):
                weight = SHARE * np.sqrt(main[own > 0].sum() / own.sum())
            values[index] = float(np.float32(weight)) if weight <= _LARGEST else 0.0
        self.assign(values)


def is_auto(loss: DistillationLoss) -> bool:
    return loss.weight == "auto"
