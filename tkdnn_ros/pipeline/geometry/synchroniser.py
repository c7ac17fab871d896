"""Holds each frame's result until the geometry of its stamp has come."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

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
        self._offered: deque[tuple[float, Sequence[Result]]] = deque(maxlen=_MAX_WAITING * len(cameras))
        self._waiting: dict[str, deque[tuple[float, Result]]] = {name: deque() for name in cameras}

    def offer(self, results: Sequence[Result], now: float) -> None:
        """Takes a batch's results. If the taker has fallen far behind, the oldest batch gives way."""
        self._offered.append((now + PATIENCE_S, results))

    def finished(self, now: float) -> Iterator[tuple[float, Result]]:
        """The results that have been placed, or that have waited in vain, each with its batch's deadline."""
        for _ in range(len(self._offered)):
            deadline, results = self._offered.popleft()
            for result in results:
                self._waiting[result.sample.camera.name].append((deadline, result))
        for queue in self._waiting.values():
            while queue and self._place(queue[0][1], now < queue[0][0] and len(queue) <= _MAX_WAITING):
                yield queue.popleft()

    def deadline(self, cameras: Iterable[str] | None = None) -> float | None:
        """When the first waiting result of these cameras, or of any, gives up. None if none waits."""
        queues = [self._waiting[name] for name in (self._waiting if cameras is None else cameras)]
        return min((queue[0][0] for queue in queues if queue), default=None)
