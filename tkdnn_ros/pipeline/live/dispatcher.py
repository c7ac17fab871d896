"""Carries batches from a `Batcher` through the pipeline, on the thread that owns the GPU."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Condition, Event
from typing import TYPE_CHECKING

from tkdnn_ros.errors import CancelledError
from tkdnn_ros.pipeline.live.batcher import Batcher
from tkdnn_ros.pipeline.sample import Result, Sample

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.pipeline import Batch

_POLL_S = 0.001


@dataclass(frozen=True)
class _Flight:
    frames: list[Sample]
    pending: "Batch"
    left: float
    upload_s: float


class Dispatcher:
    """Starts each batch when it is due, and delivers its results. Any thread may call `offer` and `stop`.

    `is_fresh` has the last word on each frame, `submit` starts a batch, and `deliver` gets its results and the time at
    which it left.
    """

    def __init__(
        self,
        batcher: Batcher[Sample],
        is_fresh: Callable[[Sample], bool],
        submit: Callable[[list[Sample]], "Batch"],
        deliver: Callable[[list[Result], float], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._batcher = batcher
        self._is_fresh = is_fresh
        self._submit = submit
        self._deliver = deliver
        self._clock = clock
        self._changed = Condition()
        self._stopped = False
        self._wakes_at = -math.inf
        self._interlude: Callable[[], None] | None = None
        self._device_s: dict[int, float] = {}
        """How long the device last took, by batch size."""

    def offer(self, camera: int, frame: Sample) -> Sample | None:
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
        """Has `run` do something while no batch is on the device, and waits for that. Batches then have a new size."""
        done = Event()

        def interlude() -> None:
            action()
            self._batcher.max_batch, self._interlude = max_batch, None
            self._device_s.clear()
            done.set()

        with self._changed:
            self._interlude = interlude
            self._changed.notify()
        while not done.wait(_POLL_S * 100):
            if self._stopped:
                raise CancelledError

    def stop(self) -> list[Sample]:
        """Makes `run` deliver what is on the device, and end. Returns the frames that still waited."""
        with self._changed:
            self._stopped = True
            self._changed.notify()
            return self._batcher.clear()

    def run(self) -> None:
        """Starts batches and delivers their results on this thread, until `stop`."""
        while not self._stopped:
            if self._interlude:
                self._interlude()
            flight = self._launch(self._await_batch())
            while flight:
                following = self._launch(self._batch_to_overlap(flight))
                self._land(flight)
                flight = following

    def _await_batch(self) -> list[Sample]:
        with self._changed:
            while not self._stopped and not self._interlude:
                now = self._clock()
                if frames := self._batcher.take(now):
                    self._wakes_at = -math.inf
                    return frames
                self._wakes_at = self._batcher.due()
                self._changed.wait(self._wakes_at - now if self._wakes_at < math.inf else None)
        return []

    def _batch_to_overlap(self, flight: _Flight) -> list[Sample]:
        """The next batch, taken just in time for its upload to end as `flight` does.

        Taken sooner, its frames would age in the device's queue. Taken later, it would hold back the results.
        """
        start = flight.left + self._device_s.get(len(flight.frames), 0.0)
        if start < flight.left + flight.upload_s or self._interlude:
            return []
        while not flight.pending.ready():
            if (wait := start - self._clock()) <= 0:
                with self._changed:
                    return self._batcher.take(self._clock())
            time.sleep(min(wait, _POLL_S))
        return []

    def _launch(self, batch: list[Sample]) -> _Flight | None:
        left = self._clock()
        frames = [frame for frame in batch if self._is_fresh(frame)]
        if not frames:
            return None
        pending = self._submit(frames)
        return _Flight(frames, pending, left, self._clock() - left)

    def _land(self, flight: _Flight) -> None:
        results = flight.pending.result()
        self._deliver(results, flight.left)
        self._device_s[len(results)] = results[0].detections.timing.device_ms / 1e3
