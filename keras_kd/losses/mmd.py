"""Huang and Wang 2017, "Like What You Like": neuron selectivity transfer."""

import math
import numbers
from typing import Any

import keras
from keras import ops

from keras_kd.common.checks import check_choice, check_count
from keras_kd.common.types import Tap, Tensor
from keras_kd.losses import maps
from keras_kd.losses.base import Weight
from keras_kd.losses.summarized import SummarizedMapLoss


@keras.saving.register_keras_serializable("keras_kd")
class MMD(SummarizedMapLoss):
    """The squared maximum mean discrepancy between the two models' channels, for each example.

    Each channel's map, flattened and scaled to length 1, is one sample, so the channel counts
    may differ. The larger of the two maps is average-pooled. At the default alpha, the paper's
    balance with the labels is `weight=25 / 9`, or `weight=50 / 9` for the Gaussian kernel.

    Args:
        teacher_layer: The teacher's tap, with at least one axis of positions.
        student_layer: The student's tap.
        kernel: `"linear"` for `x.y`, `"polynomial"` for `(x.y + offset)^degree`, or `"gaussian"`
            for `exp(-|x - y|^2 / (2 sigma^2))`.
        degree: Of the polynomial kernel.
        offset: Of the polynomial kernel.
        sigma: Of the Gaussian kernel. By default the example's mean distance between a teacher's
            and a student's channel, held constant in the gradient.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    losses = [kd.losses.Blend(), kd.losses.MMD("stage2", "stage2", weight="auto")]
    distiller = kd.Distiller(teacher, student, losses)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    settings = (*SummarizedMapLoss.settings, "kernel", "degree", "offset", "sigma")

    def __init__(
        self,
        teacher_layer: Tap = None,
        student_layer: Tap = None,
        kernel: str = "polynomial",
        degree: int = 2,
        offset: float = 0.0,
        sigma: float | None = None,
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(teacher_layer, student_layer, weight=weight, name=name, **kwargs)
        self.kernel = check_choice("kernel", kernel, ("linear", "polynomial", "gaussian"))
        if not (isinstance(offset, numbers.Real) and offset >= 0):
            raise ValueError(f"`offset` must be at least 0. Received: offset={offset!r}")
        if sigma is not None and not (isinstance(sigma, numbers.Real) and sigma > 0):
            raise ValueError(f"`sigma` must be above 0, or None. Received: sigma={sigma!r}")
        self.degree: int = check_count("degree", degree)
        self.offset: float = offset
        self.sigma: float | None = sigma

    def digest(self, teacher: Tensor) -> dict[str, Tensor]:
        """The kernel's mean embedding where that is the smaller, or else the samples."""
        *sizes, channels = teacher.shape[1:]
        quadratic = (self.kernel, self.degree, self.offset) == ("polynomial", 2, 0)
        few_positions = None not in sizes and math.prod(sizes) <= channels
        samples = _samples(teacher)
        if self.kernel == "linear" or (quadratic and few_positions):
            key, summary = "embedding", self._mean_embedding(samples)
        else:
            key, summary = "samples", samples
        return {key: ops.reshape(summary, (*ops.shape(teacher)[:-1], summary.shape[-1]))}

    def call(self, student: Tensor, summary: dict[str, Tensor]) -> Tensor:
        student, digest = self.at_one_size(student, summary)
        ((key, teacher),) = digest.items()
        student, teacher = _samples(student), maps.flatten_positions(teacher)
        if key == "embedding":
            return ops.sum(ops.square(self._mean_embedding(student) - teacher), axis=(1, 2))
        pairs = (teacher, teacher), (student, student), (teacher, student)
        if self.kernel == "gaussian":
            distances = [_squared_distances(*pair) for pair in pairs]
            rate = -0.5 / self._variance(distances[-1])
            kernels = [ops.exp(rate * distance) for distance in distances]
        else:
            shifted = [maps.gram(*pair) + self.offset for pair in pairs]
            kernels = [math.prod([x] * (self.degree - 1), start=x) for x in shifted]
        teachers, students, mixed = (ops.mean(kernel, axis=(1, 2)) for kernel in kernels)
        return teachers + students - 2 * mixed

    def _mean_embedding(self, samples: Tensor) -> Tensor:
        """The mean over channels of x, or of x x^T. MMD is the distance between two of these."""
        if self.kernel == "linear":
            return ops.mean(samples, axis=-1, keepdims=True)
        return ops.einsum("bpc,bqc->bpq", samples, samples) / samples.shape[-1]

    def _variance(self, squared_distances: Tensor) -> Tensor:
        if self.sigma is not None:
            return self.sigma**2
        distances = ops.sqrt(ops.stop_gradient(squared_distances))
        # Below this the distances are rounding noise.
        return ops.maximum(ops.square(ops.mean(distances, axis=(1, 2), keepdims=True)), 1e-4)


def _samples(feature: Tensor) -> Tensor:
    return maps.unit_vectors(maps.flatten_positions(feature), axis=1)


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    first_norms, second_norms = (ops.sum(ops.square(x), axis=1) for x in (first, second))
    norms = first_norms[:, :, None] + second_norms[:, None, :]
    return ops.relu(norms - 2 * maps.gram(first, second))
