"""The queues between the live runner's threads. Each is bounded, and says what gives way when it is full."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from threading import Condition, Event
from typing import Generic, NamedTuple, TypeVar

from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.images.bitstream import LOST, PacketKind
from tkdnn_ros.messages.cameras import GEOMETRY_TIMEOUT_S
from tkdnn_ros.pipeline.batch import Batch, FrameResult

T = TypeVar("T")

_QUEUED_BATCHES_A_CAMERA = 32
_QUEUED_PACKETS = 64
_QUEUED_BEFORE_KEY = 8
_KEPT_BEFORE_KEY = 4  # parameter sets may come in packets of their own


class Queued(NamedTuple):
    """A compressed image, or a packet of video with its kind and with why the packets before it are missing."""

    frame: InputFrame
    kind: PacketKind | None
    loss: str


class DecodeQueue:
    """What waits for a camera's decoder: its newest image, or the packets of its video in order.

    A decoder that falls behind skips to a key frame. Only if none comes in time does that break the stream.
    """

    def __init__(self) -> None:
        self._changed = Condition()
        self._waiting: deque[Queued] = deque()
        self._stopped = False
        self.loss = ""
        """Why packets before the next one are missing. Only the source's thread may set it."""

    def offer(self, frame: InputFrame, kind: PacketKind | None = None) -> int:
        """Takes an image, or a packet of this kind. Returns how many frames gave way to it."""
        loss = self.loss or (LOST if frame.follows_gap else "")
        self.loss = ""
        limit = 1
        if kind:
            limit = _QUEUED_BEFORE_KEY if kind.is_key else _QUEUED_PACKETS
        dropped = 0
        with self._changed:
            if len(self._waiting) >= limit:
                parameters = [each for each in self._waiting if each.kind and not each.kind.has_frame]
                dropped = len(self._waiting) - len(parameters)
                self._waiting = deque(parameters[-_KEPT_BEFORE_KEY:])
                loss = "decoding did not keep up with the camera"
            self._waiting.append(Queued(frame, kind, loss))
            self._changed.notify()
        return dropped

    def take(self) -> Queued | None:
        """Waits for the oldest. None after `stop`."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._waiting)
            return None if self._stopped else self._waiting.popleft()

    def stop(self) -> None:
        """Ends the waiting."""
        with self._changed:
            self._stopped = True
            self._waiting.clear()
            self._changed.notify()


class NewestOnly(Generic[T]):
    """A queue of one, for slow work on a stream of which only the newest item matters."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._item: T | None = None
        self._stopped = False

    def offer(self, item: T) -> T | None:
        """Takes an item. Returns the one that will not be worked on: the one that waited, or this one after `stop`."""
        with self._changed:
            if self._stopped:
                return item
            replaced = self._item
            self._item = item
            self._changed.notify()
        return replaced

    def take(self) -> T | None:
        """Waits for an item. None after `stop`."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._item is not None)
            item = self._item
            self._item = None
        return item

    def stop(self) -> T | None:
        """Ends the waiting. Returns the item that was not taken."""
        with self._changed:
            self._stopped = True
            left = self._item
            self._item = None
            self._changed.notify()
        return left


class LateQueue:
    """Carries results from the GPU thread to the late thread. If that falls far behind, the oldest give way."""

    def __init__(self, cameras: int) -> None:
        self._cameras = cameras
        self._batches: deque[Batch] = deque(maxlen=_QUEUED_BATCHES_A_CAMERA * cameras)
        self._changed = Event()
        self._progress = Condition()
        self._offered = 0
        self._tried = 0
        self._is_idle = False
        self._stopped = False

    def announce(self, results: list[FrameResult]) -> None:
        """Takes a batch that has gone to the backend."""
        self._batches.append(Batch([], time.monotonic, coming=results))
        self._changed.set()

    def put(self, results: list[FrameResult]) -> None:
        """Takes a batch whose boxes are out, and gives its results their deadline."""
        deadline = time.monotonic() + GEOMETRY_TIMEOUT_S
        for result in results:
            result.deadline = deadline
        self._batches.append(Batch(results, time.monotonic))
        self._offered += len(results)
        self._changed.set()

    def wait_until_caught_up(self) -> None:
        """Waits while the late thread is a round of frames behind. Results that a stage holds back do not count."""
        with self._progress:
            self._progress.wait_for(
                lambda: self._stopped or self._offered - self._tried < self._cameras, GEOMETRY_TIMEOUT_S
            )

    def batches(self, next_deadline: Callable[[], float]) -> Iterator[Batch]:
        """Each batch that is announced or put, until `stop`. At the deadline or a `wake`, it gives an empty one."""
        while True:
            deadline = next_deadline()
            self._is_idle = deadline == math.inf
            self._changed.wait(None if self._is_idle else deadline - time.monotonic())
            self._is_idle = False
            self._changed.clear()
            if self._stopped:
                return
            offered = self._offered
            if not self._batches:
                yield Batch([], time.monotonic)
            for _ in range(len(self._batches)):
                yield self._batches.popleft()
            with self._progress:
                self._tried = offered
                self._progress.notify()

    def wake(self) -> None:
        """Has results that are held back tried again."""
        if not self._is_idle:
            self._changed.set()

    def stop(self) -> None:
        """Ends `batches`."""
        self._stopped = True
        self._changed.set()
