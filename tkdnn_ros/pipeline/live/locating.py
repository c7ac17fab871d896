"""The thread that turns results into objects, off the way of the boxes."""

import time
from collections.abc import Callable
from threading import Condition, Event
from typing import TYPE_CHECKING

from tkdnn_ros.pipeline.geometry.synchroniser import PATIENCE_S, Synchroniser
from tkdnn_ros.pipeline.sample import Result

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry.locator import Locator
    from tkdnn_ros.pipeline.geometry.store import Geometry


class Locating:
    """Places each offered result once its geometry has come, and hands it to `deliver` on the thread of `run`."""

    def __init__(self, locator: "Locator", geometry: "Geometry", deliver: Callable[[Result], None]) -> None:
        self.locator = locator
        """Another model brings another one."""
        self._synchroniser = Synchroniser(
            locator.cameras, lambda result, may_wait: self.locator.place(result, may_wait)
        )
        self._deliver = deliver
        self._changed = Event()
        self._stopped = self._is_idle = False
        self._progress, self._offered, self._tried = Condition(), 0, 0
        geometry.on_message = self._on_message

    def offer(self, result: Result) -> None:
        """Takes a result whose boxes are out."""
        self._synchroniser.offer(result, time.monotonic())
        self._offered += 1
        self._changed.set()

    def catch_up(self) -> None:
        """Waits while this thread is a round of frames behind. Results that wait for their geometry do not count."""
        with self._progress:
            self._progress.wait_for(
                lambda: self._stopped or self._offered - self._tried < len(self.locator.cameras), PATIENCE_S
            )

    def run(self) -> None:
        """Works until `stop`."""
        while not self._stopped:
            offered = self._offered
            for result in self._synchroniser.finished(time.monotonic()):
                self._deliver(result)
            with self._progress:
                self._tried = offered
                self._progress.notify()
            deadline = self._synchroniser.deadline()
            self._is_idle = deadline is None
            self._changed.wait(None if deadline is None else deadline - time.monotonic())
            self._is_idle = False
            self._changed.clear()

    def stop(self) -> None:
        """Makes `run` return."""
        self._stopped = True
        self._changed.set()

    def _on_message(self) -> None:
        if not self._is_idle:
            self._changed.set()
