"""Calls into the CUDA driver, for what pycuda lacks and for code that must work without it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import GpuError

_POINTER_DEVICE_ORDINAL = 9

_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100
_GPU_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvgpu", "/dev/nvhost-gpu")


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise GpuError(f"the NVIDIA driver does not load ({error}). Run `tkdnn doctor`.") from error


def call(name: str, *arguments: Any) -> None:
    """Calls a function of the driver. Each plain integer goes as 64 bits, so that it can be an address."""
    if status := getattr(_driver(), name)(*widened(arguments)):
        raise GpuError(f"the GPU failed ({name} gave CUDA error {status}). Restart the process.")


def create(name: str, *arguments: Any) -> int:
    """Calls a function whose first argument receives a handle or an address, and returns that."""
    made = ctypes.c_void_p()
    call(name, ctypes.byref(made), *arguments)
    return made.value or 0


def widened(arguments: tuple[Any, ...]) -> list[Any]:
    """The arguments of a C function, where ctypes would cut a plain integer to 32 bits."""
    return [ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments]


def cuda_major() -> int:
    """The major version of the newest CUDA whose code the driver runs, such as 12."""
    version = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(version))
    return version.value // 1000


def device_of(address: int) -> int | None:
    """The number of the GPU whose memory this is, or None if CUDA does not know the address."""
    number = ctypes.c_int()
    failed = _driver().cuPointerGetAttribute(ctypes.byref(number), _POINTER_DEVICE_ORDINAL, ctypes.c_void_p(address))
    return None if failed else number.value


@contextmanager
def primary_context(device: int) -> Iterator[None]:
    """Makes the context that all libraries share on this GPU the thread's."""
    call("cuInit", 0)
    context = create("cuDevicePrimaryCtxRetain", device)
    try:
        call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            create("cuCtxPopCurrent_v2")
    finally:
        call("cuDevicePrimaryCtxRelease_v2", device)


def has_nvidia_gpu() -> bool:
    """True for a GPU with a broken driver too, which must be an error and no reason to take the CPU."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return any(Path(path).exists() for path in _GPU_DEVICE_FILES)
    return status not in (_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY)
