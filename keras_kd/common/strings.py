"""Text between TensorFlow, which holds bytes, and Python."""

import numpy as np


def decoded(values: np.ndarray) -> np.ndarray:
    """An array of UTF-8 as one of `str`. Numbers, and other bytes such as a JPEG's, stay."""
    if values.dtype != object:
        return values
    try:
        return np.frompyfunc(bytes.decode, 1, 1)(values)
    except UnicodeDecodeError:
        return values
