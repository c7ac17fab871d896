"""The list of stages, and the small ones among them. A new stage is an entry in `STAGES`."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tkdnn_ros.frame import Pixels
from tkdnn_ros.images.view import sample_pixels
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.pipeline.batch import Batch, Stage, StageContext
from tkdnn_ros.pipeline.crops import Attributes, Embeddings, StillAttributes

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry import Geometry

StageFactory = Callable[[StageContext], Stage | None]
"""Makes a stage for one pipeline, or gives None where the options leave it off."""

FIXES = {
    "dark": "Check the light, the lens cap and the exposure, or lower dark_level.",
    "washed_out": "Check the exposure and whether it faces the sun, or raise bright_level.",
    "covered": "They show one flat shade. Clean the lens, or lower min_contrast.",
    "frozen": "The same pixels come under new stamps. Restart the driver; for a still simulation, set frozen_s to 0.",
    "late": "Their stamps are older than late_ms. Check the driver's queue and the clocks. A bag needs use_sim_time.",
    "future": "Their stamps are ahead of the node's clock, so max_frame_age_ms cannot work. Synchronise the clocks.",
}
"""Each condition that a frame can be in, and what to do about it. Only the live runner knows of the last two."""


class ImageHealth:
    """Tells one camera that cannot see from an empty scene."""

    def __init__(self) -> None:
        self._last = b""
        self._same_since = 0.0
        self.unchanged_s = 0.0
        """For how long the pixels had stayed the same at the last frame."""

    def judge(self, levels: Pixels, seconds: float, options: PipelineOptions) -> str:
        """The condition of a frame with this `sample_pixels` and this stamp, or nothing if it is good."""
        pixels = levels.tobytes()
        if pixels != self._last or seconds < self._same_since:
            self._last = pixels
            self._same_since = seconds
        self.unchanged_s = seconds - self._same_since
        ordered = np.sort(levels, kind="stable").tobytes()  # numpy's own numbers are slow to compare
        few = len(levels) // 100  # a few hot or dead pixels say nothing
        if ordered[-1 - few] < options.dark_level:
            return "dark"
        if ordered[len(levels) // 10] > options.bright_level:
            return "washed_out"
        if ordered[-1 - few] - ordered[few] < options.min_contrast:
            return "covered"
        if options.frozen_s and self.unchanged_s > options.frozen_s:
            return "frozen"
        return ""


class HealthCheck(Stage):
    """Gives each result its image's `condition`."""

    def __init__(self, _: StageContext) -> None:
        self._cameras: dict[str, ImageHealth] = defaultdict(ImageHealth)

    def process(self, batch: Batch) -> None:
        for result in batch.results:
            frame = result.frame
            health = self._cameras[frame.camera.name]
            region = result.config.inference.view.region(*result.size)
            levels = sample_pixels(frame.decoded(), region)
            result.condition = health.judge(levels, frame.seconds, result.config.pipeline)
            result.unchanged_s = health.unchanged_s


class ClassFilter(Stage):
    """Applies `classes`, where the backend has kept the other classes to serve as obstacles."""

    def process(self, batch: Batch) -> None:
        for result in batch.results:
            inference = result.config.inference
            if inference.keeps_all_classes:
                result.all_boxes = result.detections
                listed = result.all_boxes[inference.is_listed[result.all_boxes.class_id]]
                result.detections = listed[: inference.max_detections]


class CameraInfoLookup(Stage):
    """Gives each result the CameraInfo that goes out beside its depth."""

    def __init__(self, geometry: "Geometry") -> None:
        self._geometry = geometry

    def process(self, batch: Batch) -> None:
        for result in batch.results:
            result.camera_info = self._geometry.newest_info(result.frame.camera.name)


def _embeddings(context: StageContext) -> Stage | None:
    return Embeddings(context.detector.reid) if context.detector.reid else None


def _tracking(context: StageContext) -> Stage | None:
    if context.geometry is None or not context.config.is_tracking:
        return None
    from tkdnn_ros.perception.appearance import ReidGallery
    from tkdnn_ros.perception.class_sizes import class_sizes
    from tkdnn_ros.pipeline.tracking import Tracking  # Numba is slow to import

    options = context.config.pipeline
    sizes = class_sizes(options.class_sizes, context.detector.labels)
    gallery = ReidGallery(options.reid_memory_s, context.detector.reid_class_ids) if context.detector.reid else None
    ids = context.ids.tracks
    return Tracking(context.geometry, options.target_frame, ids, options.track_lifetime_s, sizes, gallery)


def _class_filter(context: StageContext) -> Stage | None:
    return ClassFilter() if context.config.locating else None


def _attributes(context: StageContext) -> Stage | None:
    detector = context.detector
    if detector.classifier is None:
        return None
    if context.config.is_tracking:
        return Attributes(detector.classifier, detector.classifier_class_ids)
    return StillAttributes(detector)


def _camera_info(context: StageContext) -> Stage | None:
    if context.geometry is None or context.config.is_tracking:
        return None
    return CameraInfoLookup(context.geometry)


def _locator(context: StageContext) -> Stage | None:
    if context.geometry is None or context.freshness is None:
        return None
    from tkdnn_ros.pipeline.locator import Locator

    config = context.config
    return Locator(context.geometry, context.freshness, config.locating, config.pipeline, context.ids.objects)


def boxes_go_out(_: StageContext) -> None:
    """No stage, but the place in `STAGES` where the boxes are published. Those before it are early, the others late."""


STAGES: list[StageFactory] = [
    HealthCheck,
    _embeddings,
    _tracking,
    _class_filter,
    _attributes,
    _camera_info,
    boxes_go_out,
    _locator,  # it lets go of the pixels, so a stage that needs them comes before it
]
