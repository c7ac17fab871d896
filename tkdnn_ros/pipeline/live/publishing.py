"""Sends a live stream's results out, in the order in which their readers need them."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tkdnn_ros.options import NodeOptions
from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.pipeline.live.locating import Locating
from tkdnn_ros.pipeline.live.newest import NewestOnly
from tkdnn_ros.pipeline.live.rate_cap import RateCap
from tkdnn_ros.pipeline.live.tally import Tally
from tkdnn_ros.pipeline.outputs import Topic, When
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Journey, Result, Sample


class Outlet(Protocol):
    """Where results go: the node's publishers."""

    def is_wanted(self, topic: Topic) -> bool:
        """Whether anyone listens."""

    def send(self, topics: Sequence[Topic], subject: object) -> None:
        """Encodes `subject` for each of the topics that is wanted, and publishes it."""


class Publishing:
    """Boxes go first, then timing. Objects and pictures follow on the threads that run its `helpers`.

    `tallies` and `options` have an entry for each camera, by the number in a sample's `origin`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        tallies: Sequence[Tally],
        options: Sequence[NodeOptions],
        outlet: Outlet,
        now_ns: Callable[[], int],
    ) -> None:
        self._due, self._tallies, self._options = pipeline.due, tallies, options
        self._outlet, self._now_ns = outlet, now_ns
        self._spare = [NewestOnly(self._publish_spare) for _ in tallies]
        self._spare_caps = [RateCap() for _ in tallies]
        self.helpers: list[NewestOnly[Any] | Locating] = [*self._spare]
        self.locating: Locating | None = None
        if pipeline.locator and pipeline.geometry:
            self.locating = Locating(pipeline.locator, pipeline.geometry, self._publish_located, self._publish_scene)
            self.helpers.append(self.locating)

    def publish(self, results: Sequence[Result], left_at: float) -> None:
        """Takes the results of a batch that left at this time."""
        journeys = [self._publish_first(result, left_at) for result in results]
        if self.locating:  # or, under overload, objects would grow stale while boxes took the CPU
            self.locating.catch_up()
        to_locate = []
        for result, journey in zip(results, journeys, strict=True):
            camera, boxes, tally = result.sample.camera, result.detections, self._tallies[result.sample.origin]
            result.journey = journey
            tally.count_processed(journey.total_ms, journey.age_ms, len(boxes))
            tally.near_miss = boxes.near_miss or tally.near_miss
            if boxes.non_finite:
                tally.count("non_finite", boxes.non_finite)
            if journey.condition:
                tally.count(journey.condition)
            self._outlet.send(self._due(When.AFTER, camera), result)
            if not self._admits_spare(result.sample):
                result.sample.picture = None  # it holds pinned or GPU memory, and the wait for geometry can be long
            if self.locating and camera.name in self.locating.locator.cameras:
                to_locate.append(result)
            else:
                self._offer_spare(result)
        if self.locating and to_locate:
            self.locating.offer(to_locate)

    def _publish_first(self, result: Result, left_at: float) -> Journey:
        sample, options = result.sample, self._options[result.sample.origin]
        self._outlet.send(self._due(When.FIRST, sample.camera), result)
        total_ms, queue_ms = (time.monotonic() - sample.time) * 1e3, (left_at - sample.time) * 1e3
        age_ms = sample.header.age_ms(self._now_ns())
        stamp_fault = "late" if 0 < options.late_ms < age_ms else "future" if 0 < options.future_ms < -age_ms else ""
        return Journey(
            total_ms, queue_ms, age_ms, self._tallies[sample.origin].dropped, result.blindness or stamp_fault
        )

    def _publish_scene(self, scene: Scene) -> None:
        self._outlet.send(self._due(When.SCENE), scene)

    def _publish_located(self, result: Result) -> None:
        tally = self._tallies[result.sample.origin]
        if result.located:
            self._outlet.send(self._due(When.LOCATED, result.sample.camera), result)
            tally.count("located")
        if result.problem:
            tally.geometry_problem = result.problem
            tally.count("ill_located")
        self._offer_spare(result)

    def _admits_spare(self, sample: Sample) -> bool:
        is_wanted = any(map(self._outlet.is_wanted, self._due(When.SPARE, sample.camera)))
        rate_hz = self._options[sample.origin].annotated_rate_hz
        return is_wanted and self._spare_caps[sample.origin].admits(sample.time, rate_hz)

    def _offer_spare(self, result: Result) -> None:
        if result.sample.picture is not None:
            result.annotated_width = self._options[result.sample.origin].annotated_width
            self._spare[result.sample.origin].offer(result)

    def _publish_spare(self, result: Result) -> None:
        self._outlet.send(self._due(When.SPARE, result.sample.camera), result)
