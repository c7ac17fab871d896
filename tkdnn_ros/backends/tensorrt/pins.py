"""Ordinary memory that is page-locked, so that the GPU reads frames or writes maps there with no copy by the CPU."""

import ctypes
from bisect import bisect, insort
from collections.abc import Iterable

from tkdnn_ros.frame import DeviceFrame, Frame, Pixels

_DEVICE_MAP = 2


class Pins:
    """Use it inside `Gpu.current`. It calls the driver itself, since pycuda never lets go of a registered array."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._by_address: dict[int, Pixels] = {}
        self._starts: list[int] = []

    def pin(self, memory: Pixels) -> None:
        """Where the driver refuses, frames in this memory are copied as any others are."""
        address, size = memory.ctypes.data, ctypes.c_size_t(memory.nbytes)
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
