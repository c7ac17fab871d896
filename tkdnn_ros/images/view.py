"""Which part of a frame counts: the view that the network gets, turned upright, and the mask of where boxes do not."""

import math
from dataclasses import dataclass
from functools import lru_cache, reduce
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import ENCODINGS, MAX_SIDE, DeviceFrame, Frame, Layout, Pixels
from tkdnn_ros.images.compressed import ShrunkFrame

_CELLS_A_SIDE = 1024
_SHAPE_TOLERANCE = 0.01
_EXIF_ORIENTATION = 0x0112
_MOST_GREY = 0.1  # enough for a soft brush's edges

_COLUMNS = 24
_ROWS = 16


class Axis(NamedTuple):
    """Where one axis of a view lies in the frame: its pixel `k` is the frame's `first + direction * k`."""

    length: int
    first: int
    direction: int


@dataclass(frozen=True)
class View:
    """A crop in the frame's pixels, and then a clockwise turn of 0, 90, 180 or 270 degrees."""

    crop: tuple[int, int, int, int] | None = None
    """Left, top, width and height. None is the whole frame."""
    rotate: int = 0

    @property
    def is_sideways(self) -> bool:
        """Whether the view's rows are the frame's columns."""
        return self.rotate in (90, 270)

    def region(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The crop in a frame of this size. Raises `BadFrameError` if it does not fit."""
        left, top, across, down = self.crop or (0, 0, width, height)
        if min(left, top) < 0 or min(across, down) < 1 or left + across > width or top + down > height:
            raise BadFrameError(
                f"the crop {left},{top},{across},{down} is not inside the {width}x{height} frame. Change crop."
            )
        return left, top, across, down

    def axes(self, width: int, height: int) -> tuple[Axis, Axis]:
        """The view's x axis and its y axis, in a frame of this size."""
        left, top, across, down = self.region(width, height)
        vertical = Axis(down, top, 1) if self.rotate in (0, 270) else Axis(down, top + down - 1, -1)
        horizontal = Axis(across, left, 1) if self.rotate in (0, 90) else Axis(across, left + across - 1, -1)
        return (vertical, horizontal) if self.is_sideways else (horizontal, vertical)

    def size(self, width: int, height: int) -> tuple[int, int]:
        """The view's width and height, in a frame of this size."""
        _, _, across, down = self.region(width, height)
        return (down, across) if self.is_sideways else (across, down)

    def tiles(self, width: int, height: int, counts: tuple[int, int], overlap: float) -> list["View"]:
        """The upright view cut into columns and rows, of which each shares `overlap` of itself with the next."""
        spans = []
        for length, count in zip(self.size(width, height), counts, strict=True):
            side = math.ceil(length / (count - (count - 1) * overlap))
            spans.append([(start, start + side) for start in np.linspace(0, length - side, count).round()])
        upright = np.array([(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]])
        regions = self.to_frame(upright, width, height).astype(int).tolist()
        return [View((left, top, right - left, bottom - top), self.rotate) for left, top, right, bottom in regions]

    def of(self, image: Pixels) -> Pixels:
        """The view's pixels, without a copy."""
        left, top, across, down = self.region(image.shape[1], image.shape[0])
        return np.rot90(image[top : top + down, left : left + across], -self.rotate // 90)

    def shrunk(self, factor: int) -> "View":
        """The same view of a copy of the frame that is `factor` times smaller."""
        if self.crop is None:
            return self
        left, top, across, down = self.crop
        right = -(-(left + across) // factor)
        bottom = -(-(top + down) // factor)
        return View((left // factor, top // factor, right - left // factor, bottom - top // factor), self.rotate)

    def to_frame(self, xyxy: NDArray[np.float32], width: int, height: int) -> NDArray[np.float32]:
        """Boxes in the view's pixels, as boxes in the frame's."""
        if self.crop is None and not self.rotate:
            return xyxy
        spans = [
            axis.first + edges if axis.direction > 0 else axis.first + 1 - edges[:, ::-1]
            for axis, edges in zip(self.axes(width, height), (xyxy[:, 0::2], xyxy[:, 1::2]), strict=True)
        ]
        return np.stack(spans[::-1] if self.is_sideways else spans, axis=2).reshape(-1, 4).astype(np.float32)

    def points_to_frame(self, points: NDArray[np.float32], width: int, height: int) -> NDArray[np.float32]:
        """Points in the view's pixels, with x and y on the last axis, as points in the frame's."""
        if self.crop is None and not self.rotate:
            return points
        return self.to_frame(np.tile(points.reshape(-1, 2), 2), width, height)[:, :2].reshape(points.shape)


WHOLE_FRAME = View()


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
        self._size = is_white.shape[::-1]
        self._is_white = is_white
        self._resized = is_white
        self._cells = [min(side, _CELLS_A_SIDE) for side in self._size]
        self._sums = cv2.integral(cv2.resize(is_white * np.uint8(255), self._cells, interpolation=cv2.INTER_AREA))

    def check(self, width: int, height: int) -> None:
        """Raises `BadFrameError` for a frame of another shape."""
        across, down = self._size
        if abs(across * height / (down * width) - 1) > _SHAPE_TOLERANCE:
            raise BadFrameError(
                f"the mask {self._path} is {across}x{down}, but the frame is {width}x{height}. "
                "Give ignore the shape of this camera's images, as they come."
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
        right = np.maximum(edges[:, 2], left + 1)
        bottom = np.maximum(edges[:, 3], top + 1)
        white = self._sums[bottom, right] - self._sums[top, right] - self._sums[bottom, left] + self._sums[top, left]
        return white > 255 / 2 * (right - left) * (bottom - top)


def _read(path: Path) -> NDArray[np.uint8]:
    from PIL import Image

    try:
        with Image.open(path) as image:
            if max(image.size) > MAX_SIDE:
                raise ValueError(f"a side is over {MAX_SIDE} px")
            if image.getexif().get(_EXIF_ORIENTATION) in range(2, 9):
                raise TkdnnError(
                    f"ignore: {path} has an EXIF tag that turns it, so viewers do not show it as it is stored. "
                    "Save it without the tag, the same way up as the camera's frames come."
                )
            if image.mode.startswith("I"):  # Pillow would clip 16 bits, and so turn near black into white
                return (np.asarray(image) >> 8).astype(np.uint8)
            return np.asarray(image.convert("RGBA").convert("LA")).min(axis=2)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TkdnnError(f"ignore: cannot read the image {path}: {error}. Give a PNG file.") from error


def sample_pixels(frame: Frame, region: tuple[int, int, int, int]) -> Pixels:
    """The brightness at each point of a grid over a region: luma, or else the brightest colour."""
    if isinstance(frame, ShrunkFrame):
        small = Frame.from_array(frame.small_bgr())
        return sample_pixels(small, View(region).shrunk(frame.factor).region(small.width, small.height))
    if isinstance(frame, DeviceFrame) and frame.encoding not in ("bgr8", "mono8", "nv12"):
        return sample_pixels(Frame.from_array(frame.to_bgr()), region)
    if isinstance(frame, DeviceFrame):  # only the grid's rows are fetched
        left, top, width, height = region
        spacing = max(1, height // _ROWS)
        length = frame.width * ENCODINGS[frame.encoding].pixel_bytes
        rows = frame.rows.download(range(top + spacing // 2, top + height, spacing)[:_ROWS], length)
        return sample_pixels(Frame(rows, frame.width, len(rows), frame.encoding), (left, 0, width, len(rows)))
    places = _places(frame.encoding, frame.big_endian, frame.rows.shape[1], region)
    data = frame.rows.reshape(-1)
    if unused := frame.unused_bits():
        wide = data[places].astype(np.int32) << 8 | data[places + (1 if frame.big_endian else -1)]
        return np.minimum(wide.max(axis=0) >> (8 - unused), 255).astype(np.uint8)
    # A colour at a time, since numpy gives up the GIL for over 500 values, and in any `take`.
    return reduce(np.maximum, [data[of_colour] for of_colour in places])


@lru_cache(maxsize=64)
def _places(name: str, big_endian: bool, step: int, region: tuple[int, int, int, int]) -> NDArray[np.intp]:
    """The offsets of the bytes to read: a row for each colour, and a column for each point."""
    encoding = ENCODINGS[name]
    (left, top, width, height) = region
    x = left + (np.arange(_COLUMNS) * 2 + 1) * width // (2 * _COLUMNS)
    y = top + (np.arange(_ROWS) * 2 + 1) * height // (2 * _ROWS)
    if encoding.layout is Layout.BAYER:  # the four sites of a cell, from the one above and to the left
        x = np.maximum(x - 1, 0)
        y = np.maximum(y - 1, 0)
        colours = [0, encoding.pixel_bytes, step, step + encoding.pixel_bytes]
    elif encoding.layout is Layout.PACKED:
        colours = [offset * encoding.sample_bytes for offset in encoding.offsets]
    else:
        colours = [encoding.offsets[0] if encoding.layout is Layout.YUV422 else 0]
    high_byte = encoding.sample_bytes == 2 and not big_endian
    return np.add.outer(colours, np.add.outer(y * step, x * encoding.pixel_bytes).ravel()) + high_byte
