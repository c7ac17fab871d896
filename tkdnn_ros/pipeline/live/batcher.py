"""Which frames form the next batch, and when it leaves. Times are seconds on any monotonic clock."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

LIVE_S = 1.0
"""A camera that has been silent for this long is not waited for."""

# A camera's next frame is taken to come no sooner than this share of its shortest recent gap.
_EARLIEST_SHARE = 0.8
_GAPS_KEPT = 8


@dataclass
class _Rhythm:
    last: float = -math.inf
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_GAPS_KEPT))
    earliest_next: float = -math.inf

    def beat(self, now: float) -> None:
        if self.last > -math.inf:
            self.gaps.append(now - self.last)
        self.last = now
        is_known = len(self.gaps) == _GAPS_KEPT
        self.earliest_next = now + (_EARLIEST_SHARE * min(self.gaps) if is_known else 0)


class Batcher(Generic[T]):
    """Holds the newest frame of each camera.

    A batch leaves when it is full, when no live camera can add to it in time, or after `timeout_s`.
    """

    def __init__(self, cameras: int, max_batch: int, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.max_batch = max_batch
        self._rhythms = [_Rhythm() for _ in range(cameras)]
        # Who has gone longest without a place in a batch. By arrival, the same cameras would win each time.
        self._turns = list(range(cameras))
        # Since when each camera waits, longest first. A newer frame inherits that, or it would put off the deadline.
        self._waiting: dict[int, tuple[float, T]] = {}

    def offer(self, camera: int, frame: T, now: float) -> T | None:
        """Takes a camera's frame. Returns the camera's older frame, if this one takes its place."""
        self._rhythms[camera].beat(now)
        since, replaced = self._waiting.get(camera, (now, None))
        self._waiting[camera] = (since, frame)
        return replaced

    def due(self) -> float:
        """When the next batch leaves unless another frame comes: infinity if no frame waits."""
        if not self._waiting:
            return math.inf
        since = next(iter(self._waiting.values()))[0]
        if len(self._waiting) >= self.max_batch:
            return since
        deadline = since + self.timeout_s
        awaited_until = (
            rhythm.last + LIVE_S
            for camera, rhythm in enumerate(self._rhythms)
            if camera not in self._waiting and rhythm.earliest_next <= deadline
        )
        return min(deadline, max(awaited_until, default=since))

    def take(self, now: float) -> list[T]:
        """The batch that is due, longest wait first, or nothing."""
        if now < self.due():
            return []
        chosen = [camera for camera in self._turns if camera in self._waiting][: self.max_batch]
        self._turns = [camera for camera in self._turns if camera not in chosen] + chosen
        return [self._waiting.pop(camera)[1] for camera in list(self._waiting) if camera in chosen]

    def clear(self) -> list[T]:
        """Takes out every frame that waits."""
        return [self._waiting.pop(camera)[1] for camera in list(self._waiting)]
