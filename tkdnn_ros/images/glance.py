"""A few hundred pixels of a frame, which tell whether its camera can see."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.frame import DeviceFrame, Frame, Pixels
from tkdnn_ros.images.encodings import ENCODINGS, Layout
from tkdnn_ros.images.jpeg import ShrunkFrame
from tkdnn_ros.images.view import View

_COLUMNS = 24
_ROWS = 16


def glance(frame: Frame, region: tuple[int, int, int, int]) -> Pixels:
    """The brightness at each point of a grid over a region: luma, or else the brightest colour."""
    if isinstance(frame, ShrunkFrame):
        small = Frame.from_array(frame.small_bgr())
        return glance(small, View(region).shrunk(frame.factor).region(small.width, small.height))
    if isinstance(frame, DeviceFrame) and frame.encoding != "bgr8":
        return glance(Frame.from_array(frame.to_bgr()), region)
    if isinstance(frame, DeviceFrame):  # only the grid's rows are fetched
        left, top, width, height = region
        spacing = max(1, height // _ROWS)
        rows = frame.rows.download(range(top + spacing // 2, top + height, spacing)[:_ROWS], 3 * frame.width)
        return glance(Frame(rows, frame.width, len(rows), "bgr8"), (left, 0, width, len(rows)))
    return np.maximum.reduce(frame.rows.take(_places(frame.encoding, frame.big_endian, frame.rows.shape[1], region)))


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
