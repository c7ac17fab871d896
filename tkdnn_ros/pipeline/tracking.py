"""The stage that gives each box its track's id."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.perception.appearance import ReidGallery
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.class_sizes import class_sizes
from tkdnn_ros.perception.track_filter import Floats, Travel
from tkdnn_ros.perception.tracker import LIFETIME_S, Tracker
from tkdnn_ros.pipeline.batch import Batch, FrameResult, Stage
from tkdnn_ros.pipeline.geometry import Geometry

# Boxes do not wait for the transform that follows their frame. The turn of a moment earlier is the next best.
_LAGS_NS = (0, 50_000_000)
_SUDDEN_SPEED = 1.0
_MOST_ACCELERATION = 10.0
"""A change of velocity past these, in metres and seconds, is a jump of the robot's pose unless it lasts."""
_UPRIGHT = 0.7
"""The cosine of the greatest tilt or roll at which a box's height still shows its object's."""
_PLACE = np.outer((1.0, 1.0, 1.0, 0.0), (0.0, 0.0, 0.0, 1.0))
"""Picks the translation out of a pose."""


class _Pose(NamedTuple):
    """Where a camera was, `lag_ns` before the frame at `stamp`."""

    stamp: float
    lag_ns: int
    matrix: Floats


class _Odometry:
    """One camera's motion from frame to frame."""

    def __init__(self) -> None:
        self._last: _Pose | None = None
        self._measured: list[float] | None = None
        self._trusted: list[float] | None = None

    def poses(
        self, pose_at: Callable[[int], Floats], frame: InputFrame, stamp_before: float
    ) -> tuple[Floats, Floats] | None:
        """Its poses at `stamp_before` and at a frame, if the transforms tell. Mostly, one lookup does."""
        last = self._last
        for lag_ns in _LAGS_NS:
            with suppress(GeometryError):
                now = pose_at(frame.header.stamp_ns - lag_ns)
                self._last = _Pose(frame.seconds, lag_ns, now)
                if last and last.stamp == stamp_before and last.lag_ns == lag_ns:
                    return last.matrix, now
                return pose_at(round(stamp_before * 1e9) - lag_ns), now
        return None

    def without_jump(self, metres: Floats, seconds: float) -> Floats:
        """A measured change of place, or else the one that the last velocity gives."""
        velocity = [each / seconds for each in metres.tolist()]
        limit = _SUDDEN_SPEED + _MOST_ACCELERATION * seconds
        measured = self._measured or velocity
        self._measured = velocity
        if self._trusted and min(math.dist(velocity, measured), math.dist(velocity, self._trusted)) > limit:
            return np.array(self._trusted) * seconds
        self._trusted = velocity
        return metres


class Tracking(Stage):
    """A tracker for each camera. Where the geometry is at hand, it takes the camera's own motion out.

    `sizes` has each class's length, width and height, as from `class_sizes`. Without it, the shipped ones are used.
    With a `gallery`, each result gets an `embedding_request` for another stage to answer.
    """

    def __init__(
        self,
        geometry: Geometry,
        fixed_frame: str,
        ids: Iterator[int],
        lifetime_s: float = LIFETIME_S,
        sizes: Floats | None = None,
        gallery: ReidGallery | None = None,
    ) -> None:
        self._geometry = geometry
        self._fixed_frame = fixed_frame
        self._heights_m = None if sizes is None else sizes[:, 2]
        self._trackers = {name: Tracker(ids=ids, lifetime_s=lifetime_s, gallery=gallery) for name in geometry.cameras}
        self._odometries = {name: _Odometry() for name in geometry.cameras}

    def process(self, batch: Batch) -> None:
        for result in batch.results:
            self._track(result)

    def after_boxes(self, batch: Batch) -> None:
        newest = {result.frame.camera.name: result for result in batch.results}
        for name, result in newest.items():
            result.embedding_request = self._trackers[name].embedding_request()

    def _track(self, result: FrameResult) -> None:
        """Replaces the result's boxes, which include weak ones, with the tracked ones."""
        tracker = self._trackers[result.frame.camera.name]
        stamp = result.frame.seconds
        warp, travel = self._motion(result, tracker.stamp_before(stamp))
        tracker.threshold = result.config.inference.thresholds.take(result.detections.class_id)
        result.detections = tracker.update(result.detections, stamp, warp, travel)

    def _motion(self, result: FrameResult, stamp_before: float | None) -> tuple[Floats | None, Travel | None]:
        """How the camera has turned and travelled since the frame at `stamp_before`, as far as the geometry tells."""
        frame = result.frame
        if stamp_before is None or not frame.header.stamp_ns:
            return None, None
        inputs = self._geometry.cameras[frame.camera.name]
        try:
            camera = self._geometry.camera(inputs.info, *result.size, inputs.is_rectified)
        except GeometryError:
            return None, None
        odometry = self._odometries[frame.camera.name]
        frame_id = camera.frame_id or frame.header.frame_id
        pose_at = partial(self._geometry.optical_transform, self._fixed_frame, frame_id)
        poses = odometry.poses(pose_at, frame, stamp_before)
        if poses is None:
            return None, None
        before, now = poses
        to_pixels, from_pixels, to_parallax = _projections(camera)
        motion = now.T @ (before - now * _PLACE)  # its first three rows take points from that optical frame to this
        warp = to_pixels @ motion @ from_pixels
        seconds = frame.seconds - stamp_before
        if seconds <= 0 or abs(now.item(2, 1)) < _UPRIGHT:
            return warp, None
        metres = odometry.without_jump(motion[:3, 3], seconds)
        if self._heights_m is None:
            self._heights_m = class_sizes(None, result.detections.labels)[:, 2]
        return warp, Travel(to_parallax @ metres, self._heights_m)


@lru_cache(maxsize=128)
def _projections(camera: CameraModel) -> tuple[Floats, Floats, Floats]:
    """The matrix from directions in the optical frame to pixels, its inverse, and that from metres to a parallax.

    The first two are padded to fit a pose, since a slice costs as much as a product.
    """
    to_pixels = camera.matrix @ camera.rotation
    return to_pixels @ np.eye(3, 4), np.eye(4, 3) @ np.linalg.inv(to_pixels), to_pixels / camera.matrix[1, 1]
