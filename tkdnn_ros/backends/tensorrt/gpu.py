"""What we use of CUDA: one GPU's primary context, memory on it or pinned for it, and CUDA graphs."""

import ctypes
import logging
import math
import os
import statistics
import weakref
from bisect import bisect, insort
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from threading import RLock
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tkdnn_ros.backends.tensorrt.cache import gpu_kind
from tkdnn_ros.errors import BadFrameError, GpuError, TkdnnError
from tkdnn_ros.frame import DeviceFrame, Frame, Pixels
from tkdnn_ros.system import cuda_driver
from tkdnn_ros.system.jetson import is_jetson, why_no_gpu

log = logging.getLogger(__name__)

# Loading all of TensorRT's kernels up front costs seconds and hundreds of MB.
os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")

try:
    import pycuda.driver as cuda
except ImportError as error:
    raise TkdnnError(
        f"there is an NVIDIA GPU, but pycuda does not load ({error}). "
        "Run `PATH=/usr/local/cuda/bin:$PATH pip install pycuda`, or use backend cpu."
    ) from error

__all__ = ["cuda"]

_DEVICE_MAP = 2
_DISABLE_TIMING = 2
_CAPTURE_THREAD_LOCAL = 1


@dataclass(frozen=True)
class DeviceTensor:
    """An engine's input or output, in the GPU's memory."""

    address: int
    shape: tuple[int, ...]
    """Of one frame."""
    dtype: "np.dtype[Any]"

    def download(self, batch: int) -> NDArray[np.float32]:
        """A copy of what it holds for the first frames. Call it inside `Gpu.current`."""
        values = np.empty(batch * math.prod(self.shape), self.dtype)
        cuda.memcpy_dtoh(values, self.address)
        return values.reshape(batch, *self.shape).astype(np.float32)


class _Current:
    """A block in which a context is the thread's own. Each batch enters two, so it is no generator, which is slower."""

    def __init__(self, context: Any, lock: "RLock | None") -> None:
        self._context = context
        self._lock = lock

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
        self.architecture = cuda_driver.architecture_of(number)
        self.integrated = bool(device.get_attribute(cuda.device_attribute.INTEGRATED))
        self.multiprocessors: int = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.kind = gpu_kind(self.name, self.architecture, self.multiprocessors, device.total_memory())
        self._exclusive = _Current(context, RLock())
        self._shared = _Current(context, None)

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


@dataclass(frozen=True, eq=False)
class DeviceBlock:
    """Memory that a `DevicePool` has lent."""

    address: int


class DevicePool:
    """Lends blocks of GPU memory, each until nothing refers to it. Use it inside an exclusive `Gpu.current`.

    Whoever puts work with a block on a stream holds the block until that work is done.
    """

    def __init__(self) -> None:
        self._allocations: dict[int, Any] = {}
        self._idle: list[tuple[int, int]] = []
        """The size and the address of each."""
        self._returned: deque[tuple[int, int]] = deque()  # a finalizer can run on any thread, at any moment

    @property
    def blocks(self) -> int:
        """How many it has, lent or idle."""
        return len(self._allocations)

    def take(self, size: int) -> DeviceBlock:
        """The smallest idle block of at least this size, or else a new one."""
        while self._returned:
            self._idle.append(self._returned.popleft())
        if fitting := [each for each in self._idle if each[0] >= size]:
            size, address = min(fitting)
            self._idle.remove((size, address))
        else:
            if self._idle:  # so there are never more blocks than were in use at once
                self._allocations.pop(self._idle.pop()[1]).free()
            allocation = cuda.mem_alloc(size)
            address = int(allocation)
            self._allocations[address] = allocation
        block = DeviceBlock(address)
        weakref.finalize(block, self._returned.append, (size, address)).atexit = False
        return block

    def close(self) -> None:
        """Frees all blocks, even those that are lent."""
        while self._allocations:
            self._allocations.popitem()[1].free()


def sleeping_event() -> Any:
    """An event on which a waiting thread sleeps, where CUDA's default would spin on a core."""
    return cuda.Event(cuda.event_flags.BLOCKING_SYNC | cuda.event_flags.DISABLE_TIMING)


def send_pinned(address: int, pinned: NDArray[Any], stream: Any) -> None:
    """Enqueues a copy of contiguous pinned memory to the GPU. pycuda's would give up the GIL, and wait for it."""
    cuda_driver.call("cuMemcpyHtoDAsync_v2", address, pinned.ctypes.data, pinned.nbytes, stream.handle, is_short=True)


def mapped_address(pinned: NDArray[Any]) -> int:
    """On 64-bit Linux, host and GPU see mapped memory at the same address."""
    return pinned.ctypes.data


class Pins:
    """Ordinary memory that is page-locked, so that the GPU reads frames or writes maps there with no copy by the CPU.

    Use it inside `Gpu.current`. It calls the driver itself, since pycuda never lets go of a registered array.
    """

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._by_address: dict[int, Pixels] = {}
        self._starts: list[int] = []

    def pin(self, memory: Pixels) -> None:
        """Where the driver refuses, frames in this memory are copied as any others are."""
        address = memory.ctypes.data
        size = ctypes.c_size_t(memory.nbytes)
        if not self._driver.cuMemHostRegister_v2(ctypes.c_void_p(address), size, _DEVICE_MAP):
            self._by_address[address] = memory
            insort(self._starts, address)

    def unpin(self, memory: Pixels) -> None:
        if memory.ctypes.data in self._by_address:
            self._driver.cuMemHostUnregister(ctypes.c_void_p(memory.ctypes.data))
            del self._by_address[memory.ctypes.data]
            self._starts.remove(memory.ctypes.data)

    def hold(self, frames: Iterable[Frame]) -> bool:
        """Whether each frame in host memory lies within a pinned block."""
        return bool(self._by_address) and all(
            isinstance(each, DeviceFrame) or self._holds(each.rows) for each in frames
        )

    def device_address(self, memory: Pixels) -> int | None:
        """Where a kernel finds the start of a pinned block, or None if it cannot reach it."""
        address = ctypes.c_void_p()
        failed = self._driver.cuMemHostGetDevicePointer_v2(ctypes.byref(address), memory.ctypes, 0)
        return None if failed else address.value

    def close(self) -> None:
        for memory in list(self._by_address.values()):
            self.unpin(memory)

    def _holds(self, rows: Pixels) -> bool:
        address = rows.ctypes.data
        start = self._starts[bisect(self._starts, address) - 1]
        return start <= address and address + rows.nbytes <= start + self._by_address[start].nbytes


class Producers:
    """Orders our work after that of the libraries that made frames on this GPU. Use it inside `Gpu.current`."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._written = cuda_driver.create("cuEventCreate", _DISABLE_TIMING)

    def wait_for(self, frames: Iterable[Frame], stream: Any) -> None:
        """Makes `stream` wait until these frames are written. The CPU does not wait."""
        arrays = [frame.rows for frame in frames if isinstance(frame, DeviceFrame)]
        if not arrays:
            return
        for array in arrays:
            if array.device != self._device:
                raise BadFrameError(
                    f"the frame is on GPU {array.device}, but the detector is on GPU {self._device}. Set device."
                )
        for producer in {array.stream for array in arrays} - {None}:
            cuda_driver.call("cuEventRecord", self._written, producer)
            cuda_driver.call("cuStreamWaitEvent", stream.handle, self._written, 0)

    def close(self) -> None:
        cuda_driver.call("cuEventDestroy_v2", self._written)


class CudaGraph:
    """Replays what `enqueue` puts on the stream. Without a capture, it calls `enqueue` each time."""

    def __init__(self, stream: Any, enqueue: Callable[[], None], capture: bool = True) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self.stream = stream
        self._stream = ctypes.c_void_p(stream.handle)
        self._enqueue = enqueue
        enqueue()  # TensorRT finishes setting up in its first run, which a capture forbids
        stream.synchronize()
        self._executable = self._capture() if capture else ctypes.c_void_p()
        if capture and not self.captured:
            log.warning("This engine cannot be captured as a CUDA graph, so each batch takes a little longer.")

    @property
    def captured(self) -> bool:
        return bool(self._executable)

    def launch(self) -> None:
        if self._executable:
            cuda_driver.call("cuGraphLaunch", self._executable, self._stream, is_short=True)
        else:
            self._enqueue()

    def median_ms(self, seconds: float) -> float:
        """How long it takes by CUDA's events, when it is replayed back to back for this long."""
        times: list[float] = []
        marks = [cuda.Event() for _ in range(21)]
        deadline = perf_counter() + seconds
        while not times or perf_counter() < deadline:
            for mark in marks:
                self.launch()
                mark.record(self.stream)
            self.stream.synchronize()
            times += [end.time_since(start) for start, end in pairwise(marks)]
        return statistics.median(times)

    def close(self) -> None:
        if self._executable:
            self._driver.cuGraphExecDestroy(self._executable)
            self._executable = ctypes.c_void_p()

    def _capture(self) -> ctypes.c_void_p:
        driver = self._driver
        graph = ctypes.c_void_p()
        executable = ctypes.c_void_p()
        if driver.cuStreamBeginCapture_v2(self._stream, _CAPTURE_THREAD_LOCAL):
            return executable
        try:
            self._enqueue()
            enqueued = True
        except Exception:  # it ran just now, so only the capture can be at fault
            enqueued = False
        finally:
            failed = driver.cuStreamEndCapture(self._stream, ctypes.byref(graph))
        if enqueued and not failed:
            driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
        if graph:
            driver.cuGraphDestroy(graph)
        return executable
