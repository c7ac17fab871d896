"""Draws a frame's boxes, keypoints and captions on the GPU, so that the CPU touches none of the frame's pixels."""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from tkdnn_ros.backends.tensorrt import kernels
from tkdnn_ros.backends.tensorrt.upload import kind_of, unplaced_params
from tkdnn_ros.drawing import Figure
from tkdnn_ros.frame import DeviceFrame, Frame
from tkdnn_ros.images.compressed import ShrunkFrame
from tkdnn_ros.system.cuda_driver import DeviceArray, ImagePool, architecture_of, call, create, cuda_major

_BLOCK_ROWS = 8
_GRAIN = 1 << 20  # so that the memory is not taken anew for each further caption
_IS_A_LINE = -1


@cache
def _kernel(device: int, folders: tuple[Path, ...]) -> int:
    """It stays loaded. Every detector has put its file into the cache."""
    code = kernels.cubin("preprocess", architecture_of(device), cuda_major(), folders)
    return create("cuModuleGetFunction", create("cuModuleLoadData", code), b"annotate")


def pack_marks(figure: Figure) -> tuple[int, bytes]:
    """How many MARKs a figure has, and those followed by its captions' shades."""
    marks = []
    for points, colour, width, _ in figure.strokes:
        radius = (width + 1) // 2 if width > 1 else 0  # as OpenCV has it
        marks += [(*start, *end, radius, _IS_A_LINE, *colour) for start, end in pairwise(points)]
    offset = (len(marks) + len(figure.captions)) * kernels.MARK.itemsize
    for caption, shades, xyxy in figure.captions:
        marks.append((*xyxy, 0, offset, *caption.colour))
        offset += shades.size
    return len(marks), b"".join([np.array(marks, kernels.MARK).data, *(each.shades.data for each in figure.captions)])


class Annotator:
    """Launches the kernel `annotate`, for one thread. Make it and draw inside `primary_context`."""

    def __init__(self, device: int, folders: Sequence[Path]) -> None:
        self._kernel = _kernel(device, tuple(folders))
        self._pool = ImagePool(device)
        self._memory: DeviceArray | None = None

    def takes(self, frame: Frame) -> bool:
        """Whether all of the frame's pixels are there, in host memory or complete on this GPU."""
        if isinstance(frame, DeviceFrame):
            return frame.rows.device == self._pool.device and frame.rows.stream is None
        return not isinstance(frame, ShrunkFrame)

    def draw(self, frame: Frame, figure: Figure, canvas: DeviceArray, stream: int) -> None:
        """Enqueues what fills a BGR canvas of the frame's size. Wait for the stream before the next call."""
        count, marks = pack_marks(figure)
        room = (len(marks) // _GRAIN + 1) * _GRAIN
        self._memory = None  # the pool lends it again, if it is large enough
        self._memory = self._pool.lend(1, room + (0 if isinstance(frame, DeviceFrame) else frame.rows.nbytes))
        start = self._memory.address
        if count:  # first, since a copy from ordinary memory may wait for the stream
            call("cuMemcpyHtoDAsync_v2", start, marks, len(marks), stream)
        if isinstance(frame, DeviceFrame):
            pixels = frame.rows.address
        else:
            pixels = start + room
            call("cuMemcpyHtoDAsync_v2", pixels, frame.rows.ctypes.data, frame.rows.nbytes, stream)
        (params,) = np.frombuffer(unplaced_params(kind_of(frame), pixels, 0), kernels.FRAME_PARAMS)
        task = np.array((params, canvas.address, start, count), kernels.ANNOTATION)
        grid = (-(-frame.width // kernels.WARP), -(-frame.height // _BLOCK_ROWS), 1)
        arguments = ctypes.byref(ctypes.c_void_p(task.ctypes.data))
        launch = (*grid, kernels.WARP, _BLOCK_ROWS, 1, 0, stream, arguments, None)
        call("cuLaunchKernel", self._kernel, *launch, is_short=True)
