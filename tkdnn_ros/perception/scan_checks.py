"""Checks a sensor's readings against the transforms: that the floor is where they say, and that the view moves.

A false refusal strands a robot, so each check acts only on what it sees, and never on what it fails to see. All
times are stamps, so that the node and a replay agree.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_frame import OPTICAL_IN_BODY, Axes, CameraFrame
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.scans import DepthImage

_GRID = (24, 32)  # rows and columns of samples
_MIN_SAMPLES = 24
"""Fewer readings, or fewer cells on a plane, are no evidence."""

# What a depth image's values are worth, as multiples of the millimetres or metres that its encoding stands for.
_INTEGER_SCALES = {1.0: "millimetres", 0.1: "tenths of a millimetre", 10.0: "centimetres"}
_FLOAT_SCALES = {1.0: "metres", 0.001: "millimetres", 0.01: "centimetres"}
_NEAREST_M = 0.06  # no depth camera reads nearer
_FURTHEST_M = 100.0
_TABLE_REACH_M = 2.0
"""A level surface a tenth of the way down, with much beyond this range, is a table and not a floor in centimetres."""
_UNIT_JUMP = 4.0

_LEVEL_CELL = math.cos(math.radians(20))
_LEVEL_PLANE = math.cos(math.radians(12))
_MIN_HEIGHT_M = 0.05  # a ground frame at the sensor's own height says nothing of the floor
_HEIGHT_TOLERANCE = 0.2
_SUNKEN = 1.5  # times the sensor's height
_SUNKEN_M = 0.3
_SUNKEN_TRAVEL_M = 3.0
"""A robot may stand before stairs that go down. It does not drive this far with the floor always as far below."""
_SEARCH_INTERVAL_NS = 250_000_000
_RECHECK_INTERVAL_NS = 2_000_000_000

_NOISY_SCANS = 3
_NOISY_SHARE = 0.03
_NOISE_POINTS = 4000
_REPEAT_S = 0.25  # a driver may send a scan again, to keep up its rate
_SLIGHT_MOTION_M = 0.02
_CLEAR_MOTION_M = 0.05
_LEVER_M = 1.0  # a turn counts as the way that it moves a point at this range
_SMOOTH_M = 0.001  # the warp of a simulated surface in whole millimetres
_SKY_M = 60.0  # simulators put their far limit into pixels that see nothing


class DepthSamples:
    """A sparse grid of a depth image's readings, in the sensor's optical axes. A cell lies between four of them."""

    def __init__(self, image: DepthImage, model: CameraModel) -> None:
        self.image = image
        self.model = model
        self._grid = _grid(image.width, image.height)
        self.span = self._span()
        """The depths that a tenth and nine tenths of the readings lie within, if there are enough readings."""

    def _span(self) -> tuple[float, float] | None:
        image = self.image
        is_millimetres = not (image.is_float or image.inverse)
        ordered = np.sort(image.pixels[self._grid], None, "stable") if is_millimetres else np.sort(self.depth, None)
        first = ordered.size - np.count_nonzero(ordered)
        count = (ordered.size if is_millimetres else int(ordered.searchsorted(np.inf))) - first
        if count < _MIN_SAMPLES:
            return None
        per_m = 1000 if is_millimetres else 1
        return ordered.item(first + count // 10) / per_m, ordered.item(first + count * 9 // 10) / per_m

    @cached_property
    def depth(self) -> Floats:
        """Rows x columns, with NaN where there is no reading."""
        return self.image.metres(*self._grid)

    @cached_property
    def points(self) -> Floats:
        """Rows x columns x 3, with NaN where there is no reading."""
        return _grid_rays(self.model) * self.depth[..., None]

    @cached_property
    def cells(self) -> tuple[Floats, Floats, Floats]:
        """The centre, the unit normal and the warp in metres of each cell that has all four readings."""
        points = self.points
        falling = points[1:, 1:] - points[:-1, :-1]
        rising = points[:-1, 1:] - points[1:, :-1]
        centres = points[:-1, :-1] + falling / 2
        normals = np.cross(falling, rising)
        lengths = np.linalg.norm(normals, axis=-1)
        is_whole = lengths > 0
        normals = normals[is_whole] / lengths[is_whole, None]
        warps = abs(((points[1:, :-1] - centres)[is_whole] * normals).sum(axis=1))
        return centres[is_whole], normals, warps

    def level_surface(self, up: Floats) -> tuple[Floats, Floats]:
        """The normal of the nearly level cells below the sensor, and how far along it each lies below."""
        centres, normals, _ = self.cells
        upness = normals @ up
        is_level = (abs(upness) > _LEVEL_CELL) & (centres @ up < 0)
        if is_level.sum() < _MIN_SAMPLES:
            return up, np.empty(0)
        normal = np.median(normals[is_level] * np.sign(upness[is_level, None]), axis=0)
        normal /= np.linalg.norm(normal)
        return (normal, -centres[is_level] @ normal) if normal @ up > _LEVEL_PLANE else (up, np.empty(0))


class Stance(NamedTuple):
    """How the frame that a scan names stands over the ground."""

    up: Floats
    """The ground's normal, in that frame."""
    height: float
    position: Floats
    """In a fixed frame."""

    def of(self, pose: Floats) -> "Stance":
        """The stance of a frame that has this pose in this one."""
        return Stance(self.up @ pose[:3, :3], self.height + float(self.up @ pose[:3, 3]), self.position)


class FloorCheck:
    """Finds the floor in one sensor's depth images, and so their unit and, where that is in doubt, their axes.

    A unit that brings readings nearer is applied. One that would move them away is refused: a table top a tenth of
    the way down looks just like a floor in centimetres, and to believe that would clear the way into the table.
    """

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._scale = 1.0
        self._setup: object = None
        self._span: tuple[float, float] | None = None
        self._is_confirmed = False
        """Whether the floor has borne the scale out since the readings last jumped."""
        self._has_seen_floor = False
        self._checked_ns: int | None = None
        self._sunken: tuple[float, Floats] | None = None
        """How far below the sensor a floor that is too low lay, and from where that was first seen."""
        self._is_misplaced = False

    @property
    def unit(self) -> str | None:
        """The name of the unit that is being applied, unless that is the encoding's own."""
        return None if self._scale >= 1 else (_INTEGER_SCALES | _FLOAT_SCALES)[self._scale]

    def checked(self, samples: DepthSamples, frame: CameraFrame, stance: Stance, stamp_ns: int) -> DepthImage:
        """The image in the right unit, or else a `GeometryError`. It may also decide the axes of `frame`."""
        image = samples.image
        self._notice_changes(samples, frame)
        if samples.span:
            interval_ns = _RECHECK_INTERVAL_NS if self._is_confirmed else _SEARCH_INTERVAL_NS
            is_due = self._checked_ns is None or abs(stamp_ns - self._checked_ns) >= interval_ns
            if is_due and stance.height >= _MIN_HEIGHT_M:
                self._judge(samples, frame, stance)
                self._checked_ns = stamp_ns
            self._refuse_if_wrong(samples.span, image, stance)
        if self._scale >= 1:
            return image
        to_metres = self._scale if image.is_float else self._scale / 1000
        return DepthImage(image.frame_id, np.multiply(image.pixels, to_metres, dtype=np.float32))

    def _notice_changes(self, samples: DepthSamples, frame: CameraFrame) -> None:
        """Looks for the floor anew after a change of the setup, or after a jump of the readings as of a new unit."""
        if self._scale not in _scales(samples.image):
            self._scale = 1.0
        setup = samples.model, frame, samples.image.pixels.dtype
        if setup != self._setup:
            self._setup = setup
            self._is_confirmed = False
            self._has_seen_floor = False
            self._is_misplaced = False
            self._sunken = None
            self._checked_ns = None
        if samples.span and self._span:
            near_ratio, far_ratio = (now / before for now, before in zip(samples.span, self._span, strict=True))
            if near_ratio > _UNIT_JUMP:  # the far readings may have gone out of range
                self._scale = min(self._scale, 1.0)
                self._checked_ns = None
            if min(near_ratio, far_ratio) > _UNIT_JUMP or max(near_ratio, far_ratio) < 1 / _UNIT_JUMP:
                self._is_confirmed = False
                self._checked_ns = None
        self._span = samples.span or self._span

    def _judge(self, samples: DepthSamples, frame: CameraFrame, stance: Stance) -> None:
        if frame.axes is not Axes.SETTLED:
            self._judge_axes(samples, frame, stance)
            return
        if frame.optical is not None:
            stance = stance.of(frame.optical)
        if not (self._finds_floor(samples, stance) or self._has_seen_floor):
            self._watch_sunken(samples, stance)

    def _judge_axes(self, samples: DepthSamples, frame: CameraFrame, stance: Stance) -> None:
        as_body = stance.of(OPTICAL_IN_BODY)
        # A camera that does look up will one day pass a wall that fits as a body frame's floor, so it has one try.
        may_be_body = frame.axes is not Axes.LIKELY_OPTICAL or frame.optical is not None or frame.is_untried
        frame.is_untried = False
        may_be_optical = frame.axes is not Axes.LIKELY_BODY
        if may_be_body and self._finds_floor(samples, as_body, keeps_scale=frame.axes is Axes.LIKELY_OPTICAL):
            frame.decide(is_body=True)
        elif may_be_optical and (self._finds_floor(samples, stance) or _sees_only_ceiling(samples, stance, as_body)):
            frame.decide(is_body=False)

    def _finds_floor(self, samples: DepthSamples, stance: Stance, keeps_scale: bool = False) -> bool:
        """Whether a level surface lies at the floor's height in some unit, which is then taken."""
        normal, drops = samples.level_surface(stance.up)
        applied = min(self._scale, 1.0)
        for scale in [applied] if keeps_scale else [applied, *_scales(samples.image)]:
            is_floor = abs(drops * scale - stance.height) < _HEIGHT_TOLERANCE * stance.height
            if is_floor.sum() < _MIN_SAMPLES or (scale > 1 and self._is_confirmed):
                continue
            needs_proof = scale > 1 or (scale > applied and self._is_confirmed)
            if needs_proof and _is_table(samples, stance._replace(up=normal), applied, scale):
                continue
            self._scale = scale
            self._is_confirmed = scale <= 1
            self._has_seen_floor = True
            self._is_misplaced = False
            return True
        return False

    def _watch_sunken(self, samples: DepthSamples, stance: Stance) -> None:
        """Follows a floor that is far too low, while none has ever been seen in its place."""
        drops = samples.level_surface(stance.up)[1] * self._scale
        drop = float(np.median(drops)) if len(drops) > samples.depth.size / 5 else 0.0
        if drop < max(_SUNKEN * stance.height, stance.height + _SUNKEN_M):
            self._sunken = None
        elif self._sunken is None or abs(drop / self._sunken[0] - 1) > _HEIGHT_TOLERANCE:
            self._sunken = drop, stance.position
        elif np.linalg.norm(stance.position - self._sunken[1]) > _SUNKEN_TRAVEL_M:
            self._is_misplaced = True

    def _refuse_if_wrong(self, span: tuple[float, float], image: DepthImage, stance: Stance) -> None:
        nearest, furthest = (depth * self._scale for depth in span)
        fix = "Make its driver send millimetres in 16UC1, or metres in 32FC1."
        if self._scale > 1:
            fault = f"shows the floor at a tenth of its distance, so it seems to be in centimetres. {fix}"
        elif furthest < _NEAREST_M and not image.is_float:
            fault = f"reads about {span[1] * 1000:.0f} at most, which cannot be millimetres unless it is covered. {fix}"
        elif nearest > max(_FURTHEST_M, 5 * stance.height) and not self._is_confirmed:
            fault = f"reads about {span[0]:.0f} at least, which cannot be metres. {fix}"
        elif self._is_misplaced:
            raise GeometryError(
                "floor_misplaced",
                f"{self._topic} has shown the floor far lower than the {stance.height:.2f} m below the sensor that "
                f"the transforms give, over {_SUNKEN_TRAVEL_M:.0f} m of travel. Check the sensor's transform, "
                "ground_frame and ground_height, the depth's unit, and its focal length.",
            )
        else:
            return
        raise GeometryError("depth_units", f"{self._topic} {fault}")


class FreezeCheck:
    """Notices a sensor that repeats its readings under new stamps, while it moves or after it has shown noise.

    A still robot in a simulation with no noise repeats them lawfully, and so does one whose view is the same from
    each place, as that of an empty floor is.
    """

    def __init__(self, topic: str, cause: str) -> None:
        self._topic = topic
        self._cause = cause
        self._readings: NDArray[Any] = np.empty((0, 0))
        self._first_ns = 0
        self._first_pose = np.eye(4)
        self._last_pose = np.eye(4)
        self._longest_step = 0.0
        self._is_frozen = False
        self._noisy_scans = 0

    def check(
        self, readings: NDArray[Any], pose: Floats, stamp_ns: int, frozen_s: float, shows: Callable[[Floats], bool]
    ) -> None:
        """Raises `GeometryError` for frozen readings.

        Args:
            readings: A depth image's pixels, or a cloud's points.
            pose: The sensor's, in the odometry's frame.
            stamp_ns: The readings' stamp.
            frozen_s: How long they may stay the same after a slight motion. Zero turns the check off.
            shows: Whether a motion, as the sensor's new pose in its old one, would have changed the readings.
        """
        if not (frozen_s and _are_identical(readings, self._readings)):
            if self._noisy_scans < _NOISY_SCANS:
                self._noisy_scans += _differ_by_noise(readings, self._readings)
            self._readings = readings
            self._first_ns = stamp_ns
            self._first_pose = self._last_pose = pose
            self._longest_step = 0.0
            self._is_frozen = False
            return
        # One step alone may be a jump of the robot's pose, so the longest does not count.
        self._longest_step = max(self._longest_step, _separation(self._last_pose, pose))
        self._last_pose = pose
        moved = _separation(self._first_pose, pose) - self._longest_step
        seconds = abs(stamp_ns - self._first_ns) / 1e9
        if not self._is_frozen and moved > (_SLIGHT_MOTION_M if seconds > frozen_s else _CLEAR_MOTION_M):
            self._is_frozen = shows(np.linalg.inv(self._first_pose) @ pose)
        if self._is_frozen or (self._noisy_scans == _NOISY_SCANS and seconds > min(frozen_s, _REPEAT_S)):
            raise GeometryError(
                self._cause,
                f"{self._topic} has repeated the same readings for {seconds:.1f} s, which a sensor that moves, or "
                "that has noise, cannot do. Restart its driver, and check its cable.",
            )


def depth_shows(samples: DepthSamples, motion: Floats) -> bool:
    """Whether a depth image has a surface that a motion of its sensor does not just slide along."""
    if not samples.span:
        return False
    centres, normals, warps = samples.cells
    is_near = centres[:, 2] < _SKY_M
    is_smooth = is_near & (warps < _SMOOTH_M)
    if is_smooth.sum() < is_near.sum() / 2 or not len(centres):  # real readings, which never repeat
        return True
    shifts = centres @ motion[:3, :3].T + motion[:3, 3] - centres
    across = abs((shifts * normals).sum(axis=1))
    is_crossed = is_smooth & (across > 0.1 * np.linalg.norm(shifts, axis=1) + 3 * _SMOOTH_M)
    return bool(is_crossed.sum() > is_smooth.sum() / 50)


def cloud_shows(points: NDArray[np.float32], stance: Stance) -> bool:
    """Whether a cloud has anything but a level floor."""
    heights = points @ stance.up + stance.height
    return bool(len(points) and (np.ptp(heights) > _SLIGHT_MOTION_M or heights.max() > _MIN_HEIGHT_M))


def _scales(image: DepthImage) -> list[float]:
    if image.inverse:
        return [1.0]
    return list(_FLOAT_SCALES if image.is_float else _INTEGER_SCALES)


def _is_table(samples: DepthSamples, stance: Stance, applied: float, scale: float) -> bool:
    """Whether a surface that would be the floor at a larger scale has more below its edge, or a room behind it."""
    beneath = samples.points @ stance.up * scale < -_SUNKEN * stance.height
    return bool(beneath.mean() > 0.02 or (samples.depth * applied > _TABLE_REACH_M).mean() > 0.2)


def _sees_only_ceiling(samples: DepthSamples, as_optical: Stance, as_body: Stance) -> bool:
    """Whether the view is of a surface overhead, which for a body frame would be a wall that goes through the floor."""
    _, overhead = samples.level_surface(-as_optical.up)
    beneath = samples.points @ as_body.up < -(1 + _HEIGHT_TOLERANCE) * as_body.height
    return bool(len(overhead) > 0.7 * len(samples.cells[0]) and beneath.sum() >= _MIN_SAMPLES)


def _differ_by_noise(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether neighbouring readings have changed in opposite ways, which no motion of a surface makes them do."""
    if first.shape != second.shape or not first.size:
        return False
    is_cloud = first.shape[1] == 3
    picked = (slice(_NOISE_POINTS), 0) if is_cloud else (slice(None, None, max(len(first) // 8, 1)),)
    with np.errstate(all="ignore"):
        signs = np.sign(np.nan_to_num(first[picked].astype(np.float32) - second[picked]))
    flips = np.count_nonzero(signs[..., 1:] * signs[..., :-1] < 0)
    return bool(flips > _NOISY_SHARE * signs.size)


def _are_identical(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.shape != second.shape:
        return False
    step = max(len(first) // 4, 1)  # a few rows tell nearly all readings apart
    return first[::step].tobytes() == second[::step].tobytes() and first.tobytes() == second.tobytes()


def _separation(first: Floats, second: Floats) -> float:
    """How far apart two poses are, in metres."""
    change = second - first
    return float(np.linalg.norm(change[:3, 3]) + _LEVER_M * np.linalg.norm(change[:3, :3]) / math.sqrt(2))


@lru_cache(maxsize=32)
def _grid(width: int, height: int) -> tuple[slice, slice]:
    down = max(height // _GRID[0], 1)
    across = max(width // _GRID[1], 1)
    return slice(down // 2, None, down), slice(across // 2, None, across)


@lru_cache(maxsize=32)
def _grid_rays(model: CameraModel) -> Floats:
    rows, columns = _grid(model.width, model.height)
    return model.rays(np.dstack(np.meshgrid(np.arange(model.width)[columns], np.arange(model.height)[rows])))
