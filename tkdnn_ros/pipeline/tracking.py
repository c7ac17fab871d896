"""The stage that gives each box its track's id."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.tracker import LIFETIME_S, Floats, Tracker, warm_up
from tkdnn_ros.pipeline.geometry.store import Geometry
from tkdnn_ros.pipeline.sample import Result

# Boxes do not wait for the transform that follows their frame. The turn of a moment earlier is the next best.
_LAGS_NS = (0, 50_000_000)


class _Pose(NamedTuple):
    """Where a camera was, `lag_ns` before the frame at `stamp`."""

    stamp: float
    lag_ns: int
    matrix: Floats


class Tracking:
    """A tracker for each camera. Where the geometry is at hand, it takes the camera's rotation out."""

    def __init__(
        self, geometry: Geometry, fixed_frame: str, ids: Iterator[int], lifetime_s: float = LIFETIME_S
    ) -> None:
        self._geometry = geometry
        self._fixed_frame = fixed_frame
        self._trackers = {name: Tracker(ids=ids, lifetime_s=lifetime_s) for name in geometry.cameras}
        self._last_poses: dict[str, _Pose] = {}
        warm_up()

    def track(self, result: Result) -> None:
        """Replaces the result's boxes, which include weak ones, with the tracked ones."""
        tracker = self._trackers[result.sample.camera.name]
        stamp = result.sample.seconds
        warp = self._warp(result, tracker.stamp_before(stamp))
        tracker.threshold = result.inference_config.thresholds[result.detections.class_id]
        result.detections = tracker.update(result.detections, stamp, warp)

    def _warp(self, result: Result, stamp_before: float | None) -> Floats | None:
        """The homography from the pixels of the frame at `stamp_before` to this one's, if the geometry tells."""
        sample = result.sample
        if stamp_before is None or not sample.header.stamp_ns:
            return None
        name = sample.camera.name
        inputs = self._geometry.cameras[name]
        try:
            camera = self._geometry.camera(inputs.info, *result.size, inputs.is_rectified)
        except GeometryError:
            return None
        pose_at = partial(
            self._geometry.optical_transform, self._fixed_frame, camera.frame_id or sample.header.frame_id
        )
        last = self._last_poses.get(name)
        for lag_ns in _LAGS_NS:
            with suppress(GeometryError):
                now = pose_at(sample.header.stamp_ns - lag_ns)
                self._last_poses[name] = _Pose(sample.seconds, lag_ns, now)
                if last and last.stamp == stamp_before and last.lag_ns == lag_ns:
                    before = last.matrix
                else:
                    before = pose_at(round(stamp_before * 1e9) - lag_ns)
                to_pixels, from_pixels = _projections(camera)
                return to_pixels @ now[:3, :3].T @ before[:3, :3] @ from_pixels
        return None


@lru_cache(maxsize=128)
def _projections(camera: CameraModel) -> tuple[Floats, Floats]:
    """The matrix from directions in the optical frame to pixels, and its inverse."""
    to_pixels = camera.matrix @ camera.rotation
    return to_pixels, np.linalg.inv(to_pixels).astype(np.float64)
