"""Decodes JPEG images into the GPU's memory and encodes them there, with CUDA's nvJPEG library through ctypes.

Whatever is unusual or damaged is left to the CPU's decoder.
"""

import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

import numpy as np

from tkdnn_ros.backends.tensorrt.annotator import Annotator
from tkdnn_ros.drawing import Figure
from tkdnn_ros.errors import GpuError
from tkdnn_ros.frame import DeviceFrame, Frame, Pixels
from tkdnn_ros.images.compressed import decode_jpeg_frame, size_if_tidy
from tkdnn_ros.system.cuda_driver import (
    DeviceArray,
    ImagePool,
    call,
    create,
    cuda_major,
    primary_context,
    sleep_until_done,
    widened,
)

_MAJORS = (13, 12)
_CUDA_KERNELS = 2
_HARDWARE = 3
_STRICT = 1 << 2
_SMOOTH_CHROMA = 1 << 5  # libjpeg interpolates chroma too
_BGR = 6
_CHROMA_420 = 2
_NON_BLOCKING = 1

DECODERS = 4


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


class _Parts(ExitStack):
    """Things of nvJPEG and CUDA that are destroyed together. Use it inside `primary_context`."""

    def make(self, create: str, destroy: str, *before: Any, after: tuple[Any, ...] = ()) -> int:
        """Calls a function of nvJPEG that gives a handle, through the argument between `before` and `after`."""
        made = ctypes.c_void_p()
        _call(create, *before, ctypes.byref(made), *after)
        self.callback(getattr(nvjpeg_library(), f"nvjpeg{destroy}"), made)
        return made.value or 0

    def stream(self) -> int:
        stream = create("cuStreamCreate", _NON_BLOCKING)
        self.callback(call, "cuStreamDestroy_v2", stream)
        return stream

    def close_on(self, device: int) -> None:
        with suppress(GpuError), primary_context(device):  # a failed GPU has nothing left to give back
            self.close()


@cache
def _library_handle(device: int, hardware: bool) -> int:
    """nvJPEG's handle, which all decoders share. It is slow to make, so it is kept until the process ends."""
    handle = ctypes.c_void_p()
    backend = _HARDWARE if hardware else _CUDA_KERNELS
    with primary_context(device):
        _call("CreateEx", backend, None, None, _STRICT | _SMOOTH_CHROMA, ctypes.byref(handle))
    return handle.value or 0


@cache
def has_jpeg_hardware(device: int) -> bool:
    """Whether nvJPEG finds a JPEG decoder in this GPU."""
    with suppress(NvJpegError):
        _library_handle(device, True)
        return True
    return False


class _Decoder:
    """Decodes one image at a time: with the GPU's JPEG hardware, or else with CUDA kernels."""

    def __init__(self, parts: _Parts, device: int, hardware: bool) -> None:
        self._hardware = hardware
        self._stream = parts.stream()
        self._handle = handle = _library_handle(device, hardware)
        self._parsed = parts.make("JpegStreamCreate", "JpegStreamDestroy", handle)
        if hardware:
            self._state = parts.make("JpegStateCreate", "JpegStateDestroy", handle)
            _call("DecodeBatchedInitialize", handle, self._state, 1, 1, _BGR)
            return
        self._decoder = parts.make("DecoderCreate", "DecoderDestroy", handle, _CUDA_KERNELS)
        pinned = parts.make("BufferPinnedCreate", "BufferPinnedDestroy", handle, None)
        scratch = parts.make("BufferDeviceCreate", "BufferDeviceDestroy", handle, None)
        self._state = parts.make("DecoderStateCreate", "JpegStateDestroy", handle, self._decoder)
        self._params = parts.make("DecodeParamsCreate", "DecodeParamsDestroy", handle)
        _call("StateAttachPinnedBuffer", self._state, pinned)
        _call("StateAttachDeviceBuffer", self._state, scratch)
        _call("DecodeParamsSetOutputFormat", self._params, _BGR)

    def decode(self, data: Pixels, rows: DeviceArray) -> bool:
        """Fills the rows with BGR, and returns whether that worked."""
        target = ctypes.byref(_NvJpegImage((rows.address,), (rows.shape[1],)))
        try:
            return self._start(data.ctypes.data, data.size, target)
        except NvJpegError:
            return False
        finally:
            sleep_until_done(self._stream)

    def _start(self, source: int, size: int, target: Any) -> bool:
        handle = self._handle
        parsed = self._parsed
        stream = self._stream
        if self._hardware:
            is_refused = ctypes.c_int()
            _call("JpegStreamParseHeader", handle, source, size, parsed)
            _call("DecodeBatchedSupported", handle, parsed, ctypes.byref(is_refused))
            if is_refused:
                return False
            sources = ctypes.byref(ctypes.c_void_p(source))
            _call("DecodeBatched", handle, self._state, sources, ctypes.byref(ctypes.c_size_t(size)), target, stream)
            return True
        _call("JpegStreamParse", handle, source, size, 0, 0, parsed)
        _call("DecodeJpegHost", handle, self._decoder, self._state, self._params, parsed)
        _call("DecodeJpegTransferToDevice", handle, self._decoder, self._state, parsed, stream)
        _call("DecodeJpegDevice", handle, self._decoder, self._state, target, stream)
        return True


class GpuJpeg:
    """A decoder that several threads may use at once. Raises `NvJpegError` if nvJPEG does not start on this GPU.

    It is freed once nothing refers to it. Its frames stay valid.
    """

    def __init__(self, device: int, use_hardware: bool = True) -> None:
        from tkdnn_ros.backends.jpeg_scan import is_whole, warm_up, with_sentinel  # late, since it loads Numba

        warm_up()
        self._is_whole = is_whole
        self._with_sentinel = with_sentinel
        self._pool = ImagePool(device)
        self._decoders: LifoQueue[_Decoder] = LifoQueue()
        self.has_hardware = use_hardware and has_jpeg_hardware(device)
        with primary_context(device), _Parts() as parts:
            for _ in range(DECODERS):
                self._decoders.put(_Decoder(parts, device, self.has_hardware))
            parts.callback(self._pool.close)
            weakref.finalize(self, parts.pop_all().close_on, device).atexit = False

    def __call__(self, data: memoryview) -> Frame:
        """The image as BGR, as it is stored. Raises `BadFrameError`."""
        size = size_if_tidy(data)
        rows = self._decode_whole(data, *size) if size else None
        return DeviceFrame(rows, *size, "bgr8") if size and rows else decode_jpeg_frame(data)

    def _decode_whole(self, data: memoryview, width: int, height: int) -> DeviceArray | None:
        """The image's rows, if its data is shown to hold all of its blocks."""
        if sentinel := self._with_sentinel(data):
            rows = self._decode(sentinel.jpeg, width, sentinel.height)
            if rows and sentinel.is_in(rows.download(range(sentinel.row, sentinel.row + 1), sentinel.row_bytes)[0]):
                return replace(rows, shape=(height, 3 * width), owner=rows)
        return self._decode(data, width, height) if self._is_whole(data) else None

    def _decode(self, data: bytes | memoryview, width: int, height: int) -> DeviceArray | None:
        decoder = self._decoders.get()
        try:
            with primary_context(self._pool.device):
                rows = self._pool.lend(height, 3 * width)
                return rows if decoder.decode(np.frombuffer(data, np.uint8), rows) else None
        finally:
            self._decoders.put(decoder)


_in_use: weakref.WeakValueDictionary[int, GpuJpeg] = weakref.WeakValueDictionary()


def shared_decoder(device: int) -> GpuJpeg:
    """The decoder that is in use on this GPU, or else a new one. So a reload is spared the second that it takes."""
    decoder = _in_use.get(device) or GpuJpeg(device)
    _in_use[device] = decoder
    return decoder


class GpuJpegEncoder:
    """Encodes BGR images of one size with CUDA kernels, for one thread. Raises `NvJpegError`.

    `folders` are those of the engine cache, which has the kernels.
    """

    def __init__(self, device: int, width: int, height: int, quality: int, folders: Sequence[Path]) -> None:
        self._device = device
        shape = (height, width, 3)
        with primary_context(device), _Parts() as parts:
            self._stream = stream = parts.stream()
            self._handle = handle = parts.make("CreateSimple", "Destroy")
            self._state = parts.make("EncoderStateCreate", "EncoderStateDestroy", handle, after=(stream,))
            self._params = parts.make("EncoderParamsCreate", "EncoderParamsDestroy", handle, after=(stream,))
            _call("EncoderParamsSetQuality", self._params, quality, stream)
            _call("EncoderParamsSetSamplingFactors", self._params, _CHROMA_420, stream)
            _call("EncoderParamsSetOptimizedHuffman", self._params, 0, stream)
            self._rows = ImagePool(device).lend(height, 3 * width)
            self.annotator = Annotator(device, folders)
            pinned = create("cuMemAllocHost_v2", math.prod(shape))
            parts.callback(call, "cuMemFreeHost", pinned)
            weakref.finalize(self, parts.pop_all().close_on, device).atexit = False
        self.canvas: Pixels = np.ctypeslib.as_array(ctypes.cast(pinned, ctypes.POINTER(ctypes.c_uint8)), shape)
        """The image to encode, in pinned memory that lasts only as long as the encoder."""

    def encode(self, annotated: tuple[Frame, Figure] | None = None) -> bytes:
        """The canvas as a JPEG. Or else a frame of its size that the `annotator` takes, with a figure drawn on it."""
        height, width, _ = self.canvas.shape
        handle = self._handle
        stream = self._stream
        source = ctypes.byref(_NvJpegImage((self._rows.address,), (3 * width,)))
        size = ctypes.c_size_t()
        with primary_context(self._device):
            if annotated:
                self.annotator.draw(*annotated, self._rows, stream)
            else:
                call("cuMemcpyHtoDAsync_v2", self._rows.address, self.canvas.ctypes.data, self.canvas.size, stream)
            _call("EncodeImage", handle, self._state, self._params, source, _BGR, width, height, stream)
            sleep_until_done(stream)
            _call("EncodeRetrieveBitstream", handle, self._state, None, ctypes.byref(size), stream)
            data = np.empty(size.value, np.uint8)
            _call("EncodeRetrieveBitstream", handle, self._state, data.ctypes.data, ctypes.byref(size), stream)
            call("cuStreamSynchronize", stream)
        return data[: size.value].tobytes()
