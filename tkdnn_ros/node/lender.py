"""An allocator for rcl, through which a message arrives in memory of our choice."""

import ctypes
from collections.abc import Callable

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Pixels

Allocate = Callable[[int], Pixels | None]
"""Gives a buffer of this many bytes, or None if it has none to spare."""

_Address, _Size = ctypes.c_void_p, ctypes.c_size_t


class Lender:
    """Serves one take at a time. Where `allocate` has no buffer, the message goes into ordinary memory."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._lent: dict[int, Pixels] = {}
        self._functions = (
            ctypes.CFUNCTYPE(_Address, _Size, _Address)(lambda size, _: self._lend(size)),
            ctypes.CFUNCTYPE(None, _Address, _Address)(lambda address, _: self._free(address)),
            ctypes.CFUNCTYPE(_Address, _Address, _Size, _Address)(lambda old, size, _: self._lend(size, old)),
            ctypes.CFUNCTYPE(_Address, _Size, _Size, _Address)(lambda count, size, _: self._lend_zeros(count * size)),
        )
        self.pointers = tuple(ctypes.cast(function, _Address).value for function in self._functions)
        """allocate, deallocate, reallocate and zero_allocate, as in `rcutils_allocator_t`."""

    def hand_over(self, address: int | None) -> Pixels:
        """The buffer at this address, which lives from now on for as long as an array refers to it."""
        lent, self._lent = self._lent, {}
        return lent[address] if address else np.empty(0, np.uint8)

    def _lend(self, size: int, old_address: int | None = None) -> int:
        try:
            buffer = self._allocate(size)
        except (TkdnnError, OSError):  # nothing can be raised through C, and the GPU's thread reports a failed GPU
            buffer = None
        if buffer is None:
            buffer = np.empty(size, np.uint8)
        if old_address:
            old = self._lent.pop(old_address)
            buffer[: old.size] = old[:size]
        address: int = buffer.ctypes.data
        self._lent[address] = buffer
        return address

    def _lend_zeros(self, size: int) -> int:
        address = self._lend(size)
        self._lent[address][:] = 0
        return address

    def _free(self, address: int) -> None:
        self._lent.pop(address, None)
