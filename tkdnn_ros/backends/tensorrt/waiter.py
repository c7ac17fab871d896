"""Waits for the GPU asleep, and yet wakes on time. No CUDA here."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Protocol

# Waking from CUDA's own sleep takes about this long. So we wake early, and poll from this long before
# the batch can end until this long after.
POLL_S = 0.0003
LONGEST_NAP_S = 0.001
"""The most that a wrong estimate can delay a result."""
_TIMES_KEPT = 8


class Signal(Protocol):
    """A CUDA event that blocks without spinning."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Waiter:
    """Expects each batch size to take the shortest of its recent times, so that it follows the GPU's clock."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self._clock = clock
        self._sleep = sleep
        self._recent_s: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMES_KEPT))
        self._recent_fetch_s: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMES_KEPT))
        self._busy_until = -math.inf

    def expect(self, batch: int, is_queued: bool, to_fetch: int = 0) -> float:
        """The earliest time at which a batch that was just launched can end.

        It `is_queued` if another is unfinished. `to_fetch` is how many of its frames the GPU has yet to fetch itself.
        """
        fetched = self._clock() + min(self._recent_fetch_s[to_fetch], default=0.0)
        start = max(self._busy_until, fetched) if is_queued else fetched
        self._busy_until = start + min(self._recent_s[batch], default=0.0)
        return self._busy_until

    def learn(self, batch: int, seconds: float) -> None:
        """Notes how long a batch of this size took."""
        self._recent_s[batch].append(seconds)

    def learn_fetch(self, frames: int, seconds: float) -> None:
        """Notes how long the GPU took to fetch so many frames."""
        self._recent_fetch_s[frames].append(seconds)

    def wait(self, finished: Signal, earliest: float) -> None:
        """Returns once the signal is set."""
        while not finished.query():
            left = earliest - self._clock()
            if left < -POLL_S:
                finished.synchronize()
                return
            self._sleep(min(max(0.0, left - POLL_S), LONGEST_NAP_S))  # even for no time, this lets others have the GIL
        if (early_s := earliest - self._clock()) > 0:  # or the error would pass on to every batch behind this one
            self._busy_until -= early_s
