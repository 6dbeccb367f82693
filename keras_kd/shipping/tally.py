"""One model's quality, added up batch by batch in constant memory."""

import collections
from typing import Any

import numpy as np
from scipy.special import log_softmax

_BINS = 15


class Tally:
    """Weighted sums over rows. A row is an example, or one position of it."""

    def __init__(self, task: str, of_sequences: bool) -> None:
        self._task, self._of_sequences = task, of_sequences
        self._sums: dict[str, Any] = collections.defaultdict(float)

    @property
    def weight(self) -> float:
        return self._sums["weight"]

    def add(
        self, scores: np.ndarray, reference: np.ndarray, y: np.ndarray | None, weights: np.ndarray
    ) -> None:
        """Takes both models' logits or values, (rows, units), and a weight for each row.

        `y` is (rows, 1) of class numbers for a softmax, and otherwise like `scores`.
        """
        self._sums["weight"] += weights.sum()
        if self._task != "regression":
            self._add_decisions(self._log_p(scores), self._log_p(reference), y, weights)
            return
        if scores.shape != reference.shape:  # Embeddings of two widths.
            return
        # Both may have ruled a class out with -inf.
        gaps = np.subtract(scores, reference, out=np.zeros_like(scores), where=scores != reference)
        means = {"distance": gaps**2}
        if y is not None:
            means |= {"mae": np.abs(scores - y), "rmse": (scores - y) ** 2}
        self._add_means(means, weights)

    def figures(self) -> dict[str, float]:
        sums = dict(self._sums)
        if "bins" in sums:
            sums["calibration_error"] = np.abs(sums["bins"]).sum()
        keys = "accuracy", "agreement", "kl", "calibration_error", "mae", "rmse", "distance"
        means = {key: float(sums[key] / sums["weight"]) for key in keys if key in sums}
        if "surprise" in sums:
            with np.errstate(over="ignore"):
                means["perplexity"] = float(np.exp(sums["surprise"] / sums["weight"]))
        return {k: mean**0.5 if k in ("rmse", "distance") else mean for k, mean in means.items()}

    def recalls(self) -> dict[int, float]:
        """For each class that occurred, the share of its rows that the model found."""
        seen, found = self._sums.get("seen", ()), self._sums.get("found", ())
        return {int(i): float(found[i] / seen[i]) for i in np.flatnonzero(seen)}

    def _log_p(self, logits: np.ndarray) -> np.ndarray:
        """(rows, decisions, classes): one decision for a softmax, or one for each label."""
        if self._task == "sigmoid":
            return log_softmax(np.stack([np.zeros_like(logits), logits], axis=-1), axis=-1)
        return log_softmax(logits[:, None], axis=-1)

    def _add_decisions(
        self, log_q: np.ndarray, log_p: np.ndarray, y: np.ndarray | None, weights: np.ndarray
    ) -> None:
        top, p = log_q.argmax(axis=-1), np.exp(log_p)
        ratios = np.subtract(log_p, log_q, out=np.zeros_like(p), where=p > 0)
        means = {"agreement": top == log_p.argmax(axis=-1), "kl": np.sum(p * ratios, axis=-1)}
        self._add_means(means, weights)
        if y is None:
            return
        right, confidence = top == y, np.exp(log_q.max(axis=-1))
        self._add_means({"accuracy": right}, weights)
        if self._of_sequences and self._task == "softmax":
            self._add_means({"surprise": -np.take_along_axis(log_q[:, 0], y, axis=1)}, weights)
        bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
        excess = (confidence - right) * weights[:, None] / top.shape[1]
        self._sums["bins"] += np.bincount(bins.ravel(), excess.ravel(), _BINS)
        for key, hits in ("seen", np.ones_like(right)), ("found", right):
            if self._task == "sigmoid":
                self._sums[key] += weights @ (hits * y)
            else:
                self._sums[key] += np.bincount(y[:, 0], weights * hits[:, 0], log_q.shape[-1])

    def _add_means(self, values: dict[str, np.ndarray], weights: np.ndarray) -> None:
        for key, value in values.items():
            self._sums[key] += weights @ value.mean(axis=1)
