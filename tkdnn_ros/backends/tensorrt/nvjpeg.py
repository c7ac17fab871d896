"""CUDA's nvJPEG library, through ctypes. Its calls need the GPU's context to be current."""

import ctypes
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.frame import Pixels
from tkdnn_ros.system.cuda_driver import widened

_NAMES = ("libnvjpeg.so.13", "libnvjpeg.so.12")
_CUDA_KERNELS, _HARDWARE = 2, 3
_STRICT, _SMOOTH_CHROMA = 1 << 2, 1 << 5  # libjpeg interpolates chroma too
_BGR = 6
_BASELINE = 0xC0


class NvJpegError(Exception):
    """nvJPEG has refused a call."""


class _Image(ctypes.Structure):
    _fields_ = (("planes", ctypes.c_void_p * 4), ("steps", ctypes.c_size_t * 4))


@cache
def library() -> ctypes.CDLL | None:
    """The library of the CUDA toolkit or of NVIDIA's wheel, if there is one.

    It goes by its versioned name, since a Jetson's plain `libnvjpeg.so` is another library, of the Multimedia API.
    """
    for name in _NAMES:
        wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
        for path in (name, f"/usr/local/cuda/lib64/{name}", *map(str, wheels)):
            with suppress(OSError):
                return ctypes.CDLL(path)
    return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"nvjpeg{name}")(*widened(arguments)):
        raise NvJpegError(f"nvjpeg{name} gave error {status}")


class Decoder:
    """Decodes one picture at a time: with the GPU's JPEG hardware, or else with CUDA kernels."""

    def __init__(self, hardware: bool) -> None:
        self._hardware, self._parts = hardware, ExitStack()
        try:
            backend, flags = _HARDWARE if hardware else _CUDA_KERNELS, _STRICT | _SMOOTH_CHROMA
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
        handle, parsed, source = self._handle, self._parsed, data.ctypes.data
        target, answer = ctypes.byref(_Image((address,), (step,))), ctypes.c_int()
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
        self._parts.callback(getattr(library(), f"nvjpeg{destroy}"), made)
        return made.value or 0
