"""A picture that marks where boxes do not count, such as where the robot sees itself."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import MAX_SIDE

_CELLS_A_SIDE = 1024
_SHAPE_TOLERANCE = 0.01
_EXIF_ORIENTATION = 0x0112
_MOST_GREY = 0.1  # enough for a soft brush's edges


class IgnoreMask:
    """White is ignored, and black or transparent is not. It may be a scaled copy of the frame."""

    def __init__(self, path: Path) -> None:
        self._path = path
        levels = _read(path)
        if ((levels > 48) & (levels < 208)).mean() > _MOST_GREY:
            raise TkdnnError(
                f"ignore: {path} is not black and white. Paint the scene black, or its sky would be ignored too."
            )
        is_white = levels > 127
        if not is_white.any():
            raise TkdnnError(
                f"ignore: {path} has no white in it: its brightest pixel is {levels.max()} of 255. "
                "Paint white where boxes are to be dropped."
            )
        if is_white.all():
            raise TkdnnError(f"ignore: {path} is all white, which would drop every box. Paint the scene black.")
        self._size, self._is_white, self._resized = is_white.shape[::-1], is_white, is_white
        self._cells = [min(side, _CELLS_A_SIDE) for side in self._size]
        self._sums = cv2.integral(cv2.resize(is_white * np.uint8(255), self._cells, interpolation=cv2.INTER_AREA))

    def check(self, width: int, height: int) -> None:
        """Raises `BadFrameError` for a frame of another shape."""
        across, down = self._size
        if abs(across * height / (down * width) - 1) > _SHAPE_TOLERANCE:
            raise BadFrameError(
                f"the mask {self._path} is {across}x{down}, but the frame is {width}x{height}. "
                "Give ignore the shape of this camera's pictures, as they come."
            )

    def pixels(self, width: int, height: int) -> NDArray[np.bool_]:
        """Whether each pixel of a frame of this size is ignored."""
        if (resized := self._resized).shape != (height, width):
            levels = cv2.resize(self._is_white.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
            self._resized = resized = levels.view(bool)
        return resized

    def covers(self, xyxy: NDArray[np.float32], width: int, height: int) -> NDArray[np.bool_]:
        """Whether each box lies mostly on white."""
        edges = (xyxy * np.tile(np.divide(self._cells, (width, height)), 2)).round().astype(int)
        left, top = np.minimum(edges[:, :2], np.subtract(self._cells, 1)).T
        right, bottom = np.maximum(edges[:, 2], left + 1), np.maximum(edges[:, 3], top + 1)
        white = self._sums[bottom, right] - self._sums[top, right] - self._sums[bottom, left] + self._sums[top, left]
        return white > 255 / 2 * (right - left) * (bottom - top)


def _read(path: Path) -> NDArray[np.uint8]:
    from PIL import Image

    try:
        with Image.open(path) as picture:
            if max(picture.size) > MAX_SIDE:
                raise ValueError(f"a side is over {MAX_SIDE} px")
            if picture.getexif().get(_EXIF_ORIENTATION) in range(2, 9):
                raise TkdnnError(
                    f"ignore: {path} has an EXIF tag that turns it, so viewers do not show it as it is stored. "
                    "Save it without the tag, the same way up as the camera's frames come."
                )
            if picture.mode.startswith("I"):  # Pillow would clip 16 bits, and so turn near black into white
                return (np.asarray(picture) >> 8).astype(np.uint8)
            return np.asarray(picture.convert("RGBA").convert("LA")).min(axis=2)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TkdnnError(f"ignore: cannot read the picture {path}: {error}. Give a PNG file.") from error
