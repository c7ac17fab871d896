"""The host's share of an upload: which rows of a frame go to the GPU, and the threads that copy them. No CUDA here."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.tensorrt.structs import FRAME_PARAMS, STRIP_BYTES, TAP, WARP, WORD_BYTES
from tkdnn_ros.frame import ENCODINGS, Frame, Layout, Pixels
from tkdnn_ros.images.compressed import ShrunkFrame
from tkdnn_ros.images.view import WHOLE_FRAME, Axis, View
from tkdnn_ros.models.preprocess import Preprocess

_UNIT_WEIGHT = 2048
_SELF_CONTAINED_ROWS = (Layout.PACKED, Layout.YUV422)

_MAX_THREADS = 8


@dataclass(frozen=True, eq=False)
class UploadPlan:
    """How one view of a frame gets to the GPU, and into the network's input."""

    rows: NDArray[np.intp]
    """The rows that the resize reads: 416 of them need only 832 of 1080."""
    size: int
    """Bytes in those rows."""
    taps: NDArray[Any]
    """A TAP for each column of the input, then for each row. The frame's rows count in `rows`."""
    params: NDArray[Any]
    """A FRAME_PARAMS, but for where the pixels lie."""
    fits_strips: bool
    """Whether the kernel can read it in wide loads, as it must in host memory."""


def plan_upload(frame: Frame, preprocess: Preprocess, whole: bool = False, view: View = WHOLE_FRAME) -> UploadPlan:
    """The plan for this kind of frame. With `whole`, all of its rows are uploaded."""
    width, height, shape, encoding, big_endian, unused_bits, factor, _ = kind_of(frame)
    return _plan(preprocess, width, height, shape, encoding, big_endian, unused_bits, whole, view, factor)


def kind_of(frame: Frame) -> tuple[Any, ...]:
    """What two frames have in common if they take the same way to the GPU."""
    factor = frame.factor if isinstance(frame, ShrunkFrame) else 1
    samples = (frame.encoding, frame.big_endian, frame.unused_bits())
    return frame.width, frame.height, frame.rows.shape, *samples, factor, type(frame)


def _resize_taps(source: int, target: int, vertical: bool) -> NDArray[Any]:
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


def _taps_along(axis: Axis, target: int, vertical: bool) -> NDArray[Any]:
    """The view is resized as an upright image would be, and only then are its pixels looked up in the frame."""
    taps = _resize_taps(axis.length, target, vertical)
    for side in ("first", "second"):
        taps[side] = axis.first + axis.direction * taps[side]
    return taps


def _widest_strip(column_taps: NDArray[Any], pixel_bytes: int) -> int:
    """A bound on the bytes that one warp fetches of a row, in whole pairs of pixels and in whole words."""
    columns = column_taps["first"].astype(int)
    reach = min(WARP, len(columns)) - 1
    pixels = np.abs(columns[reach:] - columns[: len(columns) - reach]).max() + 4
    return int(pixels) * pixel_bytes + 2 * WORD_BYTES


@lru_cache(maxsize=128)
def _plan(
    preprocess: Preprocess,
    width: int,
    height: int,
    shape: tuple[int, int],
    encoding_name: str,
    big_endian: bool,
    unused_bits: int,
    whole: bool,
    view: View,
    shrink: int,
) -> UploadPlan:
    x_axis, y_axis = view.axes(width, height)
    encoding = ENCODINGS[encoding_name]
    place = preprocess.place(x_axis.length, y_axis.length)
    row_count, step = shape
    across, down = view.shrunk(shrink).axes(-(-width // shrink), -(-height // shrink))
    column_taps = _taps_along(across, place.width, False)
    row_taps = _taps_along(down, place.height, True)
    rows = np.arange(row_count)
    if encoding.layout in _SELF_CONTAINED_ROWS and not whole:
        into_rows = column_taps if view.is_sideways else row_taps
        rows = np.union1d(into_rows["first"], into_rows["second"]).astype(np.intp)
        for side in ("first", "second"):
            into_rows[side] = np.searchsorted(rows, into_rows[side])

    taps = np.zeros(preprocess.width + preprocess.height, TAP)
    taps["first"] = -1
    taps[place.left :][: place.width] = column_taps
    taps[preprocess.width + place.top :][: place.height] = row_taps
    samples = (encoding.sample_bytes, big_endian, unused_bits)
    pixel_format = (int(encoding.layout), encoding.pixel_bytes, *samples, encoding.offsets)
    placement = (view.is_sideways, x_axis.length, y_axis.length, place.left, place.top, place.scale_x, place.scale_y)
    params = np.array((0, width, height, step, *pixel_format, False, *placement), FRAME_PARAMS)
    reads_along_rows = encoding.layout in _SELF_CONTAINED_ROWS and not view.is_sideways
    fits_strips = reads_along_rows and _widest_strip(column_taps, encoding.pixel_bytes) <= STRIP_BYTES
    return UploadPlan(rows, len(rows) * step, taps, params, fits_strips)


class RowCopy(NamedTuple):
    """Some rows of a frame, and their place in pinned memory."""

    source: Pixels
    rows: NDArray[np.intp]
    target: Pixels
    offset: int
    """Where the target lies in its buffer."""

    def run(self) -> "RowCopy":
        self.source.take(self.rows, 0, self.target, "clip")  # any other mode copies twice
        return self


class RowCopier:
    """Copies frames' rows into pinned memory on several threads. One thread alone is slower than most engines."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or min(_MAX_THREADS, max(1, len(os.sched_getaffinity(0)) // 2))
        """The caller's own included."""
        self._waiting: SimpleQueue[tuple[RowCopy, SimpleQueue[RowCopy | Exception]] | None] = SimpleQueue()
        for _ in range(self.threads - 1):
            Thread(target=self._work, args=(self._waiting,), name="tkdnn-copy", daemon=True).start()

    def run(self, copies: Sequence[RowCopy]) -> Iterator[RowCopy]:
        """Yields each copy as it finishes."""
        finished: SimpleQueue[RowCopy | Exception] = SimpleQueue()
        for copy in copies[1:]:
            self._waiting.put((copy, finished))
        yield copies[0].run()
        for _ in copies[1:]:
            if finished.empty():
                try:
                    if task := self._waiting.get_nowait():  # rather help than wait
                        self._perform(*task)
                except Empty:
                    pass
            outcome = finished.get()
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    def close(self) -> None:
        for _ in range(self.threads - 1):
            self._waiting.put(None)

    @classmethod
    def _work(cls, waiting: "SimpleQueue[tuple[RowCopy, SimpleQueue[RowCopy | Exception]] | None]") -> None:
        while task := waiting.get():
            cls._perform(*task)
            del task  # or an idle thread would keep a frame alive

    @staticmethod
    def _perform(copy: RowCopy, finished: "SimpleQueue[RowCopy | Exception]") -> None:
        try:
            finished.put(copy.run())
        except Exception as error:
            finished.put(error)
