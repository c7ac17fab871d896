"""The last few depth images or clouds of one topic, from which each frame takes the nearest in time."""

from collections import deque
from typing import NamedTuple

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.results import Header

MAX_APART_S = 0.1
"""How far a frame's stamp may be from that of its depth image or cloud."""
_MAX_MESSAGES = 32
_MAX_BYTES = 64 << 20


class Stamped(NamedTuple):
    """A message that is still serialised."""

    header: Header
    cdr: memoryview


class History:
    """Holds a bounded number of messages, in the order of their arrival."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._messages: deque[Stamped] = deque(maxlen=_MAX_MESSAGES)

    def add(self, message: Stamped) -> None:
        """Keeps a message in place of the oldest."""
        self._messages.append(message)
        while len(self._messages) > 2 and sum(len(each.cdr) for each in self._messages) > _MAX_BYTES:
            self._messages.popleft()

    def nearest(self, stamp_ns: int, may_wait: bool) -> Stamped:
        """The message nearest to a stamp. With `may_wait`, it raises a pending error while a nearer one is due."""
        offsets = [(each.header.stamp_ns - stamp_ns) / 1e9 for each in self._messages]
        best = min(range(len(offsets)), key=lambda index: abs(offsets[index]))
        apart, newest = abs(offsets[best]), offsets[-1]
        period = newest - offsets[-2] if len(offsets) > 1 else 0.0
        is_nearer_due = newest < 0 and apart > period / 2
        if apart <= MAX_APART_S and not (may_wait and is_nearer_due):
            return self._messages[best]
        raise GeometryError(
            "out_of_step",
            f"{self._topic} has no message within {MAX_APART_S} s of the frame's stamp: its newest is "
            f"{abs(newest):.2f} s {'older' if newest < 0 else 'newer'}. Check that it is published in time, and "
            "stamped by the camera's clock.",
            is_pending=newest < 0,
        )
