"""The magnitudes that a tensor takes, in fixed memory, and the INT8 scale that suits them."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.precision.qdq import INT8_MAX, SMALLEST_SCALE

# A bin is a float32's exponent and first five mantissa bits: 3% wide at most, at any magnitude. So the range need not
# be known in advance, and one pass over the frames is enough.
_SHIFT = 18
_BINS = 0x7F800000 >> _SHIFT
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_CLIPPING_WEIGHT = 8
"""The largest values are where the objects are, so an error there counts for more than one in the background."""


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, tensor: NDArray[np.float32]) -> None:
        """Raises ValueError for NaN or infinity."""
        self._counts += np.bincount(np.abs(tensor).reshape(-1).view(np.int32) >> _SHIFT, minlength=_BINS)

    def scale(self) -> float:
        """The step with the least squared error from rounding and clipping together."""
        used = np.flatnonzero(self._counts[1:-1]) + 1  # zero is exact at any scale
        if not len(used):
            return 1 / INT8_MAX
        counts, values, limits = self._counts[used], (_EDGES[used] + _EDGES[used + 1]) / 2, _EDGES[used + 1, None]
        rounding = np.minimum(values**2, (limits / INT8_MAX) ** 2 / 12)
        errors = (rounding + _CLIPPING_WEIGHT * (values - limits).clip(0) ** 2) @ counts
        return max(float(limits[errors.argmin(), 0]) / INT8_MAX, SMALLEST_SCALE)
