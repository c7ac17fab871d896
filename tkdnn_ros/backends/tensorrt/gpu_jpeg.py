"""Decodes JPEG images into the GPU's memory, with CUDA's nvJPEG library through ctypes.

Whatever is unusual or doubtful is left to the CPU's decoder.
"""

import ctypes
import sys
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

import numpy as np

from tkdnn_ros.errors import GpuError
from tkdnn_ros.frame import DeviceFrame, Frame, Pixels
from tkdnn_ros.images.compressed import decode_jpeg_frame, decode_smaller, has_restarts, size_if_tidy
from tkdnn_ros.system.cuda_driver import DeviceArray, call, create, cuda_major, primary_context, widened

_MAJORS = (13, 12)
_CUDA_KERNELS = 2
_HARDWARE = 3
_STRICT = 1 << 2
_SMOOTH_CHROMA = 1 << 5  # libjpeg interpolates chroma too
_BGR = 6
_BASELINE = 0xC0

DECODERS = 4
_IDLE_IMAGES = 32
_NON_BLOCKING = 1
_BLOCK_BYTES = 16 * 3
_EDGE_BYTES = 2 * 3  # chroma is interpolated otherwise at the edge
_SLEEPING_EVENT = 3


class NvJpegError(Exception):
    """nvJPEG has refused a call."""


class _NvJpegImage(ctypes.Structure):
    _fields_ = (("planes", ctypes.c_void_p * 4), ("steps", ctypes.c_size_t * 4))


def library_names(driver_major: int) -> list[str]:
    """The libraries that a driver for this CUDA can run, newest first. A newer one would load, and then fail.

    They go by their versioned names, since a Jetson's plain `libnvjpeg.so` is another library, of the Multimedia API.
    """
    return [f"libnvjpeg.so.{major}" for major in _MAJORS if major <= driver_major]


@cache
def nvjpeg_library() -> ctypes.CDLL | None:
    """The library of the CUDA toolkit or of NVIDIA's wheel, if there is a driver and one that suits it."""
    try:
        names = library_names(cuda_major())
    except GpuError:
        return None
    for name in names:
        wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
        for path in (name, f"/usr/local/cuda/lib64/{name}", *map(str, wheels)):
            with suppress(OSError):
                return ctypes.CDLL(path)
    return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(nvjpeg_library(), f"nvjpeg{name}")(*widened(arguments)):
        raise NvJpegError(f"nvjpeg{name} gave error {status}")


class _NvJpegDecoder:
    """Decodes one image at a time: with the GPU's JPEG hardware, or else with CUDA kernels."""

    def __init__(self, hardware: bool) -> None:
        self._hardware = hardware
        self._parts = ExitStack()
        try:
            backend = _HARDWARE if hardware else _CUDA_KERNELS
            flags = _STRICT | _SMOOTH_CHROMA
            self._handle = handle = self._create("CreateEx", "Destroy", backend, None, None, flags)
            self._parsed = self._create("JpegStreamCreate", "JpegStreamDestroy", handle)
            if hardware:
                self._state = self._create("JpegStateCreate", "JpegStateDestroy", handle)
                _call("DecodeBatchedInitialize", handle, self._state, 1, 1, _BGR)
            else:
                self._set_up_kernels(handle)
        except NvJpegError:
            self.close()
            raise

    def start(self, data: Pixels, address: int, step: int, stream: int) -> bool:
        """Puts the decoding to BGR on the stream. Returns False for a kind of JPEG that is left to the CPU."""
        handle = self._handle
        parsed = self._parsed
        source = data.ctypes.data
        target = ctypes.byref(_NvJpegImage((address,), (step,)))
        answer = ctypes.c_int()
        if self._hardware:
            _call("JpegStreamParseHeader", handle, source, data.size, parsed)
            _call("DecodeBatchedSupported", handle, parsed, ctypes.byref(answer))
            if answer.value:  # zero means yes
                return False
            pair = np.array([source, data.size], np.uintp)
            _call("DecodeBatched", handle, self._state, pair.ctypes.data, pair[1:].ctypes.data, target, stream)
            return True
        _call("JpegStreamParse", handle, source, data.size, 0, 0, parsed)
        _call("JpegStreamGetJpegEncoding", parsed, ctypes.byref(answer))
        if answer.value != _BASELINE:
            return False
        _call("DecodeJpegHost", handle, self._decoder, self._state, self._params, parsed)
        _call("DecodeJpegTransferToDevice", handle, self._decoder, self._state, parsed, stream)
        _call("DecodeJpegDevice", handle, self._decoder, self._state, target, stream)
        return True

    def close(self) -> None:
        self._parts.close()

    def _set_up_kernels(self, handle: int) -> None:
        self._decoder = self._create("DecoderCreate", "DecoderDestroy", handle, _CUDA_KERNELS)
        pinned = self._create("BufferPinnedCreate", "BufferPinnedDestroy", handle, None)
        scratch = self._create("BufferDeviceCreate", "BufferDeviceDestroy", handle, None)
        self._state = self._create("DecoderStateCreate", "JpegStateDestroy", handle, self._decoder)
        self._params = self._create("DecodeParamsCreate", "DecodeParamsDestroy", handle)
        _call("StateAttachPinnedBuffer", self._state, pinned)
        _call("StateAttachDeviceBuffer", self._state, scratch)
        _call("DecodeParamsSetOutputFormat", self._params, _BGR)

    def _create(self, create: str, destroy: str, *arguments: Any) -> int:
        made = ctypes.c_void_p()
        _call(create, *arguments, ctypes.byref(made))
        self._parts.callback(getattr(nvjpeg_library(), f"nvjpeg{destroy}"), made)
        return made.value or 0


class _DeviceImage:
    """Memory on the GPU, which is freed when nothing refers to it. It keeps the context alive until then."""

    def __init__(self, device: int, size: int) -> None:
        self.size = size
        self.address = create("cuMemAlloc_v2", size)
        create("cuDevicePrimaryCtxRetain", device)
        weakref.finalize(self, self._free, device, self.address).atexit = False

    @staticmethod
    def _free(device: int, address: int) -> None:
        with suppress(GpuError), primary_context(device):  # a failed GPU has nothing left to give back
            call("cuMemFree_v2", address)
            call("cuDevicePrimaryCtxRelease_v2", device)


class _DecoderStream:
    """A decoder with a stream of its own."""

    def __init__(self, hardware: bool, parts: ExitStack) -> None:
        self._decoder = _NvJpegDecoder(hardware)
        parts.callback(self._decoder.close)
        self._stream = create("cuStreamCreate", _NON_BLOCKING)
        self._done = create("cuEventCreate", _SLEEPING_EVENT)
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
        """Whether the image that was just decoded ends as one does whose data ran out, which nvJPEG never reports.

        From the JPEG hardware, the last blocks are then all alike, or are left over from an earlier image.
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
        self._device = device
        self._parts = ExitStack()
        self._idle: deque[_DeviceImage] = deque(maxlen=_IDLE_IMAGES)
        self._workers: LifoQueue[_DecoderStream | None] = LifoQueue()
        with primary_context(device), ExitStack() as parts:
            create("cuDevicePrimaryCtxRetain", device)
            parts.callback(call, "cuDevicePrimaryCtxRelease_v2", device)
            if use_hardware:
                with suppress(NvJpegError):
                    self._workers.put(_DecoderStream(True, parts))
            self.has_hardware = not self._workers.empty()
            while self._workers.qsize() < DECODERS:
                self._workers.put(_DecoderStream(self.has_hardware, parts))
            self._parts = parts.pop_all()

    def __call__(self, data: memoryview) -> Frame:
        """The image as BGR, as it is stored. Raises `BadFrameError`."""
        size = size_if_tidy(data)
        frame, is_doubtful = self._decode(data, *size) if size else (None, False)
        # libjpeg notices a loss, and needs about half the time for an eighth of the size.
        if frame and (is_doubtful or has_restarts(data)) and decode_smaller(data, frame.width, frame.height, 8) is None:
            frame = None
        return frame or decode_jpeg_frame(data)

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
        """Waits for the images that are being decoded. Later ones go to the CPU, and earlier ones stay valid."""
        for _ in range(DECODERS):
            self._workers.get()
        for _ in range(DECODERS):
            self._workers.put(None)
        self._idle = deque(maxlen=0)
        with suppress(GpuError), primary_context(self._device):
            self._parts.close()

    def _lend(self, width: int, height: int) -> DeviceArray:
        step = 3 * width
        image = None
        with suppress(IndexError):
            image = self._idle.pop()
        if image is None or image.size < height * step:
            image = _DeviceImage(self._device, height * step)
        rows = DeviceArray(image.address, (height, step), (step, 1), self._device, None, image)
        weakref.finalize(rows, self._take_back, image).atexit = False
        return rows

    def _take_back(self, image: _DeviceImage) -> None:
        self._idle.append(image)
