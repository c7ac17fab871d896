"""Turns a depth image or a cloud into points of the ground frame, each with its height above the fitted ground."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.ground import fit_ground
from tkdnn_ros.perception.objects import Floats, Points
from tkdnn_ros.perception.scans import CloudScan, DepthScan, Scan

_SAMPLE_ANGLE = 0.012  # radians between the samples of a depth image: a post of 7 cm at 6 m
_MAX_CLOUD_POINTS = 60_000
# An even stride through a cloud could pick the same few beams from each turn of a lidar.
_PICKS = (np.arange(_MAX_CLOUD_POINTS) + np.arange(_MAX_CLOUD_POINTS) * 0.6180339887 % 1) / _MAX_CLOUD_POINTS
_FARTHEST_M = 1000.0
_GROUND_M = 0.03  # what is lower belongs to the ground, even in a box
_GROUND_ERROR = 0.004  # what the fitted ground may be off, for each metre of range
_FLOOR_REACH_M = 3.0
_BLIND_SHARE = 2 / 3
_ALL_BLIND_SHARE = 0.97
_LEAST_CLOUD_POINTS = 10


class SensorModel(NamedTuple):
    """What differs between depth cameras and lidars."""

    noise_m: float
    noise_per_m2: float
    """A reading's standard deviation is `noise_m` and this times the square of its range."""
    reach_m: float
    """The default of `obstacle_range_m`."""
    cell_m: float
    """The grid to which obstacles are thinned. The ground's cells are five times as wide."""
    least_readings: int
    """A cluster of fewer is noise."""
    blind_m: float
    """Nearer than this, a missing reading may be a thing that is too near."""
    has_rings: bool
    """Whether its readings may lie in rows that are up to 2 degrees apart."""


DEPTH_CAMERA = SensorModel(0.008, 0.004, 6.0, 0.05, 3, 0.8, False)
LIDAR = SensorModel(0.03, 0.0, 40.0, 0.1, 1, 0.6, True)


class HeightBand(NamedTuple):
    """Where a reading is an obstacle: between two heights above the ground, and within a range."""

    lowest_m: float
    highest_m: float
    reach_m: float


class Readings(NamedTuple):
    """One scan, in the ground frame."""

    sensor: SensorModel
    origin: Floats
    sample_angle: float
    """Between neighbouring samples of a depth image. It is 0 for a cloud, whose density is not known."""
    band: HeightBand
    plane: Floats
    """a, b and c of the ground's z = a x + b y + c."""
    points: Points
    heights: NDArray[np.float32]
    is_ground: NDArray[np.bool_]
    is_in_band: NDArray[np.bool_]


def read_scan(scan: Scan, from_target: Floats, camera_pose: Floats, band: HeightBand) -> Readings:
    """The readings of a scan. Raises `GeometryError` if it has too few to judge by.

    `from_target` leads from the target frame to the ground frame, and `camera_pose` from the camera's optical frame.
    A `band` whose reach is 0 takes the sensor's.
    """
    pose = from_target @ scan.pose
    if isinstance(scan, DepthScan):
        sensor = DEPTH_CAMERA
        origin = pose[:3, :3] @ scan.model.origin + pose[:3, 3]
        points, sample_angle = _depth_points(scan, pose, origin)
    else:
        sensor = LIDAR
        origin = pose[:3, 3].copy()
        points = _cloud_points(scan, pose, camera_pose)
        sample_angle = 0.0
    band = band._replace(reach_m=band.reach_m or sensor.reach_m)
    noise = sensor.noise_m, sensor.noise_per_m2
    heights, plane = fit_ground(points, origin, noise, 5 * sensor.cell_m, band.reach_m, sensor.has_rings)
    is_ground, is_in_band = _classify(points, heights, origin, *noise, *band)
    return Readings(sensor, origin, sample_angle, band, plane, points, heights, is_ground, is_in_band)


@compiled
def _classify(
    points: Points,
    heights: NDArray[np.float32],
    origin: Floats,
    noise_m: float,
    noise_per_m2: float,
    lowest_m: float,
    highest_m: float,
    reach_m: float,
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    is_ground = np.empty(len(points), np.bool_)
    is_in_band = np.empty(len(points), np.bool_)
    for index in range(len(points)):
        squared = (points[index, 0] - origin[0]) ** 2 + (points[index, 1] - origin[1]) ** 2
        distance = math.sqrt(squared)
        # Noise lies along the ray, so it changes a height by the ray's slope.
        below = abs(points[index, 2] - origin[2])
        slope = below / (distance + below + 1e-6)
        doubt = _GROUND_ERROR * distance + 3 * (noise_m + noise_per_m2 * (squared + below * below)) * slope
        height = heights[index]
        is_ground[index] = height < min(_GROUND_M, lowest_m) + doubt
        is_in_band[index] = (height > max(lowest_m, lowest_m / 2 + doubt)) & (height < highest_m) & (distance < reach_m)
    return is_ground, is_in_band


def _depth_points(scan: DepthScan, pose: Floats, origin: Floats) -> tuple[Points, float]:
    lattice = _lattice(scan.model)
    pixels = scan.image.pixels
    if scan.image.inverse or not pixels.dtype.isnative:
        pixels = scan.image.metres().astype(np.float32)
    pixels = _read_only(pixels).reshape(-1)
    unit_m = 1.0 if pixels.dtype.kind == "f" else 0.001
    points, blind = _unproject(pixels, unit_m, scan.image.width, lattice.places, lattice.rays, pose, origin)
    if blind > _BLIND_SHARE * len(lattice.places):
        _refuse_if_blind(pixels[lattice.places], lattice.rays, pose, origin)
    return points, lattice.angle


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """The array as it would lie in a message, so that one compiled version of a loop serves."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


class _Lattice(NamedTuple):
    places: NDArray[np.int32]
    rays: Points
    angle: float


@lru_cache(maxsize=64)
def _lattice(model: CameraModel) -> _Lattice:
    """The pixels that are sampled, and their rays. Rows and columns are staggered, so that thin things are hit too."""
    focal = model.matrix[0, 0]
    stride = max(1, round(focal * _SAMPLE_ANGLE))
    down, across = np.indices((model.height // stride, model.width // stride)).reshape(2, -1)
    rows = down * stride + across % stride
    columns = across * stride + down % stride
    directions = model.directions(np.column_stack([columns, rows]))
    along = directions @ model.rotation[2]
    is_inner = (rows > 0) & (rows < model.height - 1) & (columns > 0) & (columns < model.width - 1) & (along > 0.05)
    rays = directions[is_inner] / along[is_inner, None]
    return _Lattice((rows * model.width + columns)[is_inner].astype(np.int32), rays.astype(np.float32), stride / focal)


@compiled
def _unproject(
    pixels: NDArray[Any],
    unit_m: float,
    width: int,
    places: NDArray[np.int32],
    rays: Points,
    pose: Floats,
    origin: Floats,
) -> tuple[Points, int]:
    """The points of the samples that a neighbouring pixel bears out, and the number of those with no reading."""
    points = np.empty((len(places), 3), np.float32)
    count = 0
    blind = 0
    for index in range(len(places)):
        place = places[index]
        stored = float(pixels[place])
        depth = stored * unit_m
        if not 0 < depth < _FARTHEST_M:
            blind += 1
            continue
        slack = 0.02 / unit_m + 0.04 * stored
        if not (
            abs(float(pixels[place + 1]) - stored) < slack
            or abs(float(pixels[place - 1]) - stored) < slack
            or abs(float(pixels[place + width]) - stored) < slack
            or abs(float(pixels[place - width]) - stored) < slack
        ):
            continue
        for axis in range(3):
            turned = pose[axis, 0] * rays[index, 0] + pose[axis, 1] * rays[index, 1] + pose[axis, 2] * rays[index, 2]
            points[count, axis] = origin[axis] + turned * depth
        count += 1
    return points[:count], blind


def _refuse_if_blind(samples: NDArray[Any], rays: Points, pose: Floats, origin: Floats) -> None:
    """Open space gives no readings either, so most of the image may lack them while the floor has its own."""
    is_blind = ~((samples > 0) & np.isfinite(samples))
    sinking = -(rays * pose[2, :3]).sum(axis=1)
    meets_floor = sinking * max(_FLOOR_REACH_M, 4 * origin[2]) > abs(origin[2])
    share = is_blind[meets_floor].mean() if meets_floor.any() else 0.0
    if share > _BLIND_SHARE or is_blind.mean() > _ALL_BLIND_SHARE:
        raise GeometryError(
            "no_readings",
            f"{is_blind.mean():.0%} of the depth image has no valid reading, so the way cannot be called free. "
            "Check that the sensor is not covered, and that nothing is too near to it.",
        )


def _cloud_points(scan: CloudScan, pose: Floats, camera_pose: Floats) -> Points:
    points = _before_camera(_read_only(scan.points), pose, camera_pose)
    if len(points) < _LEAST_CLOUD_POINTS:
        raise GeometryError(
            "no_readings",
            "the cloud has no valid reading before the camera, so the way cannot be called free. "
            "Check that the sensor is not covered, and that it looks where the camera does.",
        )
    if len(points) > _MAX_CLOUD_POINTS:
        points = points.take((_PICKS * len(points)).astype(np.intp), axis=0)
    return points


@compiled
def _before_camera(cloud: Points, pose: Floats, camera_pose: Floats) -> Points:
    """The points that lie in the half of space before the camera."""
    points = np.empty((len(cloud), 3), np.float32)
    count = 0
    for index in range(len(cloud)):
        x = cloud[index, 0]
        y = cloud[index, 1]
        z = cloud[index, 2]
        ahead = 0.0
        for axis in range(3):
            value = pose[axis, 0] * x + pose[axis, 1] * y + pose[axis, 2] * z + pose[axis, 3]
            points[count, axis] = value
            ahead += (value - camera_pose[axis, 3]) * camera_pose[axis, 2]
        # Some lidars put a beam with no echo at their own origin.
        count += ahead > 0 and 0 < abs(x) + abs(y) + abs(z) < _FARTHEST_M
    return points[:count]
