"""Names for the NumPy arrays that cross module boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.integer[Any]]
StoredArray = NDArray[Any]
"""A tensor as a checkpoint holds it: bfloat16, float16 or float32, and often a view of the file."""
