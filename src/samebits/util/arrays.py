"""Names for the NumPy arrays that cross module boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.integer[Any]]
StoredArray = NDArray[Any]
"""A tensor as a checkpoint holds it: bfloat16, float16 or float32, and often a view of the file."""


def all_finite(array: StoredArray) -> bool:
    """By its bits, since NumPy's own test is slow for 16-bit floats."""
    signed, unsigned = f"i{array.itemsize}", f"u{array.itemsize}"
    above, below = np.array([np.inf, -np.inf], array.dtype).view(unsigned).tolist()
    return bool(
        array.view(signed).max(initial=0) < above and array.view(unsigned).max(initial=0) < below
    )
