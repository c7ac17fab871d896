"""The stage that places each frame in metres, and gives a scene for each batch."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cameras import GEOMETRY_TIMEOUT_S
from tkdnn_ros.messages.results import Header
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.class_sizes import class_sizes
from tkdnn_ros.perception.frame_view import FrameView, ImageRegion
from tkdnn_ros.perception.fusion import CameraFrameInput, Classes, Fusion, look
from tkdnn_ros.perception.objects import Floats, LocatedBoxes
from tkdnn_ros.perception.scans import FrameGeometry
from tkdnn_ros.pipeline.batch import Batch, FrameResult, Stage
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.geometry import Geometry
from tkdnn_ros.pipeline.settings import CameraConfig
from tkdnn_ros.system.processes import named_threads

_MAX_WAITING = 16
_SCAN_THREADS = 3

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
        names = [result.frame.camera.name for result in candidates]
        queued = {name: names.count(name) for name in names}
        held_up = set()
        finished = []
        self._waiting = []
        for result, name in zip(candidates, names, strict=True):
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
    """A frame that is still to be placed. It holds no pixels."""

    header: Header
    size: tuple[int, int]
    config: CameraConfig
    deadline: float
    """Until when its view may be begun. Infinity says that it is no longer wanted."""
    view: Future[FrameView] | FrameView | None = None


class Lookahead:
    """Fits the ground and finds the clusters of several frames at once, while the detector still has them.

    It changes no result. A frame that it gives up on meets the same fault again when it is placed, and says so then.
    """

    def __init__(self, geometry: Geometry, fusion: Fusion, cameras: Sequence[str]) -> None:
        self._geometry = geometry
        self._fusion = fusion
        # A lone camera's view would wait for the GIL on another thread, and then lie in another core's cache.
        self._threads = named_threads(min(len(cameras), _SCAN_THREADS), "scan") if len(cameras) > 1 else None
        self._coming: dict[str, deque[_ComingFrame]] = {name: deque(maxlen=_MAX_WAITING) for name in cameras}
        self._unbegun: list[_ComingFrame] = []

    def add(self, result: FrameResult, now: float) -> None:
        """Takes a frame with a range sensor, before it is placed."""
        frame = _ComingFrame(result.frame.header, result.size, result.config, now + GEOMETRY_TIMEOUT_S)
        self._coming[result.frame.camera.name].append(frame)
        self._unbegun.append(frame)

    def advance(self, now: float, held_up: Collection[str]) -> None:
        """Begins the view of each frame whose geometry has come, but for cameras with an earlier one to place first."""
        wanted = [frame for frame in self._unbegun if now < frame.deadline < math.inf]
        self._unbegun = [frame for frame in wanted if frame.config.camera.name in held_up or not self._begin(frame)]

    def deadline(self) -> float:
        """When the first frame that waits for its geometry is given up. Infinity if none waits."""
        return min((frame.deadline for frame in self._unbegun), default=math.inf)

    def take(self, result: FrameResult) -> FrameView | None:
        """The view of a result's frame, if that was begun. None is begun after this."""
        coming = self._coming[result.frame.camera.name]
        if not any(frame.header is result.frame.header for frame in coming):
            return None
        while (frame := coming.popleft()).header is not result.frame.header:
            frame.deadline = math.inf
        frame.deadline = math.inf
        with suppress(GeometryError):
            return frame.view.result() if isinstance(frame.view, Future) else frame.view
        return None

    def clear(self) -> None:
        """Forgets all frames."""
        self._unbegun.clear()
        for coming in self._coming.values():
            coming.clear()

    def _begin(self, frame: _ComingFrame) -> bool:
        """Returns whether it is done with the frame."""
        name = frame.config.camera.name
        options = frame.config.pipeline
        if not self._geometry.has_scan(name, frame.header.stamp_ns):
            return False
        try:
            geometry = self._geometry.of_frame(name, frame.header, frame.size, options, may_wait=True)
            work = partial(look, self._fusion.upright(geometry), _region(frame.config, frame.size), options)
            frame.view = self._threads.submit(work) if self._threads else work()
        except GeometryError as error:
            return not error.is_pending
        return True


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
        self._lookahead = Lookahead(geometry, self._fusion, cameras)
        self._checked: dict[str, FrameResult] = {}
        """Each camera's waiting result, whose stamp has been checked."""
        self._usable: dict[FrameResult, CameraFrameInput] = {}
        """Those that are still to be fused. Each step runs faster over a whole batch, with its code in the cache."""
        self._unpublished = math.inf
        """The deadline of the oldest batch that has a usable frame and no scene yet."""
        self._current: list[str] = []
        """The cameras that had just looked when the last objects were due."""
        self._last_changes: dict[str, Floats] = {}
        """Each camera's pose when its image last changed."""

    def prepare(self, detector: Detector) -> None:
        labels = detector.labels
        reidentified = detector.options.reid_classes if detector.options.reid_model else ()
        self._classes[labels] = Classes(labels, class_sizes(self._class_sizes, labels), reidentified)

    def process(self, batch: Batch) -> None:
        now = batch.clock()
        for result in batch.coming:
            name = result.frame.camera.name
            if result.config.geometry.ranges and self._freshness.is_next(name, result.frame.header.stamp_ns):
                self._lookahead.add(result, now)
        self._lookahead.advance(now, held_up=self._checked)
        for result in batch.results:
            if not result.keeps_image:  # it holds pinned or GPU memory, and the wait for geometry can be long
                result.frame.image = None
        batch.results = self._synchroniser.finished(batch.results, now, self._try_to_place)
        self._fuse()
        for result in batch.results:
            if result.located:
                self._unpublished = min(self._unpublished, result.deadline)
        # A batch's scene waits for its required cameras, and for no other.
        if self._unpublished < self._synchroniser.deadline(self._freshness.required):
            self._unpublished = math.inf
            self._add_objects(batch)

    def after_objects(self, batch: Batch) -> None:
        for result in batch.results:
            if result.located:
                _describe_boxes(result, result.located)
        if batch.objects:
            batch.scene = self._fusion.scene(batch.objects.stamp_ns, self._current)
        else:
            self._fusion.catch_up()

    def deadline(self) -> float:
        return min(self._synchroniser.deadline(self._cameras), self._lookahead.deadline())

    def _add_objects(self, batch: Batch) -> None:
        now = batch.clock()
        self._current = self._freshness.current(now)
        if self._current and set(self._current).issuperset(self._freshness.required):
            batch.objects = self._fusion.objects(self._freshness.stamp_ns)
            return
        reasons = " ".join(f"Camera {name}: {why}" for name, why in self._freshness.missing(now).items())
        batch.withheld = GeometryError("withheld", f"no objects, since a required camera had not looked. {reasons}")

    def _try_to_place(self, result: FrameResult, may_wait: bool) -> bool:
        """Takes the result for usable, or gives it its `problem`. False while what it needs may still come."""
        frame = result.frame
        name = frame.camera.name
        if name not in self._cameras:
            return True
        try:
            is_new = self._checked.pop(name, None) is not result
            if is_new and self._freshness.check_stamp(name, frame.header.stamp_ns, frame.time):
                self._fuse()
                self._fusion.restart()
                self._lookahead.clear()
            self._usable[result] = self._input_of(result, may_wait)
        except GeometryError as error:
            if may_wait and error.is_pending:
                self._checked[name] = result
                return False
            result.problem = GeometryError(error.cause, str(error))  # its traceback would hold on to the frame
            self._freshness.note_fault(name, result.problem)
        return True

    def _input_of(self, result: FrameResult, may_wait: bool) -> CameraFrameInput:
        """What a frame brings. Raises `GeometryError` if it is not usable."""
        name = result.frame.camera.name
        header = result.frame.header
        options = result.config.pipeline
        has_sensor = options.locate != "ground"
        view = self._lookahead.take(result)
        _refuse_if_blind(result, has_sensor)
        if view is None:
            geometry = self._geometry.of_frame(name, header, result.size, options, may_wait)
            if not has_sensor and options.frozen_s:
                self._refuse_if_stuck(result, geometry)
            view = look(self._fusion.upright(geometry), _region(result.config, result.size), options)
        scan_ns = view.geometry.scan.stamp_ns if view.geometry.scan else None
        self._freshness.note_look(name, header.stamp_ns, result.frame.time, scan_ns)
        boxes = result.detections if result.all_boxes is None else result.all_boxes
        return CameraFrameInput(
            camera=name,
            stamp_ns=header.stamp_ns,
            interval_s=self._freshness.interval_s(name),
            boxes=boxes,
            classes=self._classes[boxes.labels],
            view=view,
            options=options,
            is_listed=result.config.inference.is_listed,
        )

    def _fuse(self) -> None:
        for result, frame in self._usable.items():
            result.located = self._fusion.add(frame)
        self._usable.clear()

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


def _describe_boxes(result: FrameResult, located: LocatedBoxes) -> None:
    """Gives the listed boxes their objects and ranges, and the result a `problem` if one has no range."""
    if result.all_boxes is not None:
        listed = np.flatnonzero(result.config.inference.is_listed[result.all_boxes.class_id])
        result.located = located = located.of_rows(listed[: len(result.detections)])
    result.detections = result.detections.with_columns(object_id=located.object_id, range_m=located.range_m)
    result.problem = _unranged(located.range_m)


def _unranged(range_m: NDArray[np.float32]) -> GeometryError | None:
    """What is amiss with a frame that is usable all the same."""
    if not math.isnan(sum(range_m.tolist())):
        return None
    return GeometryError(
        "unranged",
        "a box has no depth, does not stand on the ground, and is of a class with no known size, so it gives no "
        "object, and its line of sight is an obstacle. Add its class to class_sizes, and check ground_frame.",
    )
