"""The last messages of a depth camera or a lidar, and the one of them that belongs to a frame."""

from bisect import bisect_left
from collections import deque
from statistics import median_low
from typing import NamedTuple

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.results import Header

_APART_NS = (100_000_000, 500_000_000)
"""A frame's stamp may be one of the sensor's periods from its scan's, within these limits."""
_JITTER_NS = 50_000_000
_GAP_NS = 1_000_000_000
"""A stamp that is further ahead than this and three periods has jumped."""
_PERIOD_SAMPLES = 7
_USUAL_SIZE = (32, 64 << 20)
"""Messages and bytes. The history is larger only while a frame may need its oldest message."""
_LARGEST_SIZE = (256, 1 << 30)
_UNASKED_NS = 600_000_000  # how far back a camera that has not asked lately may need
_LATELY_NS = 3_000_000_000


class Stamped(NamedTuple):
    """A message that is still serialised."""

    header: Header
    cdr: memoryview


class History:
    """Holds a bounded number of messages, in the order of their stamps. One with a stray stamp is dropped."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._messages: list[Stamped] = []
        self._stamps: list[int] = []
        self._bytes = 0
        self._suspect: Stamped | None = None
        """The last message, if its stamp jumped. The next message, or the next frame, may bear it out."""
        self._is_suspect_doubted = False
        self._intervals: deque[int] = deque(maxlen=_PERIOD_SAMPLES)
        self._period_ns = 0
        self._asked_ns: dict[str, int] = {}
        """The stamp of each camera's last question."""

    def add(self, message: Stamped) -> None:
        """Keeps a message, and lets go of the oldest that no frame needs."""
        stamp_ns = message.header.stamp_ns
        stamps = self._stamps
        suspect = self._suspect
        self._suspect = None
        if len(stamps) > 1 and stamps[-2] < stamp_ns < stamps[-1] - _JITTER_NS:  # the last one was ahead of its time
            self._remove(-1)
        if stamps and not self._follows(stamp_ns):
            if suspect is None or stamp_ns <= suspect.header.stamp_ns:
                self._suspect = message
                self._is_suspect_doubted = False
                return
            self._resume_at(suspect)
        self._insert(message)
        self._trim()

    def has_reached(self, stamp_ns: int) -> bool:
        """Whether no message is due that would be nearer to a stamp than the newest."""
        return stamp_ns - self._stamps[-1] <= self._period_ns / 2

    def nearest(self, stamp_ns: int, may_wait: bool, camera: str = "") -> Stamped:
        """The message nearest to a stamp. With `may_wait`, it raises a pending error while a nearer one is due."""
        self._asked_ns[camera] = stamp_ns
        allowed_ns = min(max(self._period_ns, _APART_NS[0]), _APART_NS[1])
        if self._suspect and not self._is_suspect_doubted:
            apart_ns = abs(self._suspect.header.stamp_ns - stamp_ns)
            self._is_suspect_doubted = apart_ns > _APART_NS[1]
            if apart_ns <= allowed_ns:
                self._resume_at(self._suspect)
        stamps = self._stamps
        after = bisect_left(stamps, stamp_ns)
        best = min(max(after - 1, 0), min(after, len(stamps) - 1), key=lambda index: abs(stamps[index] - stamp_ns))
        apart_ns = abs(stamps[best] - stamp_ns)
        is_behind = after == len(stamps)
        if apart_ns <= allowed_ns and (not may_wait or self.has_reached(stamp_ns)):
            return self._messages[best]
        advice = "Check that it is published in time, stamped by the camera's clock, and not lost (docs/cameras.md)."
        if self._period_ns > 1.1 * _APART_NS[1]:
            advice = f"It comes at {1e9 / self._period_ns:.2g} Hz. Raise that to 2 Hz or more."
        raise GeometryError(
            "out_of_step",
            f"{self._topic} has no message within {allowed_ns / 1e9:.2g} s of the frame's stamp: its nearest is "
            f"{apart_ns / 1e9:.2f} s {'older' if stamps[best] < stamp_ns else 'newer'}. {advice}",
            is_pending=is_behind or self._suspect is not None,
        )

    def _follows(self, stamp_ns: int) -> bool:
        ahead_ns = stamp_ns - self._stamps[-1]
        return ahead_ns >= -_JITTER_NS and (not self._period_ns or ahead_ns <= _GAP_NS + 3 * self._period_ns)

    def _resume_at(self, message: Stamped) -> None:
        """Makes this the newest message: the sensor is back after a pause, or the clock has jumped."""
        self._suspect = None
        while self._stamps and self._stamps[-1] >= message.header.stamp_ns:
            self._remove(-1)
        self._insert(message)

    def _insert(self, message: Stamped) -> None:
        stamp_ns = message.header.stamp_ns
        place = bisect_left(self._stamps, stamp_ns)
        if self._stamps[place : place + 1] == [stamp_ns]:
            self._remove(place)
        self._stamps.insert(place, stamp_ns)
        self._messages.insert(place, message)
        self._bytes += len(message.cdr)
        if place and place == len(self._stamps) - 1:
            self._intervals.append(stamp_ns - self._stamps[-2])
            self._period_ns = median_low(self._intervals)

    def _remove(self, index: int) -> None:
        del self._stamps[index]
        self._bytes -= len(self._messages.pop(index).cdr)

    def _trim(self) -> None:
        newest_ns = self._stamps[-1]
        lately = [stamp_ns for stamp_ns in self._asked_ns.values() if abs(newest_ns - stamp_ns) < _LATELY_NS]
        needed_ns = min(lately, default=newest_ns - _UNASKED_NS)
        while len(self._stamps) > 2:
            count, size = _USUAL_SIZE if self._stamps[1] <= needed_ns else _LARGEST_SIZE
            if len(self._stamps) <= count and self._bytes <= size:
                break
            self._remove(0)
