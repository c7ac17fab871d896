"""The stage that places each frame in metres, and gives a scene for each batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.class_sizes import class_sizes
from tkdnn_ros.perception.fusion import CameraFrameInput, Classes, Fusion, warm_up
from tkdnn_ros.perception.measurement import ImageRegion
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.scans import FrameGeometry
from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.geometry.store import Geometry
from tkdnn_ros.pipeline.sample import Result

_STILL_S = 0.25
_STILL_POSE = 0.1  # metres, and about as many radians


class Locator:
    """Fuses the usable frames of the cameras that have `locate` on. One thread calls `place` and `scene`.

    `ids` numbers the objects that take no track's id.
    """

    def __init__(
        self, geometry: Geometry, cameras: Sequence[str], options: PipelineOptions, ids: Iterator[int]
    ) -> None:
        warm_up()
        self.cameras = list(cameras)
        self.freshness = Freshness(cameras)
        self._geometry = geometry
        self._shared = options
        self._options = dict.fromkeys(cameras, options)
        self._fusion = Fusion(cameras, options, ids)
        self._classes: dict[tuple[str, ...], Classes] = {}
        self._waiting: dict[str, Result] = {}
        self._last_changes: dict[str, Floats] = {}
        """Each camera's pose when its image last changed."""

    def prepare(self, labels: tuple[str, ...]) -> None:
        """Reads the sizes of a model's classes, before its results come. Raises `TkdnnError`."""
        self._classes[labels] = Classes(labels, class_sizes(self._shared.class_sizes, labels))

    def update(self, options: Mapping[str, PipelineOptions], enabled: Sequence[str]) -> None:
        """Takes each camera's live options. A camera that is not enabled is not required."""
        self._options = dict(options)
        self.freshness.required = [name for name in self.cameras if options[name].required and name in enabled]

    def place(self, result: Result, may_wait: bool = False) -> bool:
        """Gives the result its `located` boxes, its `problem`, or both.

        With `may_wait`, it returns False while a message that it needs may still come. Ask again with the same result.
        """
        sample = result.sample
        name = sample.camera.name
        if name not in self.cameras:
            return True
        try:
            is_new = self._waiting.pop(name, None) is not result
            if is_new and self.freshness.check_stamp(name, sample.header.stamp_ns, sample.time):
                self._fusion.restart()
            self._place(result, may_wait)
        except GeometryError as error:
            if may_wait and error.is_pending:
                self._waiting[name] = result
                return False
            result.problem = GeometryError(error.cause, str(error))  # its traceback would hold on to the frame
            self.freshness.note_fault(name, result.problem)
        return True

    def scene(self, now: float) -> Scene | None:
        """All that the cameras have found, or None unless each required one has just looked."""
        current = self.freshness.current(now)
        if not current or not set(current).issuperset(self.freshness.required):
            return None
        return self._fusion.scene(self.freshness.stamp_ns, current)

    def _place(self, result: Result, may_wait: bool) -> None:
        sample = result.sample
        name = sample.camera.name
        options = self._options[name]
        has_sensor = options.locate != "ground"
        _refuse_if_blind(result, has_sensor)
        geometry = self._geometry.of_frame(name, sample.header, result.size, options, may_wait)
        if not has_sensor and options.frozen_s:
            self._refuse_if_stuck(result, geometry)
        boxes = result.detections if result.all_boxes is None else result.all_boxes
        left, top, width, height = result.inference_config.view.region(*result.size)
        frame = CameraFrameInput(
            camera=name,
            stamp_ns=sample.header.stamp_ns,
            interval_s=self.freshness.interval_s(name),
            boxes=boxes,
            classes=self._classes[boxes.labels],
            geometry=geometry,
            region=ImageRegion((left, top, left + width, top + height), result.inference_config.mask),
            options=options,
            is_listed=result.inference_config.is_listed,
        )
        located = self._fusion.add(frame)
        self.freshness.note_look(name, sample.header.stamp_ns, sample.time)
        if result.all_boxes is not None:
            located = located.of_rows(
                np.flatnonzero(result.inference_config.is_listed[boxes.class_id])[: len(result.detections)]
            )
        result.located = located
        result.detections = replace(result.detections, object_id=located.object_id, range_m=located.range_m)
        result.problem = _shortfall(result.detections.range_m)

    def _refuse_if_stuck(self, result: Result, geometry: FrameGeometry) -> None:
        """An image that stays the same while its camera moves is frozen, long before `frozen_s` says so."""
        name = result.sample.camera.name
        if not result.unchanged_s or name not in self._last_changes:
            self._last_changes[name] = geometry.pose
        elif result.unchanged_s > _STILL_S and np.abs(geometry.pose - self._last_changes[name]).max() > _STILL_POSE:
            raise GeometryError("frozen", "the picture stays the same while the camera moves. Restart its driver.")


def _refuse_if_blind(result: Result, has_sensor: bool) -> None:
    """A dark room or a blank wall does not stop a depth camera or a lidar. A box makes no frame usable."""
    if result.blindness == "frozen" or (result.blindness and not has_sensor):
        raise GeometryError(result.blindness, f"the picture is {result.blindness.replace('_', ' ')}.")
    if result.detections.non_finite and not has_sensor:
        raise GeometryError("non_finite", "the network gave NaN or infinity, so boxes may be missing. Try fp32.")


def _shortfall(range_m: NDArray[np.float32] | None) -> GeometryError | None:
    """What is amiss with a frame that is usable all the same."""
    if range_m is None or not np.isnan(range_m).any():
        return None
    return GeometryError(
        "unranged",
        "a box has no depth, does not stand on the ground, and is of a class with no known size, so it gives no "
        "object, and its line of sight is an obstacle. Add its class to class_sizes, and check ground_frame.",
    )
