"""Ridge regression towards a first guess, with the ridge chosen on rows that are held out."""

from collections.abc import Callable

import numpy as np
import scipy.linalg

_RIDGES = (3.0, 0.1, 3e-3, 1e-4, 2e-6)  # As shares of an input's mean variance.
_HELD_OUT = 0.2
_JUDGED_OUTPUTS = 128  # Enough to choose a ridge by.


def refitted(
    x: np.ndarray, targets: np.ndarray, guess: np.ndarray, intercept: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the shift for which `x @ weights + shift` is nearest to `targets`.

    Args:
        x: (rows, inputs), with the rows of one example next to each other.
        targets: (rows, outputs).
        guess: (inputs, outputs). It stays if the rows show nothing better.
        intercept: Whether there may be a shift.
    """
    errors = targets - x @ guess
    means = [part.mean(axis=0) * intercept for part in (x, errors)]
    x, errors = x - means[0], errors - means[1]
    cut = len(x) - max(1, round(_HELD_OUT * len(x)))
    if not (cut and x[:cut].any()):
        return guess, means[1]

    judged = errors[:, :: 1 + errors.shape[1] // _JUDGED_OUTPUTS]
    gram = x[:cut].T @ x[:cut] if cut >= x.shape[1] else None
    solve = _solver(x[:cut], judged[:cut], gram)
    best, least = None, np.sum(judged[cut:] ** 2)
    for ridge in _RIDGES:
        if (error := np.sum((judged[cut:] - x[cut:] @ solve(ridge)) ** 2)) < least:
            best, least = ridge, error
        elif best:
            break
    if best is None:
        return guess, means[1]
    change = _solver(x, errors, None if gram is None else gram + x[cut:].T @ x[cut:])(best)
    return guess + change, means[1] - means[0] @ change


def _solver(x: np.ndarray, y: np.ndarray, gram: np.ndarray | None) -> Callable[[float], np.ndarray]:
    """From a ridge to the weights. Without `gram`, there are few rows, and it works on those."""
    square, right = (x @ x.T, y) if gram is None else (gram, x.T @ y)
    unit = np.trace(square, dtype=float) / x.shape[1]

    def solve(ridge: float) -> np.ndarray:
        matrix = square.astype(float)
        matrix[np.diag_indices_from(matrix)] += ridge * unit
        # Rounding can leave a singular matrix of products slightly indefinite.
        factors = scipy.linalg.lu_factor(matrix.T, overwrite_a=True, check_finite=False)
        solution = scipy.linalg.lu_solve(factors, right, check_finite=False).astype("float32")
        return x.T @ solution if gram is None else solution

    return solve
