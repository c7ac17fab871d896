"""The CUDA driver, for what pycuda lacks and for code that must work without it.

That includes other libraries' arrays, which are read in place through DLPack or `__cuda_array_interface__`, and what
the GPU's decoders and its encoder share: memory for their images, and a wait that costs no CPU.
"""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import BadFrameError, GpuError

_POINTER_DEVICE_ORDINAL = 9
_COMPUTE_CAPABILITY = (75, 76)

_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100
_GPU_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvgpu", "/dev/nvhost-gpu")

_DEFAULT_STREAM = 1
_IN_HOST = 1
_IN_DEVICE = 2
_DL_HOST = (1, 3)  # ordinary and pinned memory
_DL_CUDA = (2, 13)  # device and managed memory
_DL_UINT8 = (1, 8, 1)
_NOT_BYTES = "the array's type is not uint8. Pass 8-bit images, with values from 0 to 255."

_IDLE_BLOCKS = 32
_SLEEPING_EVENT = 3


@cache
def _driver(loader: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    try:
        return loader("libcuda.so.1")
    except OSError as error:
        raise GpuError(f"the NVIDIA driver does not load ({error}). Run `tkdnn doctor`.") from error


def call(name: str, *arguments: Any, is_short: bool = False) -> None:
    """Calls a function of the driver. Each plain integer goes as 64 bits, so that it can be an address.

    One that `is_short` keeps the GIL, since getting that back from another thread can take a hundred times as long.
    """
    if status := getattr(_driver(ctypes.PyDLL) if is_short else _driver(), name)(*widened(arguments)):
        raise GpuError(f"the GPU failed ({name} gave CUDA error {status}). Restart the process.")


def create(name: str, *arguments: Any, is_short: bool = False) -> int:
    """Calls a function whose first argument receives a handle or an address, and returns that."""
    made = ctypes.c_void_p()
    call(name, ctypes.byref(made), *arguments, is_short=is_short)
    return made.value or 0


def widened(arguments: tuple[Any, ...]) -> list[Any]:
    """The arguments of a C function, where ctypes would cut a plain integer to 32 bits."""
    return [ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments]


def cuda_major() -> int:
    """The major version of the newest CUDA whose code the driver runs, such as 12."""
    version = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(version))
    return version.value // 1000


def architecture_of(device: int) -> str:
    """A GPU's name for nvcc, such as `sm_87`."""
    major, minor = (create("cuDeviceGetAttribute", attribute, device) for attribute in _COMPUTE_CAPABILITY)
    return f"sm_{major}{minor}"


def device_of(address: int) -> int | None:
    """The number of the GPU whose memory this is, or None if CUDA does not know the address."""
    number = ctypes.c_int()
    failed = _driver().cuPointerGetAttribute(ctypes.byref(number), _POINTER_DEVICE_ORDINAL, ctypes.c_void_p(address))
    return None if failed else number.value


@cache
def _kept_context(device: int) -> int:
    """It is kept until the process ends, since a frame may outlive whatever made it."""
    call("cuInit", 0)
    return create("cuDevicePrimaryCtxRetain", device)


@contextmanager
def primary_context(device: int) -> Iterator[None]:
    """Makes the context that all libraries share on this GPU the thread's."""
    call("cuCtxPushCurrent_v2", _kept_context(device), is_short=True)
    try:
        yield
    finally:
        create("cuCtxPopCurrent_v2", is_short=True)


def has_nvidia_gpu() -> bool:
    """True for a GPU with a broken driver too, which must be an error and no reason to take the CPU."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return any(Path(path).exists() for path in _GPU_DEVICE_FILES)
    return status not in (_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An array of bytes in a GPU's memory."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int
    stream: int | None
    """The stream on which it may still be being written, or None if it is complete."""
    owner: Any
    """What keeps the memory alive."""

    def is_dense(self, first_axis: int = 0) -> bool:
        """Whether its bytes follow each other with no gap, along this axis and all later ones."""
        axes = list(zip(self.shape, self.strides, _dense_strides(self.shape), strict=True))
        return all(length == 1 or stride == dense for length, stride, dense in axes[first_axis:])

    def download(self, rows: range, length: int) -> NDArray[np.uint8]:
        """The first `length` bytes of these rows, in host memory. The array has two axes."""
        copy = np.empty((len(rows), length), np.uint8)
        step = self.strides[0]
        source = _Place(kind=_IN_DEVICE, device=self.address + rows.start * step, step=rows.step * step)
        task = _Copy(source, _Place(kind=_IN_HOST, host=copy.ctypes.data, step=length), length, len(rows))
        with primary_context(self.device):
            if self.stream is not None:
                call("cuStreamSynchronize", self.stream)
            call("cuMemcpy2DUnaligned_v2", ctypes.byref(task))
        return copy


class _Place(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("x", "y", "kind", "host", "device", "array", "step"))


class _Copy(ctypes.Structure):
    """`CUDA_MEMCPY2D`."""

    _fields_ = (("source", _Place), ("target", _Place), ("length", ctypes.c_size_t), ("rows", ctypes.c_size_t))


class _DlTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DlTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of an array of bytes that has no gaps."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def adopt(array: Any) -> Any:
    """Another library's array as a `DeviceArray`, or as numpy's if it is in host memory. All else is returned as is."""
    if isinstance(array, np.ndarray | memoryview):
        return array
    if hasattr(array, "__dlpack_device__"):  # first, since PyTorch names no stream in the other interface
        return _from_dlpack(array)
    interface = getattr(array, "__cuda_array_interface__", None)
    return array if interface is None else _from_interface(interface, array)


def _from_interface(interface: dict[str, Any], owner: Any) -> DeviceArray:
    if np.dtype(interface["typestr"]) != np.uint8:
        raise BadFrameError(_NOT_BYTES)
    address = int(interface["data"][0])
    shape = tuple(interface["shape"])
    device = device_of(address)
    if device is None:
        raise BadFrameError("the array is empty, or its GPU memory has been freed. Keep it until its result is there.")
    # Before version 3 there is no stream, and the default one is the best guess.
    stream = interface.get("stream", None if interface["version"] >= 3 else _DEFAULT_STREAM)
    return DeviceArray(address, shape, tuple(interface.get("strides") or _dense_strides(shape)), device, stream, owner)


def _from_dlpack(array: Any) -> Any:
    kind, device = map(int, array.__dlpack_device__())
    if kind not in _DL_HOST + _DL_CUDA:
        raise BadFrameError(f"the array is on a device of DLPack type {kind}. Move it to the CPU or an NVIDIA GPU.")
    try:
        # The producer makes the stream that we name wait for its work. A capsule that is never renamed frees itself.
        capsule = array.__dlpack__(stream=_DEFAULT_STREAM) if kind in _DL_CUDA else array.__dlpack__()
    except (BufferError, RuntimeError, TypeError) as error:
        raise BadFrameError(f"the array cannot be shared ({error}). Pass a copy of it.") from error
    tensor = _open_capsule(capsule, b"dltensor").contents
    if (tensor.code, tensor.bits, tensor.lanes) != _DL_UINT8:
        raise BadFrameError(_NOT_BYTES)
    address = tensor.data + tensor.byte_offset
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else _dense_strides(shape)
    if kind in _DL_CUDA:
        return DeviceArray(address, shape, strides, device, _DEFAULT_STREAM, (capsule, array))
    interface = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule))


def sleep_until_done(stream: int) -> None:
    """Waits for the work on a stream. CUDA's own wait would spin. Use it inside `primary_context`."""
    event = create("cuEventCreate", _SLEEPING_EVENT, is_short=True)
    try:
        call("cuEventRecord", event, stream, is_short=True)
        call("cuEventSynchronize", event)
    finally:
        call("cuEventDestroy_v2", event, is_short=True)


class _Block:
    """Memory on the GPU, which is freed when nothing refers to it."""

    def __init__(self, device: int, size: int) -> None:
        self.size = size
        self.address = create("cuMemAlloc_v2", size)
        weakref.finalize(self, self._free, device, self.address).atexit = False

    @staticmethod
    def _free(device: int, address: int) -> None:
        with suppress(GpuError), primary_context(device):  # a failed GPU has nothing left to give back
            call("cuMemFree_v2", address)


class ImagePool:
    """Lends memory on a GPU, and uses it again once nothing refers to it. Any thread may use it."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._idle: deque[_Block] = deque(maxlen=_IDLE_BLOCKS)

    def lend(self, row_count: int, step: int) -> DeviceArray:
        """Rows of bytes with any content. Use it inside `primary_context`."""
        block = None
        with suppress(IndexError):
            block = self._idle.pop()
        if block is None or block.size < row_count * step:
            block = _Block(self.device, row_count * step)
        rows = DeviceArray(block.address, (row_count, step), (step, 1), self.device, None, block)
        weakref.finalize(rows, self._take_back, block).atexit = False
        return rows

    def close(self) -> None:
        """Frees the idle memory now, and the rest as it comes back."""
        self._idle = deque(maxlen=0)

    def _take_back(self, block: _Block) -> None:
        self._idle.append(block)
