"""The stage that places each frame in metres, and gives a scene for each batch."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import BadFrameError, GeometryError
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.messages.cameras import GEOMETRY_TIMEOUT_S
from tkdnn_ros.messages.results import Header
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.class_sizes import class_sizes
from tkdnn_ros.perception.frame_view import FrameView, ImageRegion
from tkdnn_ros.perception.fusion import CameraFrameInput, Classes, Fusion, look
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.scans import FrameGeometry
from tkdnn_ros.pipeline.batch import Batch, FrameResult, Stage
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.geometry import Geometry
from tkdnn_ros.pipeline.settings import CameraConfig
from tkdnn_ros.system.processes import named_threads

_MAX_WAITING = 16
_MAX_COMING = 6
_MOST_DROPPED = 0.15  # of the frames. Beyond that, the CPU has no time to waste on those that may be dropped
_SMOOTHING = 0.05

_STILL_S = 0.25
_STILL_POSE = 0.1  # metres, and about as many radians


class Synchroniser:
    """Holds each result until the geometry of its stamp has come, or its deadline.

    Each camera's results leave in order, and no camera holds up another.
    """

    def __init__(self) -> None:
        self._waiting: list[FrameResult] = []

    def finished(
        self, results: Sequence[FrameResult], now: float, place: Callable[[FrameResult, bool], bool]
    ) -> list[FrameResult]:
        """Those of the new and the waiting results that `place` is done with. It is told whether each may wait."""
        candidates = [*self._waiting, *results]
        queued = Counter(result.frame.camera.name for result in candidates)
        held_up = set()
        finished = []
        self._waiting = []
        for result in candidates:
            name = result.frame.camera.name
            may_wait = now < result.deadline and queued[name] <= _MAX_WAITING
            if name not in held_up and place(result, may_wait):
                finished.append(result)
                queued[name] -= 1
            else:
                held_up.add(name)
                self._waiting.append(result)
        return finished

    def deadline(self, cameras: Collection[str]) -> float:
        """When the first waiting result of these cameras gives up. Infinity if none waits."""
        return min((each.deadline for each in self._waiting if each.frame.camera.name in cameras), default=math.inf)


@dataclass(slots=True, eq=False)
class _ComingFrame:
    """A frame whose boxes are still to come."""

    header: Header
    size: tuple[int, int]
    config: CameraConfig
    deadline: float
    lock: Lock = field(default_factory=Lock)
    is_wanted: bool = True
    view: FrameView | None = None

    def claim(self) -> FrameView | None:
        """Its view, if work on that has begun. None begins after this."""
        with self.lock:
            self.is_wanted = False
            return self.view


class Lookahead:
    """Fits the ground and finds the clusters of one camera's live frames, while the detector still has them.

    It works on `thread`, and changes no result.
    """

    def __init__(self, geometry: Geometry, thread: Executor) -> None:
        self._geometry = geometry
        self._thread = thread
        self._coming: deque[_ComingFrame] = deque(maxlen=_MAX_COMING)
        self._lock = Lock()
        self._dropped_share = 0.0

    def add(self, frame: InputFrame, config: CameraConfig) -> None:
        """Takes a decoded frame that waits for its batch."""
        image = frame.decoded()
        deadline = time.monotonic() + GEOMETRY_TIMEOUT_S
        coming = _ComingFrame(frame.header, (image.width, image.height), config, deadline)
        with self._lock:
            self._coming.append(coming)
        if self._dropped_share < _MOST_DROPPED:
            self._thread.submit(self._view, coming)

    def take(self, result: FrameResult) -> FrameView | None:
        """The view of a result's frame, if there is one. The frames before it were dropped."""
        with self._lock:
            headers = [id(each.header) for each in self._coming]
            if id(result.frame.header) not in headers:
                return None
            *dropped, frame = (self._coming.popleft() for _ in range(headers.index(id(result.frame.header)) + 1))
        for each in dropped:
            each.is_wanted = False
        self._dropped_share += (len(dropped) / (len(dropped) + 1) - self._dropped_share) * _SMOOTHING
        view = frame.claim()
        return view if frame.config is result.config else None

    def _view(self, frame: _ComingFrame) -> None:
        config = frame.config
        name = config.camera.name
        timeout_s = frame.deadline - time.monotonic()
        if not (frame.is_wanted and self._geometry.wait_for_scan(name, frame.header.stamp_ns, timeout_s)):
            return
        with frame.lock, suppress(BadFrameError, GeometryError):  # the frame's result will meet it again, and say so
            if frame.is_wanted:
                geometry = self._geometry.of_frame(name, frame.header, frame.size, config.pipeline, may_wait=True)
                frame.view = look(geometry, _region(config, frame.size), config.pipeline)


class Locator(Stage):
    """Fuses the usable frames of `cameras`. A batch gets a scene only while each required camera has just looked.

    `ids` numbers the objects that take no track's id.
    """

    outlasts_model = True

    def __init__(
        self,
        geometry: Geometry,
        freshness: Freshness,
        cameras: Sequence[str],
        options: PipelineOptions,
        ids: Iterator[int],
    ) -> None:
        self._geometry = geometry
        self._freshness = freshness
        self._cameras = list(cameras)
        self._class_sizes = options.class_sizes
        self._fusion = Fusion(cameras, options, ids)
        self._classes: dict[tuple[str, ...], Classes] = {}
        self._synchroniser = Synchroniser()
        scan_thread = named_threads(1, "scan")  # more would only take the GIL from the boxes
        self._lookaheads = {name: Lookahead(geometry, scan_thread) for name in cameras}
        self._checked: dict[str, FrameResult] = {}
        """Each camera's waiting result, whose stamp has been checked."""
        self._unpublished = math.inf
        """The deadline of the oldest batch that has a usable frame and no scene yet."""
        self._last_changes: dict[str, Floats] = {}
        """Each camera's pose when its image last changed."""

    def prepare(self, detector: Detector) -> None:
        labels = detector.labels
        reidentified = detector.options.reid_classes if detector.options.reid_model else ()
        self._classes[labels] = Classes(labels, class_sizes(self._class_sizes, labels), reidentified)

    def expect(self, frame: InputFrame, config: CameraConfig) -> None:
        name = frame.camera.name
        if config.geometry.ranges and self._freshness.is_next(name, frame.header.stamp_ns):
            self._lookaheads[name].add(frame, config)

    def process(self, batch: Batch) -> None:
        for result in batch.results:
            if not result.keeps_image:  # it holds pinned or GPU memory, and the wait for geometry can be long
                result.frame.image = None
        batch.results = self._synchroniser.finished(batch.results, batch.clock(), self._try_to_place)
        for result in batch.results:
            if result.located:
                self._unpublished = min(self._unpublished, result.deadline)
        # A batch's scene waits for its required cameras, and for no other.
        if self._unpublished < self._synchroniser.deadline(self._freshness.required):
            self._unpublished = math.inf
            self._add_scene(batch)

    def deadline(self) -> float:
        return self._synchroniser.deadline(self._cameras)

    def _add_scene(self, batch: Batch) -> None:
        now = batch.clock()
        current = self._freshness.current(now)
        if current and set(current).issuperset(self._freshness.required):
            batch.scene = self._fusion.scene(self._freshness.stamp_ns, current)
            return
        reasons = " ".join(f"Camera {name}: {why}" for name, why in self._freshness.missing(now).items())
        batch.withheld = GeometryError("withheld", f"no objects, since a required camera had not looked. {reasons}")

    def _try_to_place(self, result: FrameResult, may_wait: bool) -> bool:
        """Gives the result its `located` boxes, its `problem`, or both. False while what it needs may still come."""
        frame = result.frame
        name = frame.camera.name
        if name not in self._cameras:
            return True
        try:
            is_new = self._checked.pop(name, None) is not result
            if is_new and self._freshness.check_stamp(name, frame.header.stamp_ns, frame.time):
                self._fusion.restart()
            self._place(result, self._lookaheads[name].take(result), may_wait)
        except GeometryError as error:
            if may_wait and error.is_pending:
                self._checked[name] = result
                return False
            result.problem = GeometryError(error.cause, str(error))  # its traceback would hold on to the frame
            self._freshness.note_fault(name, result.problem)
        return True

    def _place(self, result: FrameResult, view: FrameView | None, may_wait: bool) -> None:
        name = result.frame.camera.name
        header = result.frame.header
        options = result.config.pipeline
        inference = result.config.inference
        has_sensor = options.locate != "ground"
        _refuse_if_blind(result, has_sensor)
        geometry = view.geometry if view else self._geometry.of_frame(name, header, result.size, options, may_wait)
        if not has_sensor and options.frozen_s:
            self._refuse_if_stuck(result, geometry)
        boxes = result.detections if result.all_boxes is None else result.all_boxes
        frame = CameraFrameInput(
            camera=name,
            stamp_ns=header.stamp_ns,
            interval_s=self._freshness.interval_s(name),
            boxes=boxes,
            classes=self._classes[boxes.labels],
            geometry=geometry,
            region=view.region if view else _region(result.config, result.size),
            options=options,
            is_listed=inference.is_listed,
            view=view,
        )
        located = self._fusion.add(frame)
        scan_ns = geometry.scan.stamp_ns if geometry.scan else None
        self._freshness.note_look(name, header.stamp_ns, result.frame.time, scan_ns)
        if result.all_boxes is not None:
            listed = np.flatnonzero(inference.is_listed[boxes.class_id])
            located = located.of_rows(listed[: len(result.detections)])
        result.located = located
        result.detections = replace(result.detections, object_id=located.object_id, range_m=located.range_m)
        result.problem = _unranged(result.detections.range_m)

    def _refuse_if_stuck(self, result: FrameResult, geometry: FrameGeometry) -> None:
        """An image that stays the same while its camera moves is frozen, long before `frozen_s` says so."""
        name = result.frame.camera.name
        if not result.unchanged_s or name not in self._last_changes:
            self._last_changes[name] = geometry.pose
        elif result.unchanged_s > _STILL_S and np.abs(geometry.pose - self._last_changes[name]).max() > _STILL_POSE:
            raise GeometryError("frozen", "the image stays the same while the camera moves. Restart its driver.")


def _region(config: CameraConfig, size: tuple[int, int]) -> ImageRegion:
    left, top, width, height = config.inference.view.region(*size)
    return ImageRegion((left, top, left + width, top + height), config.inference.mask)


def _refuse_if_blind(result: FrameResult, has_sensor: bool) -> None:
    """A dark room or a blank wall does not stop a depth camera or a lidar. A box makes no frame usable."""
    if result.condition == "frozen" or (result.condition and not has_sensor):
        raise GeometryError(result.condition, f"the image is {result.condition.replace('_', ' ')}.")
    if result.detections.non_finite and not has_sensor:
        raise GeometryError("non_finite", "the network gave NaN or infinity, so boxes may be missing. Try fp32.")


def _unranged(range_m: NDArray[np.float32] | None) -> GeometryError | None:
    """What is amiss with a frame that is usable all the same."""
    if range_m is None or not np.isnan(range_m).any():
        return None
    return GeometryError(
        "unranged",
        "a box has no depth, does not stand on the ground, and is of a class with no known size, so it gives no "
        "object, and its line of sight is an obstacle. Add its class to class_sizes, and check ground_frame.",
    )
