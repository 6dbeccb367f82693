"""Losses on what is inside a transformer's attention."""

import math
from typing import Any

import keras
from keras import ops

from keras_kd.common.checks import check_count
from keras_kd.common.types import Shape, Tensor
from keras_kd.losses.base import DistillationLoss, Weight
from keras_kd.losses.logits import kl_divergence

_LEAST = 1e-12  # A probability. It keeps the logarithm, and its gradient, finite.
_PADDING = -1e9
_MOST_RELATION_HEADS = 12


@keras.saving.register_keras_serializable("keras_kd")
class AttentionMaps(DistillationLoss):
    """`KL(teacher || student)` of where each position attends (after Jiao et al. 2020, TinyBERT).

    Equal numbers of heads are compared head by head, and unequal ones by their means. Padding
    counts neither as a query nor as a key.

    Args:
        teacher_layer: A transformer block or an attention layer, of KerasHub or of Keras.
        student_layer: Likewise for the student. With a `*` in both, two runs of them are paired.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    distiller = kd.Distiller(encoder, small_encoder, kd.losses.AttentionMaps("block_*", "block_*"))
    distiller.compile("adam")
    distiller.fit(tokens)
    ```
    """

    def __init__(
        self,
        teacher_layer: str,
        student_layer: str,
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        taps = _inside("teacher_layer", teacher_layer), _inside("student_layer", student_layer)
        super().__init__(*(f"{x}[attention]" for x in taps), weight=weight, name=name, **kwargs)

    def build(self, student_shape: Shape, summary_shape: Shape) -> None:
        _check_positions(self.name, summary_shape[1::2], student_shape[1::2])

    def call(self, student: Tensor, summary: Tensor) -> Tensor:
        q, p = student, summary  # (batch, queries, heads, keys)
        if q.shape[2] != p.shape[2]:
            q, p = (ops.mean(x, axis=2, keepdims=True) for x in (q, p))
        log_q, log_p = (ops.log(x + _LEAST) for x in (q, p))
        return ops.mean(ops.sum(p * (log_p - log_q), axis=-1), axis=-1)


@keras.saving.register_keras_serializable("keras_kd")
class MiniLM(DistillationLoss):
    """Self-attention relations (Wang et al. 2021, "MiniLMv2"). It needs no adapter.

    The queries' heads are joined and split into R relation heads, and each gives
    `softmax(A A^T / sqrt(width / R))` over the positions that are not padding. The term is the mean
    `KL(teacher || student)` of those, added up over the queries, the keys and the values.

    Args:
        teacher_layer: A transformer block or an attention layer, of KerasHub or of Keras. The
            paper takes the last one.
        student_layer: Likewise for the student. With a `*` in both, two runs of them are paired.
        relation_heads: R, which must divide both models' widths. By default the largest such
            number up to 12.
        weight: The term's factor: a number, a Keras schedule or `"auto"`.
        name: The term's key in the logs.

    Example:

    ```python
    distiller = kd.Distiller(encoder, small_encoder, kd.losses.MiniLM("block_1", "block_0"))
    distiller.compile("adam")
    distiller.fit(tokens)
    ```
    """

    settings = (*DistillationLoss.settings, "relation_heads")

    def __init__(
        self,
        teacher_layer: str,
        student_layer: str,
        relation_heads: int | None = None,
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        taps = _inside("teacher_layer", teacher_layer), _inside("student_layer", student_layer)
        parts = ([f"{x}[{part}]" for part in ("query", "key", "value")] for x in taps)
        super().__init__(*parts, weight=weight, name="minilm" if name is None else name, **kwargs)
        given = relation_heads is not None
        self.relation_heads = check_count("relation_heads", relation_heads) if given else None

    def call(self, student: tuple, summary: tuple, mask: Tensor | None = None) -> Tensor:
        _check_positions(self.name, *([x.shape[1] for x in side] for side in (summary, student)))
        heads = self._heads([x.shape[-1] for x in (*summary, *student)])
        divergences = [
            kl_divergence(_relations(theirs, heads, mask), _relations(ours, heads, mask))
            for ours, theirs in zip(student, summary, strict=True)
        ]
        return ops.mean(sum(divergences), axis=1)

    def _heads(self, widths: list[int]) -> int:
        common = math.gcd(*widths)
        if self.relation_heads and common % self.relation_heads:
            raise ValueError(
                f"`relation_heads` of '{self.name}' must divide the widths {sorted(set(widths))}. "
                f"Received: relation_heads={self.relation_heads}"
            )
        fitting = (x for x in range(1, _MOST_RELATION_HEADS + 1) if not common % x)
        return self.relation_heads or max(fitting)


def _relations(x: Tensor, heads: int, mask: Tensor | None) -> Tensor:
    """(batch, positions, width) -> log-probabilities, (batch, heads, positions, positions)."""
    batch, positions, width = ops.shape(x)
    x = ops.transpose(ops.reshape(x, (batch, positions, heads, width // heads)), (0, 2, 1, 3))
    scores = ops.matmul(x, ops.swapaxes(x, 2, 3)) / math.sqrt(width // heads)
    return ops.log_softmax(
        scores if mask is None else ops.where(mask[:, None, None], scores, _PADDING)
    )


def _inside(name: str, tap: Any) -> str:
    if not isinstance(tap, str):
        raise TypeError(
            f"`{name}` must name a block or an attention layer. Received: {name}={tap!r}"
        )
    return tap.removesuffix("[attention]")


def _check_positions(name: str, teacher: Any, student: Any) -> None:
    if any(a and b and a != b for a, b in zip(teacher, student, strict=True)):
        raise ValueError(
            f"Loss '{name}' needs the same positions in both models. "
            f"Received: teacher {tuple(teacher)}, student {tuple(student)}"
        )
