"""The step that gives each box its track's id."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.tracker import Tracker
from tkdnn_ros.pipeline.geometry.store import Geometry
from tkdnn_ros.pipeline.geometry.topics import is_rectified
from tkdnn_ros.pipeline.sample import Result, Sample

# Boxes do not wait for the transform that follows their frame. The turn of a moment earlier is the next best.
_LAGS_NS = (0, 50_000_000)


class Tracking:
    """A tracker for each camera. Where the geometry is at hand, it takes the camera's rotation out."""

    def __init__(self, geometry: Geometry, fixed_frame: str, ids: Iterator[int]) -> None:
        self._geometry, self._fixed_frame = geometry, fixed_frame
        self._trackers = {name: Tracker(ids=ids) for name in geometry.cameras}
        self._last_stamps_ns: dict[str, int] = {}

    def track(self, result: Result) -> None:
        """Replaces the result's boxes, which include weak ones, with the tracked ones."""
        sample = result.sample
        name, stamp_ns = sample.camera.name, sample.header.stamp_ns
        warp = self._warp(sample, self._last_stamps_ns.get(name, stamp_ns))
        self._last_stamps_ns[name] = stamp_ns
        tracker = self._trackers[name]
        tracker.threshold = result.look.thresholds[result.detections.class_id]
        result.detections = tracker.update(result.detections, sample.seconds, warp)

    def _warp(self, sample: Sample, last_ns: int) -> Floats | None:
        """The homography that takes the last frame's pixels to this one's."""
        frame, info = sample.frame(), self._geometry.cameras[sample.camera.name].info
        for lag_ns in _LAGS_NS:
            with suppress(GeometryError):
                camera = self._geometry.camera(info, frame.width, frame.height, is_rectified(sample.camera.topic))
                now, before = (
                    self._geometry.transform(self._fixed_frame, camera.frame_id or sample.header.frame_id, at - lag_ns)
                    for at in (sample.header.stamp_ns, last_ns)
                )
                return camera.matrix @ now[:3, :3].T @ before[:3, :3] @ np.linalg.inv(camera.matrix)
        return None
