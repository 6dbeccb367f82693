"""The user's Keras metrics, for one of the models that are compared."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_kd.common.types import Tensor


class KerasMetrics:
    """Keras resolves the names, as `compile` does. The user's own objects are left as they were."""

    def __init__(self, metrics: Sequence[Any]) -> None:
        own = [x.from_config(x.get_config()) if isinstance(x, keras.Metric) else x for x in metrics]
        self._model = keras.Sequential()
        self._model.compile(weighted_metrics=own)

    def add(self, y: Tensor, raw: Tensor, weights: np.ndarray) -> None:
        """`weights` has a value for each row or position, which is 0 where the label is void."""
        tensors = [
            keras.ops.convert_to_tensor(x) for x in (_cleared(y, weights), _cleared(raw, weights))
        ]
        uniform = (weights == 1).all()
        self._model.compute_metrics(None, *tensors, None if uniform else weights.astype("float32"))

    def figures(self) -> dict[str, Any]:
        results = self._model.get_metrics_result()
        return {name: np.asarray(x).tolist() for name, x in results.items() if name != "loss"}


def _cleared(values: Tensor, weights: np.ndarray) -> np.ndarray:
    values = np.array(values)
    if values.shape[: weights.ndim] == weights.shape:
        values[weights == 0] = 0
    return values
