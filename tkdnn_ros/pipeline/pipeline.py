"""The pipeline: from samples, through the backend and the steps, to results."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tkdnn_ros.backends.interface import Pending, Slot
from tkdnn_ros.backends.overlap import overlapped
from tkdnn_ros.detector import Detector
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.pipeline.outputs import Topic, When, topics_of
from tkdnn_ros.pipeline.sample import Result, Sample
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.pipeline.steps import STEPS, Step

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry.locator import Locator
    from tkdnn_ros.pipeline.geometry.store import Geometry


class Pipeline:
    """Turns the samples of some cameras into results. Take the results in the order of submission.

    Whoever feeds it also feeds its `geometry`, and hands each result to its `locator`, where it has them.
    `resolve` gives a topic's full name, and `ids` the ids of tracks and objects.
    """

    def __init__(
        self,
        detector: Detector,
        cameras: Sequence[Camera],
        settings: Settings | None = None,
        resolve: Callable[[str], str] | None = None,
        ids: Iterator[int] | None = None,
    ) -> None:
        self.detector, self.cameras = detector, list(cameras)
        self.settings = settings = settings or Settings({})
        self.ids = ids or itertools.count(1)
        settings.check(cameras)
        self.geometry: Geometry | None = None
        self.locator: Locator | None = None
        if settings.common.track or settings.locates(cameras):
            self._add_geometry(resolve or settings.resolve)
        self.topics = list(topics_of(cameras, self.locator is not None))
        self._topics: dict[tuple[When, str], list[Topic]] = defaultdict(list)
        for topic in self.topics:
            self._topics[topic.output.when, topic.camera.name if topic.camera else ""].append(topic)
        self.steps = [step for make in STEPS if (step := make(self))]

    def submit(self, samples: Sequence[Sample]) -> "Batch":
        """Starts the samples on the backend, and returns."""
        selection = self.detector.selection
        if self.geometry:  # a weak box may continue a track
            selection = replace(selection, threshold=min(selection.threshold, self._weak_score))
        slots = [Slot(sample.frame(), selection) for sample in samples]
        return Batch(samples, self.detector.submit_slots(slots), self.steps)

    def stream(self, samples: Iterable[Sample], ahead: int = 1) -> Iterator[Result]:
        """Each sample's result, in order, with none dropped. `ahead` batches run while the caller handles results."""
        return overlapped(samples, self.submit, self.detector.options.max_batch, ahead)

    def due(self, when: When, camera: Camera | None = None) -> list[Topic]:
        """The topics that are made at this moment: a camera's, or those that all cameras share."""
        return self._topics[when, camera.name if camera else ""]

    def _add_geometry(self, resolve: Callable[[str], str]) -> None:
        # These are imported here, so that a plain detector does not wait for scipy.
        from tkdnn_ros.perception.tracker import WEAK_SCORE
        from tkdnn_ros.pipeline.geometry.locator import Locator
        from tkdnn_ros.pipeline.geometry.store import Geometry
        from tkdnn_ros.pipeline.geometry.topics import CameraInputs

        settings, cameras, self._weak_score = self.settings, self.cameras, WEAK_SCORE
        self.geometry = Geometry({each.name: CameraInputs.of(each, settings.of(each), resolve) for each in cameras})
        if settings.locates(cameras):
            self.locator = Locator(self.geometry, cameras, settings, self.detector.labels, self.ids)


@dataclass(frozen=True)
class Batch:
    """Samples on their way through the pipeline."""

    samples: Sequence[Sample]
    pending: Pending
    steps: Sequence[Step]

    def ready(self) -> bool:
        """Whether the backend has finished."""
        return self.pending.ready()

    def result(self) -> list[Result]:
        """Waits for the backend, and takes each result through the steps. Call it once."""
        results = list(map(Result, self.samples, self.pending.result()))
        for result in results:
            for step in self.steps:
                step(result)
        return results
