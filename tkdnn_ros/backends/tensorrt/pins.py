"""Callers' memory that is page-locked, so that the GPU fetches frames from it with no copy by the CPU."""

import ctypes
from collections.abc import Iterable

from tkdnn_ros.frame import Frame, Pixels


class Pins:
    """Use it inside `Gpu.current`. It calls the driver itself, since pycuda never lets go of a registered array."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._by_address: dict[int, Pixels] = {}

    def add(self, memory: Pixels) -> None:
        """Where the driver refuses, frames in this memory are copied as any others are."""
        address = memory.ctypes.data
        if not self._driver.cuMemHostRegister_v2(ctypes.c_void_p(address), ctypes.c_size_t(memory.nbytes), 0):
            self._by_address[address] = memory

    def remove(self, memory: Pixels) -> None:
        if memory.ctypes.data in self._by_address:
            self._driver.cuMemHostUnregister(ctypes.c_void_p(memory.ctypes.data))
            del self._by_address[memory.ctypes.data]

    def hold(self, frames: Iterable[Frame]) -> bool:
        """Whether each frame starts a pinned block, and ends within it."""
        return bool(self._by_address) and all(self._holds(frame.rows) for frame in frames)

    def close(self) -> None:
        for memory in list(self._by_address.values()):
            self.remove(memory)

    def _holds(self, rows: Pixels) -> bool:
        memory = self._by_address.get(rows.ctypes.data)
        return memory is not None and rows.nbytes <= memory.nbytes
