"""`weight="auto"`: make a term's gradient as large as the main loss's."""

from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.types import Tensor
from keras_kd.losses import DistillationLoss

# In the first steps a term's gradient is mostly that of a new adapter or a random scale, and tens
# of times its later size. A weight that was fixed then would leave the term without effect.
SETTLING_STEPS = 500
_LARGEST = 1e5  # Beyond it the term's gradient is rounding noise, as for a copy of the teacher.
SCALE = 128.0  # Keeps small gradients of a float16 student from vanishing.


class AutoWeights:
    """The weights of a Distiller's losses, with a value for those that are `"auto"`.

    Such a weight is 0 until a training batch gives both gradients. It is measured once more after
    `SETTLING_STEPS`, and then stays as it is.
    """

    def __init__(self, losses: Sequence[DistillationLoss]) -> None:
        self._losses = list(losses)
        self._variable = keras.Variable("zeros", (len(losses),), "float32", trainable=False)
        self.assign([0.0] * len(losses), steps=0)

    @property
    def _auto(self) -> list[int]:
        return [index for index, loss in enumerate(self._losses) if is_auto(loss)]

    @property
    def unset(self) -> list[int]:
        return [index for index in self._auto if not self.values[index]]

    def assign(self, values: Sequence[float], steps: int) -> None:
        self.values, self.steps = list(values), steps
        self._variable.assign(np.array(values, "float32"))

    def are_due_within(self, steps: int) -> bool:
        settles = self.steps <= SETTLING_STEPS < self.steps + steps
        return bool(self._auto if settles else self.unset)

    def before_update(self, measured: Callable[[], Mapping[str, Tensor]]) -> None:
        """Counts a step, and sets the weights that are due from the result of `measure`."""
        if due := self._auto if self.steps == SETTLING_STEPS else self.unset:
            values, norms = list(self.values), measured()
            for index in due:
                values[index] = _ratio(norms, self._losses[index].name) or values[index]
            self.assign(values, self.steps)
        self.steps += 1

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
            parts = {name: SCALE * part for name, part in forward().items()}
        norms = {}
        for name, part in parts.items():
            gradients = tape.gradient(part, weights)
            dense = [tf.zeros(()) if g is None else tf.convert_to_tensor(g) for g in gradients]
            squares = [tf.reduce_sum(tf.cast(g, tf.float64) ** 2) for g in distribute.total(dense)]
            norms[f"gradient of {name}"] = tf.stack(squares)
        return norms


def is_auto(loss: DistillationLoss) -> bool:
    return loss.weight == "auto"


def _ratio(norms: Mapping[str, Tensor], term: str) -> float:
    """Of the main gradient's norm to the term's, on the weights that the term reaches; or 0."""
    main, own = (np.asarray(norms[f"gradient of {name}"]) for name in ("loss", term))
    with np.errstate(all="ignore"):
        ratio = np.sqrt(main[own > 0].sum() / own.sum())
    return float(np.float32(ratio)) if ratio <= _LARGEST else 0.0
