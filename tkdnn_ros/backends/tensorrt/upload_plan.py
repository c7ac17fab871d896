"""For one frame geometry: which rows go to the GPU, and where the resize reads. No CUDA here."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.tensorrt.structs import FRAME_PARAMS, TAP
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.encodings import ENCODINGS, Layout
from tkdnn_ros.models.preprocess import Preprocess

_UNIT_WEIGHT = 2048
_SELF_CONTAINED_ROWS = (Layout.PACKED, Layout.YUV422)


@dataclass(frozen=True, eq=False)
class UploadPlan:
    rows: NDArray[np.intp]
    """The rows that the resize reads: 416 of them need only 832 of 1080."""
    size: int
    """Bytes in those rows."""
    taps: NDArray[Any]
    """A TAP for each column of the input, then for each row. Row taps count in `rows`."""
    params: NDArray[Any]
    """A FRAME_PARAMS, but for its address."""


def plan_upload(frame: Frame, preprocess: Preprocess, whole: bool = False) -> UploadPlan:
    return _plan(preprocess, frame.width, frame.height, frame.rows.shape, frame.encoding, frame.big_endian, whole)


def resize_taps(source: int, target: int, vertical: bool) -> NDArray[Any]:
    """The positions and weights of OpenCV's 8-bit INTER_LINEAR, with each rounding that it makes."""
    centres = ((np.arange(target) + 0.5) * (1 / (target / source)) - 0.5).astype(np.float32)
    first = np.floor(centres)
    fraction = centres - first
    if not vertical:  # beyond an edge, columns put all weight on the edge pixel, and rows read it twice
        fraction[(first < 0) | (first >= source - 1)] = 0
    taps = np.empty(target, TAP)
    taps["first"] = first.clip(0, source - 1)
    taps["second"] = (first + 1).clip(0, source - 1)
    taps["first_weight"] = np.rint((1 - fraction) * _UNIT_WEIGHT)
    taps["second_weight"] = np.rint(fraction * _UNIT_WEIGHT)
    return taps


@lru_cache(maxsize=128)
def _plan(
    preprocess: Preprocess,
    width: int,
    height: int,
    shape: tuple[int, int],
    encoding_name: str,
    big_endian: bool,
    whole: bool,
) -> UploadPlan:
    encoding, place = ENCODINGS[encoding_name], preprocess.place(width, height)
    row_count, step = shape
    row_taps = resize_taps(height, place.height, vertical=True)
    rows = np.arange(row_count)
    if encoding.layout in _SELF_CONTAINED_ROWS and not whole:
        rows = np.union1d(row_taps["first"], row_taps["second"]).astype(np.intp)
        for side in ("first", "second"):
            row_taps[side] = np.searchsorted(rows, row_taps[side])

    taps = np.zeros(preprocess.width + preprocess.height, TAP)
    taps["first"] = -1
    taps[place.left :][: place.width] = resize_taps(width, place.width, vertical=False)
    taps[preprocess.width + place.top :][: place.height] = row_taps
    pixel_format = (int(encoding.layout), encoding.pixel_bytes, encoding.sample_bytes, big_endian, encoding.offsets)
    params = (0, width, height, step, *pixel_format, place.left, place.top, place.scale_x, place.scale_y)
    return UploadPlan(rows, len(rows) * step, taps, np.array(params, FRAME_PARAMS))
