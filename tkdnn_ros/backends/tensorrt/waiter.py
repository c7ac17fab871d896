"""Waits for the GPU asleep, and yet wakes on time. No CUDA here."""

import math
import time
from typing import Protocol

# Waking from CUDA's own sleep takes about this long. So we wake early, and poll from this long before
# the batch can end until this long after.
POLL_S = 0.0003


class Signal(Protocol):
    """A CUDA event that blocks without spinning."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Waiter:
    """Expects each batch size to take its shortest time so far, so a changing clock never makes it oversleep twice."""

    def __init__(self) -> None:
        self._shortest_s: dict[int, float] = {}
        self._busy_until = -math.inf

    def expect(self, batch: int) -> float:
        """For a batch that was just launched: the earliest time at which it can end."""
        self._busy_until = max(self._busy_until, time.monotonic()) + self._shortest_s.get(batch, 0.0)
        return self._busy_until

    def learn(self, batch: int, seconds: float) -> None:
        self._shortest_s[batch] = min(seconds, self._shortest_s.get(batch, math.inf))

    def wait(self, finished: Signal, earliest: float) -> None:
        while not finished.query():
            left = earliest - time.monotonic()
            if left < -POLL_S:
                finished.synchronize()
                return
            time.sleep(max(0.0, left - POLL_S))  # even for no time, this lets other threads have the GIL
