"""How far a converted model's answers are from the original's."""

import numpy as np

_MOST_VALUES = 2**22  # Of a language model's scores, a sample tells as much.


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The root mean squared difference, as a share of the spread of `expected`.

    A logit that rules its class out must do so in both, and is no measure for the others.
    """
    if found.shape != expected.shape:
        return np.inf
    stride = expected.size // _MOST_VALUES | 1
    found, expected = (np.ravel(x)[::stride].astype("float64") for x in (found, expected))
    ordinary = np.abs(expected) < 1e8
    if (np.abs(found[~ordinary]) < 1e8).any():
        return np.inf
    found, expected = found[ordinary], expected[ordinary]
    if np.array_equal(found, expected):
        return 0.0
    # Answers that hardly vary, as those of a few rows or of a new model, count by their size.
    spread = max(expected.std(), np.sqrt(np.mean(expected**2)) / 10, 1e-6)
    return float(np.sqrt(np.mean((found - expected) ** 2)) / spread)
