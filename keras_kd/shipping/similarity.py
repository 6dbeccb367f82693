"""Whether two embeddings, of any widths, find the same pairs of rows alike."""

import collections
from typing import Any

import numpy as np

WIDEST = 4096  # It keeps three matrices of width x width.


class SimilarityTally:
    """Pearson's correlation of two models' cosine similarities, over all pairs of rows.

    A sum over pairs is the norm of a Gram matrix, so time is linear in the rows, and it is exact.
    """

    def __init__(self) -> None:
        self._sums: dict[tuple, Any] = collections.defaultdict(float)
        self._own_pairs: dict[tuple, float] = collections.defaultdict(float)

    def add(self, rows: np.ndarray, reference: np.ndarray, weights: np.ndarray) -> None:
        sides = {"1": np.ones((len(rows), 1)), "a": _unit(rows), "b": _unit(reference)}
        lengths = {name: np.sum(x**2, axis=1) for name, x in sides.items()}
        for i, j in "11", "1a", "1b", "aa", "bb", "ab":
            self._sums[i, j] += (sides[i] * weights[:, None]).T @ sides[j]
            self._own_pairs[i, j] += np.sum(weights**2 * lengths[i] * lengths[j])

    def figures(self) -> dict[str, float]:
        pairs, a, b, aa, bb, ab = (np.sum(x**2) - self._own_pairs[k] for k, x in self._sums.items())
        spreads = aa * pairs - a**2, bb * pairs - b**2
        if min(spreads) <= 1e-14 * pairs**2:  # All pairs are equally alike, or there is only one.
            return {}
        return {"similarity_correlation": float((ab * pairs - a * b) / np.sqrt(np.prod(spreads)))}


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = np.where(np.isfinite(rows), rows, 0.0)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
