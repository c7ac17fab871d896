"""Keeps a log message from repeating at a camera's rate."""

import math
import time
from collections.abc import Hashable


class Throttle:
    """Lets each kind of message through once in a period, on a clock that sim time cannot stop."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._last: dict[Hashable, float] = {}

    def allows(self, kind: Hashable = None) -> bool:
        """Whether a message of this kind may go out now."""
        now = time.monotonic()
        if now - self._last.get(kind, -math.inf) < self._period_s:
            return False
        self._last[kind] = now
        return True
