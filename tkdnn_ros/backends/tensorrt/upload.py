"""The host's share of an upload: which rows of a frame go to the GPU, and the threads that copy them. No CUDA here."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from queue import Empty, SimpleQueue
from struct import Struct
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import Upload
from tkdnn_ros.backends.tensorrt.kernels import FRAME_PARAMS, STRIP_BYTES, TAP, UNIT_WEIGHT, WARP, WORD_BYTES
from tkdnn_ros.frame import ENCODINGS, DeviceFrame, Frame, Layout, Pixels, YuvMatrix
from tkdnn_ros.images.compressed import ShrunkFrame
from tkdnn_ros.images.view import WHOLE_FRAME, Axis, View
from tkdnn_ros.models.model import Preprocess

_SELF_CONTAINED_ROWS = (Layout.PACKED, Layout.YUV422)

_NO_PLACEMENT = (0,) * 6
_CROP_AXIS = Struct("d5i0d")  # a CROP_AXIS, which numpy is slow to fill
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


class FrameKind(NamedTuple):
    """What two frames have in common if they take the same way to the GPU."""

    width: int
    height: int
    shape: tuple[int, ...]
    """Of its `rows`."""
    encoding: str
    big_endian: bool
    unused_bits: int
    matrix: YuvMatrix
    shrink: int
    """How many times smaller its pixels are than `width` and `height` say."""
    is_on_gpu: bool

    def axes(self, view: View) -> tuple[Axis, Axis]:
        """Where a view lies in the pixels that are there."""
        if self.shrink == 1:
            return view.axes(self.width, self.height)
        return view.shrunk(self.shrink).axes(-(-self.width // self.shrink), -(-self.height // self.shrink))

    def params(self, address: int, view: View) -> tuple[Any, ...]:
        """A FRAME_PARAMS, up to the view's size."""
        encoding = ENCODINGS[self.encoding]
        samples = (encoding.sample_bytes, self.big_endian, self.unused_bits)
        pixel_format = (int(encoding.layout), encoding.pixel_bytes, *samples, encoding.offsets, *self.matrix)
        return (address, self.width, self.height, self.shape[1], *pixel_format, False, view.is_sideways)


def kind_of(frame: Frame) -> FrameKind:
    shrink = frame.factor if isinstance(frame, ShrunkFrame) else 1
    samples = (frame.encoding, frame.big_endian, frame.unused_bits(), frame.matrix)
    return FrameKind(frame.width, frame.height, frame.rows.shape, *samples, shrink, isinstance(frame, DeviceFrame))


def plan_upload(frame: Frame, preprocess: Preprocess, whole: bool = False, view: View = WHOLE_FRAME) -> UploadPlan:
    """The plan for this kind of frame. With `whole`, all of its rows are uploaded."""
    return _plan(kind_of(frame), preprocess, whole, view)


def crop_params(upload: Upload, view: View, preprocess: Preprocess) -> bytes:
    """A CROP_PARAMS, for a view of a frame that is on the GPU whole."""
    kind: FrameKind = upload.kind
    place = preprocess.place(*view.size(kind.width, kind.height))
    across, down = kind.axes(view)
    return (
        unplaced_params(kind, upload.memory.address, view.rotate)
        + _CROP_AXIS.pack(_scale(across.length, place.width), *across, place.left, place.width)
        + _CROP_AXIS.pack(_scale(down.length, place.height), *down, place.top, place.height)
    )


@lru_cache(maxsize=256)
def unplaced_params(kind: FrameKind, address: int, rotate: int) -> bytes:
    """The FRAME_PARAMS of a whole frame on the GPU, with no place in an input. A few addresses take turns."""
    return np.array((*kind.params(address, View(rotate=rotate)), *_NO_PLACEMENT), FRAME_PARAMS).tobytes()


def _scale(source: int, target: int) -> float:
    """OpenCV divides twice, which can round otherwise than `source / target`."""
    return 1 / (target / source)


def _resize_taps(source: int, target: int, vertical: bool) -> NDArray[Any]:
    """The positions and weights of OpenCV's 8-bit INTER_LINEAR, with each rounding that it makes."""
    centres = ((np.arange(target) + 0.5) * _scale(source, target) - 0.5).astype(np.float32)
    first = np.floor(centres)
    fraction = centres - first
    if not vertical:  # beyond an edge, columns put all weight on the edge pixel, and rows read it twice
        fraction[(first < 0) | (first >= source - 1)] = 0
    taps = np.empty(target, TAP)
    taps["first"] = first.clip(0, source - 1)
    taps["second"] = (first + 1).clip(0, source - 1)
    taps["first_weight"] = np.rint((1 - fraction) * UNIT_WEIGHT)
    taps["second_weight"] = np.rint(fraction * UNIT_WEIGHT)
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
def _plan(kind: FrameKind, preprocess: Preprocess, whole: bool, view: View) -> UploadPlan:
    encoding = ENCODINGS[kind.encoding]
    size = view.size(kind.width, kind.height)
    place = preprocess.place(*size)
    row_count, step = kind.shape
    across, down = kind.axes(view)
    column_taps = _taps_along(across, place.width, False)
    row_taps = _taps_along(down, place.height, True)
    rows: NDArray[np.intp] = np.arange(row_count)
    if encoding.layout in _SELF_CONTAINED_ROWS and not whole:
        into_rows = column_taps if view.is_sideways else row_taps
        rows = np.union1d(into_rows["first"], into_rows["second"]).astype(np.intp)
        for side in ("first", "second"):
            into_rows[side] = np.searchsorted(rows, into_rows[side])

    taps = np.zeros(preprocess.width + preprocess.height, TAP)
    taps["first"] = -1
    taps[place.left :][: place.width] = column_taps
    taps[preprocess.width + place.top :][: place.height] = row_taps
    placement = (*size, place.left, place.top, place.scale_x, place.scale_y)
    params = np.array((*kind.params(0, view), *placement), FRAME_PARAMS)
    # Bayer, planar and sideways frames are read across rows, so a batch with one is copied and not mapped.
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
