"""The pipeline: from samples, through the backend and the steps, to results."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.backends.interface import Pending
from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector, overlapped
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.images.compressed import JpegDecode
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.perception.objects import UNKNOWN_NAME
from tkdnn_ros.pipeline.geometry.topics import CameraInputs
from tkdnn_ros.pipeline.outputs import Topic, When, gives_metres, topics_of
from tkdnn_ros.pipeline.sample import Result, Sample
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.pipeline.steps import STEPS, Step

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry.locator import Locator
    from tkdnn_ros.pipeline.geometry.store import Geometry

_NO_BOXES = Detections.none()
_ID_BLOCK = 100_000


class Ids:
    """Numbers that are never given out twice.

    Tracks and objects take blocks in turn, so that neither's ids depend on how far the other's thread has got.
    """

    def __init__(self) -> None:
        self.tracks = _blocks_of_ids(0)
        self.objects = _blocks_of_ids(1)


def _blocks_of_ids(first: int) -> Iterator[int]:
    for block in itertools.count(first, 2):
        yield from range(block * _ID_BLOCK + 1, (block + 1) * _ID_BLOCK + 1)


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
        ids: Ids | None = None,
    ) -> None:
        self.detector, self.cameras = detector, list(cameras)
        self.settings = settings = settings or Settings({})
        """As at the start. `options` has each camera's live values."""
        self.ids = ids or Ids()
        self.locator: Locator | None = None
        inference_configs = inference_configs_of(detector.model, detector.options, cameras, settings)
        self.is_tracking = settings.common.track or settings.locates(cameras)
        self._resolve = resolve or settings.resolve
        self._floor = _weak_score() if self.is_tracking else 1.0  # a weak box may continue a track
        self.geometry = self._make_geometry(detector)
        self.locator = self._make_locator(detector)
        self.update(settings, inference_configs)
        self._choose_topics()
        self._jpeg = detector.jpeg_decoder() if any(camera.compressed for camera in cameras) else None
        self.steps = self._make_steps()

    def update(self, settings: Settings, inference_configs: dict[str, InferenceConfig]) -> None:
        """Takes new values of the live options, for the next batch."""
        self.options = {camera.name: settings.of(camera) for camera in self.cameras}
        self._inference_configs = inference_configs
        if self.locator:
            self.locator.update(self.options, [each.name for each in self.cameras if settings.of_node(each).enabled])

    def prepare_swap(self, detector: Detector, settings: Settings) -> Callable[[], None]:
        """Checks another detector, and returns what puts it in place. Call that while no batch is under way.

        Objects go on, and so do tracks if it has the same classes. Another task brings other `topics`, and can bring
        another `geometry`.
        """
        inference_configs = inference_configs_of(detector.model, detector.options, self.cameras, settings)
        keeps_geometry = gives_metres(detector.model.head) == gives_metres(self.detector.model.head)
        geometry = self.geometry if keeps_geometry else self._make_geometry(detector)
        is_alike = keeps_geometry and detector.labels == self.detector.labels
        if self.locator:
            self.locator.prepare(detector.labels)
        decoder = self._jpeg and detector.jpeg_decoder()

        def swap() -> None:
            self.detector, self.geometry, self._jpeg = detector, geometry, decoder
            self.steps = self.steps if is_alike else self._make_steps()
            self._choose_topics()
            self.update(settings, inference_configs)

        return swap

    def jpeg_decoder(self, camera: Camera) -> JpegDecode:
        """What decodes a camera's JPEG, with enough pixels for its crop and its tiles."""
        return lambda data: (self._jpeg or self.detector.jpeg_decoder())(data, self._inference_configs[camera.name])

    def submit(self, samples: Sequence[Sample]) -> "Batch":
        """Starts the samples on the backend, and returns."""
        results, requests = [Result(each, _NO_BOXES, self._inference_configs[each.camera.name]) for each in samples], []
        for result in results:
            try:
                frame = result.sample.frame(self.jpeg_decoder(result.sample.camera))
                result.size = (frame.width, frame.height)
                requests.append(result.inference_config.request(frame, self._floor, result.sample.wants_near_miss))
            except BadFrameError as error:
                result.rejection = BadFrameError(str(error))  # its traceback would hold on to the frames
        return Batch(results, self.detector.submit_requests(requests), self.steps)

    def stream(self, samples: Iterable[Sample], ahead: int = 1) -> Iterator[Result]:
        """Each sample's result, in order, with none dropped. `ahead` batches run while the caller handles results."""
        return overlapped(samples, self.submit, self.detector.options.max_batch, ahead)

    def due(self, when: When, camera: Camera | None = None) -> list[Topic]:
        """The topics that are made at this moment: a camera's, or those that all cameras share."""
        return self._topics[when, camera.name if camera else ""]

    def _make_steps(self) -> list[Step]:
        return [step for make in STEPS if (step := make(self))]

    def _choose_topics(self) -> None:
        self.topics = list(topics_of(self.cameras, self.locator is not None, self.detector.model.head))
        due: dict[tuple[When, str], list[Topic]] = defaultdict(list)
        for topic in self.topics:
            due[topic.output.when, topic.camera.name if topic.camera else ""].append(topic)
        self._topics = due

    def _make_geometry(self, detector: Detector) -> "Geometry | None":
        """Tracks and objects need all of it. Depth in metres needs only the CameraInfo that goes out beside it."""
        if not (self.is_tracking or gives_metres(detector.model.head)):
            return None
        from tkdnn_ros.pipeline.geometry.store import Geometry

        inputs = {each.name: CameraInputs.of(each, self.settings.of(each), self._resolve) for each in self.cameras}
        return Geometry(inputs, with_transforms=self.is_tracking)

    def _make_locator(self, detector: Detector) -> "Locator | None":
        if not (self.geometry and self.settings.locates(self.cameras)):
            return None
        from tkdnn_ros.pipeline.geometry.locator import Locator

        names = [camera.name for camera in self.cameras if self.settings.of(camera).locate != "off"]
        locator = Locator(self.geometry, names, self.settings.common, self.ids.objects)
        locator.prepare(detector.labels)
        return locator


def _weak_score() -> float:
    from tkdnn_ros.perception.tracker import WEAK_SCORE  # late, so that a plain detector does not wait for scipy

    return WEAK_SCORE


def inference_configs_of(
    model: Model, options: Options, cameras: Sequence[Camera], settings: Settings
) -> dict[str, InferenceConfig]:
    """Each camera's `InferenceConfig`, by its name. It refuses settings that cannot work."""
    settings.check(cameras)
    if model.head.is_dense and (settings.common.track or settings.locates(cameras)):
        raise TkdnnError(
            f"{model.name} is a {model.head.task} model, which finds no objects to track or locate. "
            "Leave track and locate out, or run a detector in a second node."
        )
    shared, inference_configs = InferenceConfig(model, options), {}
    for camera in cameras:
        try:
            own = settings.applied(options, camera)
            locate = settings.of(camera).locate
            if UNKNOWN_NAME in own.classes and UNKNOWN_NAME not in model.labels and not settings.locates(cameras):
                raise TkdnnError("classes: only objects can be unknown. Set locate to depth or cloud, or leave it out.")
            # With no sensor, a box is all that tells of an obstacle, so `classes` must not drop it before that.
            needs_all = locate == "ground" and settings.common.obstacle_source == "all"
            inference_configs[camera.name] = (
                shared if own is options and not needs_all else InferenceConfig(model, own, needs_all)
            )
        except TkdnnError as error:
            raise TkdnnError(f"camera {camera.name}: {error}") from error
    return inference_configs


@dataclass(frozen=True)
class Batch:
    """Samples on their way through the pipeline."""

    results: list[Result]
    pending: Pending
    steps: Sequence[Step]

    def ready(self) -> bool:
        """Whether the backend has finished."""
        return self.pending.ready()

    def result(self) -> list[Result]:
        """Waits for the backend, and takes each result through the steps. Call it once."""
        fitting = [result for result in self.results if not result.rejection]
        for result, detections in zip(fitting, self.pending.result(), strict=True):
            result.detections = detections
            for step in self.steps:
                step(result)
        return self.results
