"""An object's mask, as the pixels at which a sensor's readings count for it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.images.masks import Flags, Masks
from tkdnn_ros.perception.objects import Floats


class Silhouette(NamedTuple):
    """A mask that is not empty, and where its first pixel lies in the picture."""

    pixels: Flags
    left: int
    top: int

    def pick(self, shares: Floats) -> NDArray[np.intp]:
        """The column and row of the pixels that lie at these shares of the way through the mask, row by row."""
        places = np.flatnonzero(self.pixels)
        rows, columns = np.divmod(places[(shares * len(places)).astype(int)], self.pixels.shape[1])
        return np.column_stack([columns + self.left, rows + self.top])

    def covers(self, columns: Floats, rows: Floats) -> Flags:
        """Whether each of these places in the picture is on the object. One that is NaN is not."""
        x, y, (height, width) = np.rint(columns) - self.left, np.rint(rows) - self.top, self.pixels.shape
        is_near = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return is_near & self.pixels[np.where(is_near, y, 0).astype(int), np.where(is_near, x, 0).astype(int)]


def silhouettes_of(masks: Masks | None) -> dict[int, Silhouette]:
    """The masks that have any pixel, by row. The other objects are left to their boxes."""
    patches = enumerate(masks.patches if masks else ())
    return {row: Silhouette(each.pixels(), each.left, each.top) for row, each in patches if each.words.any()}
