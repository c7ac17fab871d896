"""Lends host memory that a GPU reads or writes with no copy by the CPU."""

import mmap
import weakref
from collections import deque
from threading import Lock

import numpy as np

from tkdnn_ros.frame import Pinner, Pixels

MAX_BYTES = 1 << 30
_GRAIN = 1 << 16


class PinnedPool:
    """Pins a block only when none is idle, and never more than `limit` bytes. Any thread may use it."""

    def __init__(self, pinner: Pinner, limit: int = MAX_BYTES) -> None:
        self._pinner = pinner
        self._limit = limit
        self._lock = Lock()
        self._idle: list[Pixels] = []
        self._returned: deque[Pixels] = deque()  # a finalizer can run at any moment, so it must not need the lock
        self.size = 0
        """The bytes in all blocks, lent or idle."""

    def take(self, size: int) -> Pixels | None:
        """A buffer with any content, which comes back once no array refers to it. None if the pool is used up."""
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            rounded = max(_GRAIN, size + -size % _GRAIN)
            fitting = [at for at, block in enumerate(self._idle) if rounded <= block.size < 2 * rounded]
            block = self._idle.pop(fitting[-1]) if fitting else self._add(rounded)
        if block is None:
            return None
        lent = np.frombuffer(block.data, np.uint8, size)  # an array of its own, which each view keeps alive
        weakref.finalize(lent, self._returned.append, block).atexit = False
        return lent

    def _add(self, size: int) -> Pixels | None:
        while self._idle and self.size + size > self._limit:
            self._pinner.unpin(self._idle[0])
            self.size -= self._idle.pop(0).size
        if self.size + size > self._limit:
            return None
        block = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self._pinner.pin(block)
        self.size += size
        return block
