"""The pipeline: from frames, through the backend and the stages, to results. A runner says when each part runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import TYPE_CHECKING

from tkdnn_ros.backends.interface import Pending
from tkdnn_ros.backends.jpeg import JpegDecoder
from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.images.compressed import JpegDecode
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.pipeline.batch import Batch, FrameResult, Ids, Stage, StageContext
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.outputs import OutputTopic, When, gives_metres, topics_of
from tkdnn_ros.pipeline.settings import PipelineConfig
from tkdnn_ros.pipeline.stages import STAGES, StageFactory, boxes_go_out
from tkdnn_ros.pipeline.warm_up import WarmUp

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry import Geometry

_NO_BOXES = Detections.none()


@dataclass(frozen=True)
class PendingResults:
    """Frames that are on the backend."""

    results: list[FrameResult]
    pending: Pending

    def ready(self) -> bool:
        """Whether the backend has finished."""
        return self.pending.ready()

    def result(self) -> list[FrameResult]:
        """Waits for the backend, and gives each frame's result. Call it once."""
        accepted = [result for result in self.results if not result.rejection]
        for result, detections, upload in zip(accepted, self.pending.result(), self.pending.uploads(), strict=True):
            result.detections = detections
            result.upload = upload
        return self.results


class Pipeline:
    """A detector, with the stages and the output topics that a config asks for.

    A runner calls `submit` and `run_early_stages`, publishes the boxes, calls `after_boxes` and `run_late_stages`,
    publishes the objects, and calls `after_objects`. It also feeds the `geometry`, where there is one.
    `ids` numbers the tracks and objects.
    """

    def __init__(self, detector: Detector, config: PipelineConfig, ids: Ids | None = None) -> None:
        self.cameras = [each.camera for each in config.cameras.values()]
        self.freshness = Freshness(config.locating) if config.locating else None
        """With `locate`: which cameras have just looked."""
        self._ids = ids or Ids()
        self._jpeg: JpegDecoder | None = None
        self._swapping = Lock()
        context = StageContext(config, detector, self._ids, _make_geometry(config, detector), self.freshness)
        self._install(context, _prepared_stages(context, {}), None)

    def update(self, config: PipelineConfig) -> None:
        """Takes new values of the live options, for the next batch."""
        self.config = config
        if self.freshness:
            self.freshness.required = config.required

    def prepare_swap(self, detector: Detector, config: PipelineConfig) -> Callable[[], None]:
        """Checks another detector, and returns what puts it in place. Call that while no batch is on the backend.

        Objects go on, and so do tracks if it has the same classes and the same `reid_model`. Another task brings
        other `topics`. It can bring another `geometry`, and so can a second model, which implies tracking.
        """
        keeps_geometry = _needs_of(config, detector) == _needs_of(self.config, self.detector)
        geometry = self.geometry if keeps_geometry else _make_geometry(config, detector)
        is_alike = keeps_geometry and _tracked_by(detector) == _tracked_by(self.detector)
        kept = {
            make: stage
            for make, stage in self._stages.items()
            if stage.outlasts_model or (is_alike and not stage.holds_engine)
        }
        context = StageContext(config, detector, self._ids, geometry, self.freshness)
        stages = _prepared_stages(context, kept)
        jpeg = detector.jpeg_decoder() if self._jpeg else None  # it is slow to open, and it may refuse
        return lambda: self._install(context, stages, jpeg)

    def open_jpeg_decoder(self) -> JpegDecoder:
        """The detector's decoder. Call it at start-up if JPEG may come, or else the first such frame waits for it."""
        with self._swapping:  # or it could ask a detector that a reload has just closed
            self._jpeg = self.detector.jpeg_decoder()
            return self._jpeg

    def jpeg_decoder(self, camera: Camera) -> JpegDecode:
        """What decodes a camera's JPEG, with enough pixels for its crop and its tiles."""

        def decode(data: bytes | memoryview) -> Frame:
            decoder = self._jpeg or self.open_jpeg_decoder()  # it still decodes once its detector is closed
            return decoder(data, self.config.cameras[camera.name].inference)

        return decode

    def submit(self, frames: Sequence[InputFrame], near_misses: Collection[str] = ()) -> PendingResults:
        """Starts frames on the backend, and returns. Take the results in the order of submission.

        For the cameras in `near_misses`, it also finds the best box under the threshold.
        """
        configs = self.config.cameras
        results = []
        requests = []
        for frame in frames:
            name = frame.camera.name
            result = FrameResult(frame, configs[name], _NO_BOXES)
            results.append(result)
            try:
                image = frame.decoded(self.jpeg_decoder(frame.camera))
                result.size = (image.width, image.height)
                requests.append(result.config.inference.request(image, self._floor, name in near_misses))
            except BadFrameError as error:
                result.rejection = BadFrameError(str(error))  # its traceback would hold on to the frames
        return PendingResults(results, self.detector.submit_requests(requests))

    def work_ahead(self) -> float:
        """Gives the early stages some of their thread's idle time. Returns the seconds until they can use more."""
        return min(stage.work_ahead() for stage in self._early_stages)

    def run_early_stages(self, batch: Batch) -> None:
        """Takes a batch through the stages that its boxes wait for."""
        for stage in self._early_stages:
            stage.process(batch)

    def after_boxes(self, batch: Batch) -> None:
        """Lets the early stages finish with a batch whose boxes are out, on the thread that ran them.

        The last one goes first, so that a stage can serve a later one both before its `process` and after its boxes.
        """
        for stage in reversed(self._early_stages):
            stage.after_boxes(batch)
        for result in batch.results:
            result.upload = None

    def run_late_stages(self, batch: Batch) -> None:
        """Takes a batch through the other stages, which may be on another thread. Its results may then be others."""
        for stage in self._late_stages:
            stage.process(batch)

    def after_objects(self, batch: Batch) -> None:
        """Lets the late stages finish with a batch whose objects are out, on the thread that ran them."""
        for stage in self._late_stages:
            stage.after_objects(batch)

    @property
    def has_late_stages(self) -> bool:
        """Whether there is anything to do once the boxes are out."""
        return bool(self._late_stages)

    def deadline(self) -> float:
        """When the late stages must run again for the results that they hold back. Infinity if they hold none."""
        return min((stage.deadline() for stage in self._late_stages), default=math.inf)

    def due(self, when: When, camera: Camera | None = None) -> list[OutputTopic]:
        """The topics that are made at this moment: a camera's, or those that all cameras share."""
        return self._due[when, camera.name if camera else ""]

    def _install(self, context: StageContext, stages: dict[StageFactory, Stage], jpeg: JpegDecoder | None) -> None:
        with self._swapping:
            self._jpeg = jpeg
            self.detector: Detector = context.detector
        self._floor = _weak_score() if context.config.is_tracking else 1.0  # a weak box may continue a track
        self.geometry = context.geometry
        self.update(context.config)
        boundary = STAGES.index(boxes_go_out)
        self._stages = stages
        self._early_stages = [stages[make] for make in STAGES[:boundary] if make in stages]
        self._late_stages = [stages[make] for make in STAGES[boundary:] if make in stages]
        self.topics = list(topics_of(self.cameras, bool(self.config.locating), self.detector.model.head))
        due: dict[tuple[When, str], list[OutputTopic]] = defaultdict(list)
        for topic in self.topics:
            due[topic.output.when, topic.camera.name if topic.camera else ""].append(topic)
        self._due = due


def _prepared_stages(context: StageContext, kept: dict[StageFactory, Stage]) -> dict[StageFactory, Stage]:
    config = context.config
    if config.is_tracking:
        WarmUp(config.camera_options, config.detector).run()
    stages = {}
    for make in STAGES:
        if stage := kept.get(make) or make(context):
            stage.prepare(context.detector)
            stages[make] = stage
    return stages


def _tracked_by(detector: Detector) -> tuple[object, ...]:
    """What two detectors have in common if one's tracks can go on with the other's boxes and embeddings."""
    if detector.reid is None:
        return (detector.labels,)
    reid = detector.reid.model
    return detector.labels, detector.reid_class_ids, reid.network.digest, reid.preprocess


def _needs_of(config: PipelineConfig, detector: Detector) -> tuple[bool, bool]:
    """Whether a pipeline needs geometry for tracks, and whether for depth in metres."""
    return config.is_tracking, gives_metres(detector.model.head)


def _make_geometry(config: PipelineConfig, detector: Detector) -> "Geometry | None":
    """Tracks and objects need all of it. Depth in metres needs only the CameraInfo that goes out beside it."""
    if not any(_needs_of(config, detector)):
        return None
    from tkdnn_ros.pipeline.geometry import Geometry

    topics = {name: camera.geometry for name, camera in config.cameras.items()}
    return Geometry(topics, with_transforms=config.is_tracking)


def _weak_score() -> float:
    from tkdnn_ros.perception.tracker import WEAK_SCORE  # late, so that a plain detector does not wait for Numba

    return WEAK_SCORE
