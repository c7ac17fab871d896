"""Schedules live frames: which are taken, which form a batch, and when it leaves. Times are monotonic seconds."""

import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from threading import Condition, Event
from typing import Generic, TypeVar

from tkdnn_ros.errors import CancelledError
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.pipeline.batch import FrameResult
from tkdnn_ros.pipeline.pipeline import PendingResults

T = TypeVar("T")

LIVE_S = 1.0
"""A camera that has been silent for this long is not waited for."""

# A camera's next frame is taken to come no sooner than this share of its shortest recent gap.
_EARLIEST_SHARE = 0.8
_GAPS_KEPT = 8

_POLL_S = 0.001

_TOGETHER_S = 0.008


@dataclass
class _Arrivals:
    last: float = -math.inf
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_GAPS_KEPT))
    earliest_next: float = -math.inf

    def add(self, now: float) -> None:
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
        self._arrivals = [_Arrivals() for _ in range(cameras)]
        # Who has gone longest without a place in a batch. By arrival, the same cameras would win each time.
        self._turns = list(range(cameras))
        # Since when each camera waits, longest first. A newer frame inherits that, or it would put off the deadline.
        self._waiting: dict[int, tuple[float, T]] = {}

    def offer(self, camera: int, frame: T, now: float) -> T | None:
        """Takes a camera's frame. Returns the camera's older frame, if this one takes its place."""
        self._arrivals[camera].add(now)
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
            arrivals.last + LIVE_S
            for camera, arrivals in enumerate(self._arrivals)
            if camera not in self._waiting and arrivals.earliest_next <= deadline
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


Submit = Callable[[list[InputFrame]], PendingResults | None]
"""Starts a batch, or gives None if no frame of it is worth that any more."""


@dataclass(frozen=True)
class _Flight:
    """A batch on the device."""

    pending: PendingResults
    left: float
    upload_s: float


class Dispatcher:
    """Starts each batch when it is due. The GPU thread takes the `batches`, and any may call the other methods."""

    def __init__(self, batcher: Batcher[InputFrame], clock: Callable[[], float] = time.monotonic) -> None:
        self._batcher = batcher
        self._clock = clock
        self._changed = Condition()
        self._stopped = False
        self._wakes_at = -math.inf
        self._interlude: Callable[[], None] | None = None
        self._device_s: dict[int, float] = {}
        """How long the device last took, by batch size."""

    def offer(self, camera: int, frame: InputFrame) -> InputFrame | None:
        """Takes a camera's frame for the next batch.

        Returns the frame that will not be processed: the camera's older one, or this one after `stop`.
        """
        with self._changed:
            if self._stopped:
                return frame
            replaced = self._batcher.offer(camera, frame, self._clock())
            if self._batcher.due() < self._wakes_at:  # a needless wake would take the GIL from the caller
                self._changed.notify()
        return replaced

    def set_timeout(self, timeout_s: float) -> None:
        """Changes how long a batch may wait for more frames."""
        with self._changed:
            self._batcher.timeout_s = timeout_s
            self._changed.notify()

    def between_batches(self, action: Callable[[], None], max_batch: int) -> None:
        """Has the GPU thread act while no batch is on the device, and waits for that. Batches then have a new size."""
        done = Event()

        def interlude() -> None:
            action()
            self._batcher.max_batch = max_batch
            self._interlude = None
            self._device_s.clear()
            done.set()

        with self._changed:
            self._interlude = interlude
            self._changed.notify()
        while not done.wait(_POLL_S * 100):
            if self._stopped:
                raise CancelledError

    def stop(self) -> list[InputFrame]:
        """Makes `batches` give what is on the device, and end. Returns the frames that still waited."""
        with self._changed:
            self._stopped = True
            self._changed.notify()
            return self._batcher.clear()

    def batches(
        self, submit: Submit, work_ahead: Callable[[], float] = lambda: math.inf
    ) -> Iterator[tuple[list[FrameResult], float]]:
        """Each batch's results, and the time at which it left, until `stop`.

        While no batch is due, it calls `work_ahead`, which returns how long to pause before the next call.
        """
        while not self._stopped:
            if self._interlude:
                self._interlude()
            flight = self._launch(self._await_batch(work_ahead), submit)
            while flight:
                following = self._launch(self._batch_to_overlap(flight), submit)
                yield self._land(flight), flight.left
                flight = following

    def _await_batch(self, work_ahead: Callable[[], float]) -> list[InputFrame]:
        resumes_at = -math.inf
        while True:
            with self._changed:
                if self._stopped or self._interlude:
                    return []
                now = self._clock()
                if frames := self._batcher.take(now):
                    self._wakes_at = -math.inf
                    return frames
                if now < resumes_at:
                    self._wakes_at = min(self._batcher.due(), resumes_at)
                    self._changed.wait(self._wakes_at - now if self._wakes_at < math.inf else None)
                    continue
            resumes_at = now + work_ahead()

    def _batch_to_overlap(self, flight: _Flight) -> list[InputFrame]:
        """The next batch, taken just in time for its upload to end as `flight` does.

        Taken sooner, its frames would age in the device's queue. Taken later, it would hold back the results.
        """
        start = flight.left + self._device_s.get(len(flight.pending.results), 0.0)
        if start < flight.left + flight.upload_s or self._interlude:
            return []
        while not flight.pending.ready():
            if (wait := start - self._clock()) <= 0:
                with self._changed:
                    return self._batcher.take(self._clock())
            time.sleep(min(wait, _POLL_S))
        return []

    def _launch(self, frames: list[InputFrame], submit: Submit) -> _Flight | None:
        left = self._clock()
        pending = submit(frames) if frames else None
        if pending is None:
            return None
        return _Flight(pending, left, self._clock() - left)

    def _land(self, flight: _Flight) -> list[FrameResult]:
        results = flight.pending.result()
        self._device_s[len(results)] = results[0].detections.timing.device_ms / 1e3
        return results


class RateCap:
    """Thins one stream. Frames may come half a period early, so that jitter costs none."""

    def __init__(self) -> None:
        self._booked = -math.inf

    def admits(self, now: float, rate_hz: float) -> bool:
        """Whether a frame that comes now is taken. A rate of 0 admits all."""
        if not rate_hz:
            return True
        period = 1 / rate_hz
        booked = min(self._booked, now + period / 2)  # the last frame's slot may date from a lower rate
        if now < booked + period / 2:
            self._booked = booked
            return False
        self._booked = max(booked + period, now)
        return True


class SharedRateCap:
    """Thins several cameras in step, so that those that are triggered together keep the same instants.

    Frames that come, or are stamped, at nearly the same time form a burst, and only a burst's first frame can start a
    new round. Each camera gets a frame for each round.
    """

    def __init__(self) -> None:
        self._rounds = RateCap()
        self._round = 0
        self._burst: set[Hashable] = set()
        self._last = (-math.inf, 0.0)
        self._cameras: dict[Hashable, tuple[int, float]] = {}
        """The last round in which each had a frame, and when it was last heard."""

    def admits(self, camera: Hashable, now: float, stamp: float, rate_hz: float) -> bool:
        """Whether this camera's frame is taken. A stamp of 0 says nothing, and a rate of 0 admits all."""
        if not rate_hz:
            return True
        is_together = now - self._last[0] < _TOGETHER_S or (stamp and abs(stamp - self._last[1]) < _TOGETHER_S)
        if camera in self._burst or not is_together:
            self._burst.clear()
            self._round += self._rounds.admits(now, rate_hz)
        self._burst.add(camera)
        self._last = now, stamp
        served, heard_at = self._cameras.get(camera, (0, -math.inf))
        # A camera that runs at just the cap has two frames in some rounds, by jitter, and may borrow from the next.
        is_admitted = served < self._round + (now - heard_at > 0.75 / rate_hz)
        self._cameras[camera] = max(self._round, served + 1) if is_admitted else served, now
        return is_admitted
