"""One GPU's primary context, and the memory that we take on it."""

import os
from dataclasses import dataclass
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tkdnn_ros.backends.tensorrt.gpu_kind import gpu_kind
from tkdnn_ros.errors import GpuError, TkdnnError
from tkdnn_ros.system.gpu_access import why_no_gpu
from tkdnn_ros.system.jetson import is_jetson

# Loading all of TensorRT's kernels up front costs seconds and hundreds of MB.
os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")

try:
    import pycuda.driver as cuda
except ImportError as error:
    raise TkdnnError(
        f"there is an NVIDIA GPU, but pycuda does not load ({error}). "
        "Run `PATH=/usr/local/cuda/bin:$PATH pip install pycuda`, or use backend cpu."
    ) from error

__all__ = ["DeviceTensor", "Gpu", "Memory", "cuda", "mapped_address"]


@dataclass(frozen=True)
class DeviceTensor:
    address: int
    shape: tuple[int, ...]
    """Of one frame."""
    dtype: "np.dtype[Any]"


class _Current:
    """A block in which a context is the thread's own. Each batch enters two, so it is no generator, which is slower."""

    def __init__(self, context: Any, lock: "RLock | None") -> None:
        self._context, self._lock = context, lock

    def __enter__(self) -> None:
        if self._lock:
            self._lock.acquire()
        try:
            self._context.push()
        except BaseException as error:
            self._leave(error)
            raise

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            cuda.Context.pop()
        except cuda.Error as failure:
            error = failure
        self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        if self._lock:
            self._lock.release()
        if isinstance(error, cuda.MemoryError):
            raise GpuError(f"the GPU is out of memory ({error}). Lower max_batch, or free some.") from error
        if isinstance(error, cuda.Error):
            raise GpuError(f"the GPU failed ({error}). Restart the process; `dmesg` may say why.") from error


class Gpu:
    """One GPU, and the lock under which its calls are made."""

    def __init__(self, number: int) -> None:
        try:
            cuda.init()
            count = cuda.Device.count()
            if number >= count:
                raise TkdnnError(f"device is {number}, but the GPUs here are numbered 0 to {count - 1}.")
            device = cuda.Device(number)
            context = device.retain_primary_context()
        except cuda.Error as error:
            hint = f" {why_no_gpu()}" if is_jetson() else ""
            raise GpuError(f"CUDA does not start ({error}).{hint} Run `tkdnn doctor`, or use backend cpu.") from error
        self.name: str = device.name()
        self.architecture = "sm_{}{}".format(*device.compute_capability())
        self.integrated = bool(device.get_attribute(cuda.device_attribute.INTEGRATED))
        self.multiprocessors: int = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.kind = gpu_kind(self.name, self.architecture, self.multiprocessors, device.total_memory())
        self._exclusive, self._shared = _Current(context, RLock()), _Current(context, None)

    def current(self, exclusive: bool = True) -> _Current:
        """Makes the GPU this thread's. Every CUDA and TensorRT call stands in such a block.

        One thread at a time is in an `exclusive` one. A thread that only reads its own batch's events needs none.
        """
        return self._exclusive if exclusive else self._shared


class Memory:
    """Allocations that are freed together. Use it inside `Gpu.current`."""

    def __init__(self) -> None:
        self._allocations: list[Any] = []

    def device(self, size: int) -> int:
        self._allocations.append(cuda.mem_alloc(max(size, 1)))
        return int(self._allocations[-1])

    def device_copy(self, array: NDArray[Any]) -> int:
        address = self.device(array.nbytes)
        cuda.memcpy_htod(address, array.tobytes())
        cuda.Context.synchronize()  # a small copy returns before it lands, and our streams do not wait for it
        return address

    def pinned(self, count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """Zeroed host memory that the GPU can copy from, or reach through `mapped_address`."""
        size = count * np.dtype(dtype).itemsize
        block = cuda.pagelocked_zeros(size, np.uint8, mem_flags=cuda.host_alloc_flags.DEVICEMAP)
        self._allocations.append(block.base)
        return block.view(dtype)

    def free(self) -> None:
        while self._allocations:
            self._allocations.pop().free()


def mapped_address(pinned: NDArray[Any]) -> int:
    """On 64-bit Linux, host and GPU see mapped memory at the same address."""
    return pinned.ctypes.data
