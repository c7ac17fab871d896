"""The pipeline: from samples, through the backend and the steps, to results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tkdnn_ros.backends.interface import Pending, Slot
from tkdnn_ros.backends.overlap import overlapped
from tkdnn_ros.detector import Detector
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.pipeline.outputs import Topic, When, topics_of
from tkdnn_ros.pipeline.sample import Result, Sample
from tkdnn_ros.pipeline.steps import STEPS, Step


class Pipeline:
    """Turns the samples of some cameras into results. Take the results in the order of submission."""

    def __init__(self, detector: Detector, cameras: Sequence[Camera]) -> None:
        self.detector = detector
        self.cameras = list(cameras)
        self.topics = list(topics_of(cameras))
        self._topics: dict[tuple[When, str], list[Topic]] = defaultdict(list)
        for topic in self.topics:
            self._topics[topic.output.when, topic.camera.name if topic.camera else ""].append(topic)
        self._steps = [step for make in STEPS if (step := make(self))]

    def submit(self, samples: Sequence[Sample]) -> "Batch":
        """Starts the samples on the backend, and returns."""
        selection = self.detector.selection
        slots = [Slot(sample.frame(), selection) for sample in samples]
        return Batch(samples, self.detector.submit_slots(slots), self._steps)

    def stream(self, samples: Iterable[Sample], ahead: int = 1) -> Iterator[Result]:
        """Each sample's result, in order, with none dropped. `ahead` batches run while the caller handles results."""
        return overlapped(samples, self.submit, self.detector.options.max_batch, ahead)

    def due(self, when: When, camera: Camera | None = None) -> list[Topic]:
        """The topics that are made at this moment: a camera's, or those that all cameras share."""
        return self._topics[when, camera.name if camera else ""]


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
        for step in self.steps:
            for result in results:
                step(result)
        return results
