"""A depth picture, kept as it was sent."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats


@dataclass(frozen=True, eq=False)
class DepthImage:
    """Depth along the optical axis. Only the pixels that are asked for are turned into metres."""

    frame_id: str
    pixels: NDArray[Any]
    """Rows by columns: floats are metres, and integers are millimetres unless `inverse` is given."""
    inverse: tuple[float, float] | None = None
    """A and B of compressedDepth's quantisation, where metres = A / (pixel - B)."""

    @property
    def width(self) -> int:
        return self.pixels.shape[1]

    @property
    def height(self) -> int:
        return self.pixels.shape[0]

    @property
    def is_float(self) -> bool:
        return self.pixels.dtype.kind == "f"

    def metres(self, rows: Any = slice(None), columns: Any = slice(None)) -> Floats:
        """The depth at these pixels, or else at all of them, with NaN where there is no reading."""
        if not (self.inverse or self.is_float):
            millimetres = self.pixels[rows, columns]
            return np.where(millimetres > 0, millimetres / 1000, np.nan)
        with np.errstate(all="ignore"):
            stored = self.pixels[rows, columns].astype(np.float64)
            depth = self.inverse[0] / (stored - self.inverse[1]) if self.inverse else stored
            return np.where((stored > 0) & (depth > 0) & (depth < np.inf), depth, np.nan)
