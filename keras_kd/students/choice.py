"""Rank channels by how much each explains of what is read from all of them.

This is a pivoted Cholesky factorisation of their covariance: of two twins, the second comes last.
"""

from collections.abc import Sequence

import numpy as np

_NOISE = 1e-4  # A channel with less than this share of its variance left has been explained.
_NOTHING = 2e-6  # Likewise for the error, which float32 cannot follow any further.
_MOST_AT_ONCE = 64


def rank_channels(
    covariances: Sequence[np.ndarray], kernels: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Takes one channel at a time, and then projects it out.

    Args:
        covariances: (channels, channels), at the input of each layer that reads them.
        kernels: (channels, any), with which each of those layers does.

    Returns:
        The channels, best first, and for each number of them from 0 to all, the variance of the
        layers' outputs that the others would have added.
    """
    left = np.stack(covariances).astype("float32")
    width = max(kernel.shape[1] for kernel in kernels)
    stacked = np.stack([np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x in kernels])
    cross = left @ stacked
    total = float(np.sum(cross * stacked, dtype=float))
    floor = _NOISE * np.einsum("rii->ri", left) + np.finfo("float32").tiny
    channels = np.arange(left.shape[1])
    at_once = np.clip(len(channels) // 16, 1, _MOST_AT_ONCE)
    order: list[int] = []
    gains: list[float] = []
    while sum(gains) < (1 - _NOTHING) * total:
        if not (scores := _scores(np.einsum("rii->ri", left), cross, floor)).any():
            break
        # Choosing among a few candidates lets matrix products do the update of all channels.
        ranked = np.argsort(-scores, kind="stable")
        candidates, others = ranked[: 2 * at_once], scores[ranked[2 * at_once :]]
        chosen, found, factors, effects = _choose(
            left[:, candidates],
            cross[:, candidates],
            floor[:, candidates],
            candidates,
            at_once,
            others.max(initial=0),
        )
        order += channels[chosen].tolist()
        gains += found
        rest = np.setdiff1d(np.arange(len(channels)), chosen)
        factors = factors[:, :, rest]
        left = left[:, rest[:, None], rest] - factors.mT @ factors
        cross = cross[:, rest] - factors.mT @ effects
        channels, floor = channels[rest], floor[:, rest]
    errors = total - np.cumsum([0.0, *gains, *[0.0] * len(channels)])
    errors[len(gains) :] = 0
    errors[errors < _NOTHING * total] = 0
    return np.array([*order, *channels], int), errors


def compressed(kernel: np.ndarray) -> np.ndarray:
    """A kernel of at most as many columns as rows, whose outputs have the same total variance."""
    if kernel.shape[1] <= len(kernel):
        return kernel
    values, vectors = np.linalg.eigh(kernel @ kernel.T)
    return vectors * np.sqrt(values.clip(0))


def _scores(variances: np.ndarray, cross: np.ndarray, floor: np.ndarray) -> np.ndarray:
    explained = np.einsum("rik,rik->ri", cross, cross) / np.maximum(variances, floor)
    return np.where(variances > floor, explained, 0).sum(axis=0)


def _choose(
    rows: np.ndarray,
    cross: np.ndarray,
    floor: np.ndarray,
    candidates: np.ndarray,
    count: int,
    best_other: float,
) -> tuple[list[int], list[float], np.ndarray, np.ndarray]:
    """Up to `count` of the candidates, with their gains and their rows of the factorisation."""
    readers, _, channels = rows.shape
    factors = np.zeros((readers, count, channels), "float32")
    effects = np.zeros((readers, count, cross.shape[2]), "float32")
    variances = rows[:, np.arange(len(candidates)), candidates]
    chosen: list[int] = []
    gains: list[float] = []
    for step in range(count):
        scores = _scores(variances, cross, floor)
        best = scores.argmax()
        if step and scores[best] <= best_other / 2:
            break
        pivot, usable = candidates[best], variances[:, best] > floor[:, best]
        scale = (usable / np.sqrt(np.maximum(variances[:, best], floor[:, best])))[:, None]
        taken = (factors[:, None, :step, pivot] @ factors[:, :step])[:, 0]
        factors[:, step], effects[:, step] = scale * (rows[:, best] - taken), scale * cross[:, best]
        own = factors[:, step, candidates]
        cross -= own[:, :, None] * effects[:, None, step]
        variances -= own**2
        variances[:, best] = 0
        chosen.append(pivot)
        gains.append(float(scores[best]))
    return chosen, gains, factors[:, : len(chosen)], effects[:, : len(chosen)]
