"""What a Distiller uses when no loss is named."""

from typing import Any

import keras
from keras import ops

from keras_kd.common.types import Tensor
from keras_kd.losses.base import DistillationLoss, Weight
from keras_kd.losses.blend import Blend
from keras_kd.losses.soft_target import SoftTarget


@keras.saving.register_keras_serializable("keras_kd")
class Default(Blend):
    """`Blend` on the outputs that are known to score classes, `NextTokens` on a large vocabulary,
    and `RawOutputs` on the others.
    """

    def __init__(self, *, name: str = "blend", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)


class NextTokens(SoftTarget):
    """Plain soft targets, which give a language model its lowest perplexity."""

    NAME = "soft_target"

    def __init__(self, weight: Weight) -> None:
        super().__init__(1.0, weight=weight, name=self.NAME)


class RawOutputs(DistillationLoss):
    """`Hint()` on outputs as they are. A student that brings it to 0 is right for every task."""

    NAME = "hint"

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight=weight, name=self.NAME)

    def call(self, student: Tensor, summary: Tensor) -> Tensor:
        # These may be logits, with classes ruled out. Other large values may be a regression's.
        kept = ~(_rules_out(student) | _rules_out(summary))
        errors = ops.square(ops.where(kept, student, 0.0) - ops.where(kept, summary, 0.0))
        return ops.divide_no_nan(ops.sum(errors, -1), ops.sum(ops.cast(kept, "float32"), -1))


def _rules_out(x: Tensor) -> Tensor:
    return (x < -1e29) | (ops.abs(x + 1e9) < 1e3)
