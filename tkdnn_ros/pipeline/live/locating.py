"""The thread that turns results into objects, off the way of the boxes."""

import math
import time
from collections.abc import Callable, Sequence
from threading import Condition, Event
from typing import TYPE_CHECKING

from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.pipeline.geometry.synchroniser import PATIENCE_S, Synchroniser
from tkdnn_ros.pipeline.sample import Result

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry.locator import Locator
    from tkdnn_ros.pipeline.geometry.store import Geometry


class Locating:
    """Places each offered result once its geometry has come, on the thread of `run`.

    `deliver` gets each result, and `publish` a scene for each batch.
    """

    def __init__(
        self,
        locator: "Locator",
        geometry: "Geometry",
        deliver: Callable[[Result], None],
        publish: Callable[[Scene], None],
    ) -> None:
        self.locator = locator
        self._synchroniser = Synchroniser(locator.cameras, locator.place)
        self._deliver = deliver
        self._publish = publish
        self._unpublished = math.inf
        """The deadline of the oldest batch that has a usable frame and no scene yet."""
        self._changed = Event()
        self._stopped = self._is_idle = False
        self._progress, self._offered, self._tried = Condition(), 0, 0
        geometry.on_message = self._on_message

    def offer(self, results: Sequence[Result]) -> None:
        """Takes the results of a batch, whose boxes are out."""
        self._synchroniser.offer(results, time.monotonic())
        self._offered += len(results)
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
            self._place_what_is_ready()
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

    def _place_what_is_ready(self) -> None:
        finished = list(self._synchroniser.finished(time.monotonic()))
        self._unpublished = min([self._unpublished, *(deadline for deadline, result in finished if result.located)])
        # A batch's scene waits for its required cameras, and for no other.
        awaited = self._synchroniser.deadline(self.locator.freshness.required)
        if self._unpublished < (math.inf if awaited is None else awaited):
            self._unpublished = math.inf
            if scene := self.locator.scene(time.monotonic()):
                self._publish(scene)
        for _, result in finished:
            self._deliver(result)

    def _on_message(self) -> None:
        if not self._is_idle:
            self._changed.set()
