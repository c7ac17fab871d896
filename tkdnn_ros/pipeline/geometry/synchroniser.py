"""Holds each frame's result until the geometry of its stamp has come."""

from collections import deque
from collections.abc import Callable, Iterator

from tkdnn_ros.pipeline.sample import Result

PATIENCE_S = 0.2
"""How long a frame's objects wait for depth, a cloud, CameraInfo or a transform. Its boxes never wait."""
_MAX_WAITING = 16


class Synchroniser:
    """Each camera's results leave in order, and no camera holds up another. The caller gives the time.

    `place` is `Locator.place`. One thread may `offer` while another takes what is `finished`.
    """

    def __init__(self, cameras: list[str], place: Callable[[Result, bool], bool]) -> None:
        self._place = place
        self._offered: deque[tuple[float, Result]] = deque(maxlen=_MAX_WAITING * len(cameras))
        self._waiting: dict[str, deque[tuple[float, Result]]] = {name: deque() for name in cameras}

    def offer(self, result: Result, now: float) -> None:
        """Takes a result. If the taker has fallen far behind, the oldest gives way."""
        self._offered.append((now + PATIENCE_S, result))

    def finished(self, now: float) -> Iterator[Result]:
        """The results that have got their objects, or that have waited in vain."""
        for _ in range(len(self._offered)):
            entry = self._offered.popleft()
            self._waiting[entry[1].sample.camera.name].append(entry)
        for queue in self._waiting.values():
            while queue and self._place(queue[0][1], now < queue[0][0] and len(queue) <= _MAX_WAITING):
                yield queue.popleft()[1]

    def deadline(self) -> float | None:
        """When the first waiting result gives up, or None if none waits."""
        return min((queue[0][0] for queue in list(self._waiting.values()) if queue), default=None)
