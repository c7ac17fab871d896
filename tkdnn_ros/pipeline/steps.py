"""The steps that each frame's result takes after the backend. A new step is an entry in `STEPS`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tkdnn_ros.images.view import sample_pixels
from tkdnn_ros.pipeline.blindness import Blindness
from tkdnn_ros.pipeline.sample import Result

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.pipeline import Pipeline

Step = Callable[[Result], object]
"""Changes one result. It sees the results in the order of their submission, on one thread."""


def _tracking(pipeline: "Pipeline") -> Step | None:
    if pipeline.geometry is None or not pipeline.is_tracking:
        return None
    from tkdnn_ros.pipeline.tracking import Tracking  # scipy is slow to import

    options = pipeline.settings.common
    return Tracking(pipeline.geometry, options.target_frame, pipeline.ids.tracks, options.track_lifetime_s).track


def _classes(pipeline: "Pipeline") -> Step | None:
    def sort_out(result: Result) -> None:
        if result.inference_config.keeps_all_classes:
            boxes = result.all_boxes = result.detections
            result.detections = boxes[result.inference_config.is_listed[boxes.class_id]][
                : result.inference_config.max_detections
            ]

    return sort_out if pipeline.locator else None


def _blindness(pipeline: "Pipeline") -> Step:
    judges = {camera.name: Blindness() for camera in pipeline.cameras}

    def judge(result: Result) -> None:
        sample, name = result.sample, result.sample.camera.name
        levels = sample_pixels(sample.frame(), result.inference_config.view.region(*result.size))
        result.blindness = judges[name].judge(levels, sample.seconds, pipeline.options[name])
        result.unchanged_s = judges[name].unchanged_s

    return judge


def _calibration(pipeline: "Pipeline") -> Step | None:
    geometry = pipeline.geometry
    if geometry is None or pipeline.is_tracking:
        return None

    def attach(result: Result) -> None:
        result.camera_info = geometry.newest_info(result.sample.camera.name)
        result.is_rectified = geometry.cameras[result.sample.camera.name].is_rectified

    return attach


STEPS: list[Callable[["Pipeline"], Step | None]] = [_blindness, _tracking, _classes, _calibration]
"""Each makes its step for one pipeline, or None where the options leave it off."""
