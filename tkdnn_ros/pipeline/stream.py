"""`StreamTracker`: the node's tracks and attributes, from Python."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tkdnn_ros.crop_model import ImageLike, as_frame
from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector, check_is_list
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.frame import DeviceFrame
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.batch import Batch
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import PipelineConfig, Settings

_OPTIONS = ("track_lifetime_s", "reid_memory_s")


class StreamTracker:
    """Detects and tracks in the frames of one or more cameras, and gives what the node would publish for them.

    With the detector's `reid_model`, an id comes back with its object, in any of the cameras. With its `classifier`,
    each track gets a steady `attribute`.

    Args:
        detector: An open detector, which the caller closes. Its live options may change between frames.
        cameras: How many cameras there are.
        **options: `track_lifetime_s` and `reid_memory_s`, as for the node.

    Raises:
        TkdnnError: If an option is wrong, or the model has no boxes.

    Example:
        with Detector("yolox_s", reid_model="osnet.yaml") as detector:
            tracker = StreamTracker(detector)
            for each in read_frames(["street.mp4"]):
                (found,) = tracker.update([each.frame], each.time)
                print(found.track_id)
    """

    def __init__(self, detector: Detector, cameras: int = 1, **options: Any) -> None:
        for name in options:
            if name not in _OPTIONS:
                raise TkdnnError(f"a StreamTracker has no option {name!r}. {suggest(name, _OPTIONS)}")
        if not isinstance(cameras, int) or cameras < 1:
            raise TkdnnError(f"cameras cannot be {cameras!r}: give their number, 1 or more.")
        self._detector = detector
        self._cameras = [Camera(f"/camera{number}/image", f"camera{number}") for number in range(cameras)]
        self._settings = Settings({**options, "track": True})
        self._pipeline = Pipeline(detector, self._config())

    def update(self, images: Sequence[ImageLike | None], stamp: float) -> list[Detections]:
        """Takes the cameras' next frames, and waits for their results.

        Args:
            images: One for each camera, in any form that `Detector.detect` takes, or None where a camera has none.
            stamp: When they were taken, in seconds.

        Returns:
            A `Detections` with `track_id` for each camera, which is empty for None.

        Raises:
            BadFrameError: If an image cannot be read, or the detector's `crop` or `ignore` does not fit it.

        Example:
            front, rear = StreamTracker(detector, cameras=2).update([front_bgr, rear_bgr], 0.0)
        """
        frames = self._frames(images, stamp)
        pipeline = self._pipeline
        if pipeline.config.detector is not self._detector.options:
            pipeline.update(self._config())
        results = pipeline.submit(frames).result()
        for result in results:
            if result.rejection:
                raise result.rejection
        batch = Batch(results, lambda: stamp)
        pipeline.run_early_stages(batch)
        pipeline.after_boxes(batch)
        if any(isinstance(frame.image, DeviceFrame) for frame in frames):  # crops read it where it lies
            for model in self._detector.second_models.values():
                model.backend.wait()
        found = {result.frame.camera: result.detections for result in results}
        return [found[camera] if camera in found else self._no_boxes() for camera in self._cameras]

    def _no_boxes(self) -> Detections:
        attribute = np.empty(0, object) if self._detector.classifier else None
        return Detections.none(self._detector.labels).with_columns(track_id=np.empty(0, np.int64), attribute=attribute)

    def _config(self) -> PipelineConfig:
        return self._settings.resolve(self._detector.model, self._detector.options, self._cameras)

    def _frames(self, images: Sequence[ImageLike | None], stamp: float) -> list[InputFrame]:
        check_is_list(images, "update")
        if len(images) != len(self._cameras):
            raise TkdnnError(f"update got {len(images)} images for {len(self._cameras)} cameras. Give one for each.")
        if not math.isfinite(stamp):
            raise TkdnnError(f"stamp is {stamp}. Give the time of the images in seconds.")
        header = Header.at(round(stamp * 1e9))
        pairs = zip(self._cameras, images, strict=True)
        return [InputFrame(camera, header, as_frame(image), stamp) for camera, image in pairs if image is not None]
