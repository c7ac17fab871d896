"""Turns each frame's tracked boxes into the one list of objects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.perception.class_sizes import class_sizes
from tkdnn_ros.perception.object_filter import ObjectFilter, Sightings
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.occlusion import hidden_spread
from tkdnn_ros.perception.outlines import outline_points
from tkdnn_ros.perception.ranging import CloudSource, DepthSource, Located, locate
from tkdnn_ros.perception.scans import DepthScan
from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.pipeline.geometry.store import Geometry
from tkdnn_ros.pipeline.geometry.topics import CameraInputs
from tkdnn_ros.pipeline.sample import Result
from tkdnn_ros.pipeline.settings import Settings


class Locator:
    """Ranges the boxes of the cameras that have `locate` on, and filters them into objects. It is for one thread."""

    def __init__(
        self,
        geometry: Geometry,
        cameras: Sequence[Camera],
        settings: Settings,
        labels: tuple[str, ...],
        ids: Iterator[int],
    ) -> None:
        self.cameras = [camera.name for camera in cameras if settings.of(camera).locate != "off"]
        self._geometry, self._options, self._labels = geometry, settings.common, labels
        self._usual_sizes = class_sizes(self._options.class_sizes, labels)
        self._filter = ObjectFilter(self.cameras, labels, ids)
        self._poses: dict[str, Floats] = {}

    def place(self, result: Result, may_wait: bool = False) -> bool:
        """Gives the result its `scene`, its `problem`, or both.

        With `may_wait`, it changes nothing and returns False while a message that it needs may still come.
        """
        name, boxes = result.sample.camera.name, result.detections
        if name not in self.cameras or boxes.labels != self._labels:  # it may come from the model before a reload
            return True
        try:
            if result.blindness and not len(boxes):
                raise GeometryError(result.blindness, f"the picture is {result.blindness.replace('_', ' ')}.")
            self._place(result, may_wait)
        except GeometryError as error:
            if may_wait and error.is_pending:
                return False
            result.problem = GeometryError(error.cause, str(error))  # its traceback would hold on to the frame
            self._filter.set_blind(name, True)
        return True

    def _place(self, result: Result, may_wait: bool) -> None:
        sample, boxes, options = result.sample, result.detections, self._options
        name, stamp_ns = sample.camera.name, sample.header.stamp_ns
        inputs = self._geometry.cameras[name]
        geometry = self._geometry.of_frame(name, sample.header, result.size, options, may_wait)
        camera, pose, scan = geometry.camera, geometry.pose, geometry.scan
        to_camera = np.linalg.inv(pose).astype(float)
        ground = to_camera @ geometry.ground
        source: DepthSource | CloudSource | None = None
        if isinstance(scan, DepthScan):
            source = DepthSource(scan.image, scan.model, to_camera @ scan.pose)
        elif scan:
            source = CloudSource(scan.points, to_camera @ scan.pose)
        usual = self._usual_sizes[boxes.class_id]
        left, top, width, height = result.look.view.region(*result.size)
        located = locate(boxes.xyxy, usual, camera, ground, source, (left, top, left + width, top + height), boxes.mask)
        turn, origin = pose[:3, :3], pose[:3, 3]
        upright = boxes.xyxy[:, [1, 0, 3, 2]] if abs(turn[2, 0]) > abs(turn[2, 1]) else boxes.xyxy
        hidden = hidden_spread(upright, located.position, np.fmax(usual[:, 1], located.size[:, 1]), camera.matrix[0, 0])
        covariance = turn @ located.covariance @ turn.T + hidden
        sightings = Sightings(boxes, located.position @ turn.T + origin, covariance, located.size, origin)
        self._filter.set_blind(name, bool(result.blindness))
        object_id = self._filter.update(name, stamp_ns, sightings)
        range_m = np.linalg.norm(located.position, axis=1).astype(np.float32)
        result.detections = replace(boxes, object_id=object_id, range_m=range_m)
        self._poses = {**self._poses, name: pose}
        objects = self._filter.objects()
        obstacles = outline_points(objects, options.obstacle_horizon_s).astype(np.float32)
        result.scene = Scene(self._filter.stamp_ns, options.target_frame, objects, self._poses, obstacles)
        result.problem = _shortfall(located, inputs)
        if result.blindness and not len(objects):  # an empty list would say that it had looked
            result.scene = None


def _shortfall(located: Located, inputs: CameraInputs) -> GeometryError | None:
    """What is amiss with a frame that did give objects."""
    if np.isnan(located.position).any():
        return GeometryError(
            "unranged",
            "a box has no depth, does not stand on the ground, and is of a class with no known size, so it gives no "
            "object. Add its class to class_sizes, and check ground_frame.",
        )
    if inputs.ranges and len(located.position) and not located.is_measured.any():
        return GeometryError(
            "no_readings",
            f"{inputs.ranges.topic} has no valid reading inside any box, so they are ranged from the ground and their "
            "class's size. Check that the sensor sees them, and that they are within its range.",
        )
    return None
