"""Decodes JPEG pictures into the GPU's memory. Whatever is unusual or doubtful is left to the CPU's decoder."""

import ctypes
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from queue import LifoQueue

import numpy as np

from tkdnn_ros.backends.tensorrt.nvjpeg import Decoder, NvJpegError
from tkdnn_ros.errors import GpuError
from tkdnn_ros.frame import DeviceFrame, Frame, Pixels
from tkdnn_ros.images import jpeg
from tkdnn_ros.images.foreign import DeviceArray
from tkdnn_ros.system.cuda_driver import call, create, primary_context

DECODERS = 4
_IDLE_PICTURES = 32
_NON_BLOCKING = 1
_BLOCK_BYTES = 16 * 3
_EDGE_BYTES = 2 * 3  # chroma is interpolated otherwise at the edge
_SLEEPING_EVENT = 3


class _Picture:
    """Memory on the GPU, which is freed when nothing refers to it. It keeps the context alive until then."""

    def __init__(self, device: int, size: int) -> None:
        self.size, self.address = size, create("cuMemAlloc_v2", size)
        create("cuDevicePrimaryCtxRetain", device)
        weakref.finalize(self, self._free, device, self.address).atexit = False

    @staticmethod
    def _free(device: int, address: int) -> None:
        with suppress(GpuError), primary_context(device):  # a failed GPU has nothing left to give back
            call("cuMemFree_v2", address)
            call("cuDevicePrimaryCtxRelease_v2", device)


class _Worker:
    """A decoder with a stream of its own."""

    def __init__(self, hardware: bool, parts: ExitStack) -> None:
        self._decoder = Decoder(hardware)
        parts.callback(self._decoder.close)
        self._stream, self._done = create("cuStreamCreate", _NON_BLOCKING), create("cuEventCreate", _SLEEPING_EVENT)
        parts.callback(call, "cuStreamDestroy_v2", self._stream)
        parts.callback(call, "cuEventDestroy_v2", self._done)
        self._ending = create("cuMemAllocHost_v2", 2 * _BLOCK_BYTES)
        parts.callback(call, "cuMemFreeHost", self._ending)
        self._earlier_endings: deque[bytes] = deque(maxlen=4)
        self._shape: tuple[int, ...] = ()

    def decode(self, data: Pixels, rows: DeviceArray) -> bool:
        """Fills the rows, and returns whether that worked."""
        size = rows.shape[0] * rows.shape[1]
        count = min(size, 2 * _BLOCK_BYTES)
        try:
            is_started = self._decoder.start(data, rows.address, rows.shape[1], self._stream)
            call("cuMemcpyDtoHAsync_v2", self._ending, rows.address + size - count, count, self._stream)
            return is_started
        except NvJpegError:
            return False
        finally:
            call("cuEventRecord", self._done, self._stream)
            call("cuEventSynchronize", self._done)

    def may_lack_rows(self, rows: DeviceArray) -> bool:
        """Whether the picture that was just decoded ends as one does whose data ran out, which nvJPEG never reports.

        From the JPEG hardware, the last blocks are then all alike, or are left over from an earlier picture.
        """
        ending = ctypes.string_at(self._ending, 2 * _BLOCK_BYTES)
        repeats = ending[_EDGE_BYTES : _BLOCK_BYTES - _EDGE_BYTES] == ending[_BLOCK_BYTES + _EDGE_BYTES : -_EDGE_BYTES]
        is_old = ending in self._earlier_endings or rows.shape != self._shape
        self._earlier_endings.append(ending)
        self._shape = rows.shape
        return repeats or is_old


class GpuJpeg:
    """Several threads may use it at once. Raises `NvJpegError` if nvJPEG does not start on this GPU."""

    def __init__(self, device: int, use_hardware: bool = True) -> None:
        self._device, self._parts = device, ExitStack()
        self._idle: deque[_Picture] = deque(maxlen=_IDLE_PICTURES)
        self._workers: LifoQueue[_Worker | None] = LifoQueue()
        with primary_context(device), ExitStack() as parts:
            create("cuDevicePrimaryCtxRetain", device)
            parts.callback(call, "cuDevicePrimaryCtxRelease_v2", device)
            if use_hardware:
                with suppress(NvJpegError):
                    self._workers.put(_Worker(True, parts))
            self.has_hardware = not self._workers.empty()
            while self._workers.qsize() < DECODERS:
                self._workers.put(_Worker(self.has_hardware, parts))
            self._parts = parts.pop_all()

    def __call__(self, data: memoryview) -> Frame:
        """The picture as BGR, as it is stored. Raises `BadFrameError`."""
        size = jpeg.size_if_tidy(data)
        frame, is_doubtful = self._decode(data, *size) if size else (None, False)
        # libjpeg notices a loss, and needs about half the time for an eighth of the size.
        if (
            frame
            and (is_doubtful or jpeg.has_restarts(data))
            and jpeg.decode_smaller(data, frame.width, frame.height, 8) is None
        ):
            frame = None
        return frame or jpeg.decode_frame(data)

    def _decode(self, data: memoryview, width: int, height: int) -> tuple[Frame | None, bool]:
        """The frame, if nvJPEG gives one, and whether it may lack rows."""
        worker = self._workers.get()
        try:
            if worker:
                with primary_context(self._device):
                    rows = self._lend(width, height)
                    if worker.decode(np.frombuffer(data, np.uint8), rows):
                        # CUDA's kernels leave no sure sign of a loss.
                        is_doubtful = not self.has_hardware or worker.may_lack_rows(rows)
                        return DeviceFrame(rows, width, height, "bgr8"), is_doubtful
            return None, False
        finally:
            self._workers.put(worker)

    def close(self) -> None:
        """Waits for the pictures that are being decoded. Later ones go to the CPU, and earlier ones stay valid."""
        for _ in range(DECODERS):
            self._workers.get()
        for _ in range(DECODERS):
            self._workers.put(None)
        self._idle = deque(maxlen=0)
        with suppress(GpuError), primary_context(self._device):
            self._parts.close()

    def _lend(self, width: int, height: int) -> DeviceArray:
        step, picture = 3 * width, None
        with suppress(IndexError):
            picture = self._idle.pop()
        if picture is None or picture.size < height * step:
            picture = _Picture(self._device, height * step)
        rows = DeviceArray(picture.address, (height, step), (step, 1), self._device, None, picture)
        weakref.finalize(rows, self._take_back, picture).atexit = False
        return rows

    def _take_back(self, picture: _Picture) -> None:
        self._idle.append(picture)
