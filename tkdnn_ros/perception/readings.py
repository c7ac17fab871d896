"""The readings of a depth image or a cloud, as points of the ground frame. One that is mostly blind is refused."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.ground import Coordinates
from tkdnn_ros.perception.objects import Floats, Points
from tkdnn_ros.perception.poses import inverse_pose, moved_point, placed_at, product
from tkdnn_ros.perception.scans import CloudScan, DepthScan, Scan

_SAMPLE_ANGLE = 0.0135  # radians between the samples of a depth image: four on a post of 7 x 40 cm at 6 m
_FARTHEST_M = 1000.0
_FLOOR_REACH_M = 3.0
_BLIND_SHARE = 2 / 3
_ALL_BLIND_SHARE = 0.97
_STRIPS = 10  # of a depth image, side by side
_OUTER_STRIPS = 2  # at each side may lie outside the sensor's view, if its image was aligned to a camera's
_TOO_NEAR_M = 0.2
_LEAST_CLOUD_POINTS = 10
_SAME_HOUSING_M = 0.08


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
    most_points: int
    """A larger cloud is thinned to so many."""


DEPTH_CAMERA = SensorModel(0.008, 0.004, 6.0, 0.05, 3, 0.8, False, 24_000)
LIDAR = SensorModel(0.03, 0.0, 40.0, 0.1, 1, 0.6, True, 60_000)


class Readings(NamedTuple):
    """One scan, in the ground frame."""

    sensor: SensorModel
    origin: Floats
    sample_angle: float
    """Between neighbouring samples of a depth image. It is 0 for a cloud, whose density is not known."""
    points: Coordinates
    """NaN for a sample with no reading."""


NO_READINGS = Readings(DEPTH_CAMERA, np.zeros(3), 0.0, np.zeros((3, 0), np.float32))


def read_scan(scan: Scan, ground: Floats, camera_pose: Floats) -> Readings:
    """The readings of a scan. Raises `GeometryError` if it has too few to judge by.

    `ground` is the pose of the ground frame, and `camera_pose` that of the camera's optical frame.
    """
    if isinstance(scan, DepthScan):
        return _depth_readings(scan, ground)
    from_target = inverse_pose(ground)
    pose = from_target @ scan.pose
    camera_pose = from_target @ camera_pose
    sensor = DEPTH_CAMERA if _is_from_depth_camera(scan, pose, camera_pose) else LIDAR
    return Readings(sensor, pose[:3, 3].copy(), 0.0, _cloud_points(scan, pose, camera_pose, sensor.most_points))


@compiled
def transformed(points: Coordinates, matrix: Floats) -> Coordinates:
    """Points after a rigid motion, whose matrix has four columns."""
    result = np.empty((3, points.shape[1]), np.float32)
    for axis in range(3):
        a = np.float32(matrix[axis, 0])
        b = np.float32(matrix[axis, 1])
        c = np.float32(matrix[axis, 2])
        shift = np.float32(matrix[axis, 3])
        for index in range(points.shape[1]):
            result[axis, index] = a * points[0, index] + b * points[1, index] + c * points[2, index] + shift
    return result


def _depth_readings(scan: DepthScan, ground: Floats) -> Readings:
    lattice = _lattice(scan.model)
    pixels = scan.image.pixels
    if scan.image.inverse or not pixels.dtype.isnative:
        pixels = scan.image.metres().astype(np.float32)
    unit_m = 1.0 if pixels.dtype.kind == "f" else 0.001
    points, origin, blind_share = _depth_points(_read_only(pixels), unit_m, lattice, scan.pose, ground)
    if blind_share:
        raise GeometryError(
            "no_readings",
            f"{blind_share:.0%} of the depth image has no valid reading, so the way cannot be called "
            "free. Check that the sensor is not covered, and that nothing is too near to it.",
        )
    return Readings(DEPTH_CAMERA, origin, lattice.angle, points)


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """The array as it would lie in a message, so that one compiled version of a loop serves."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


class _Lattice(NamedTuple):
    places: NDArray[np.uint32]
    """Of the pixels that are sampled. They rise, since memory is read several times faster in order."""
    samples: NDArray[np.uint32]
    """The number of the sample at each place. Those count strip by strip."""
    rays: Coordinates
    starts: NDArray[np.intp]
    """Of each strip's samples, and their end."""
    angle: float
    origin: tuple[float, float, float]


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
    strips = columns * _STRIPS // model.width
    kept = np.flatnonzero(is_inner)[strips[is_inner].argsort(kind="stable")]
    places = (rows * model.width + columns)[kept]
    return _Lattice(
        places=np.sort(places).astype(np.uint32),
        samples=places.argsort().astype(np.uint32),
        rays=np.ascontiguousarray(directions[kept].T / along[kept], np.float32),
        starts=np.searchsorted(strips[kept], range(_STRIPS + 1)),
        angle=float(stride / focal),
        origin=tuple(model.origin.tolist()),
    )


@compiled
def _depth_points(
    pixels: NDArray[Any], unit_m: float, lattice: _Lattice, sensor_pose: Floats, ground: Floats
) -> tuple[Coordinates, Floats, float]:
    """The samples' points, and their rays' origin. Last comes the share with no reading if that is too high, else 0."""
    depths = _sample(pixels.reshape(-1), np.float32(unit_m), pixels.shape[1], lattice)
    pose = product(inverse_pose(ground), sensor_pose)
    origin = moved_point(pose, *lattice.origin)
    pose = placed_at(pose, origin)
    blind_share = _judge_blindness(depths, lattice, pose)
    return _along_rays(lattice.rays, depths, pose), origin, blind_share


@compiled_helper
def _sample(pixels: NDArray[Any], unit_m: np.float32, width: int, lattice: _Lattice) -> NDArray[np.float32]:
    """The depth of each sample that a neighbouring pixel bears out, or NaN."""
    places = lattice.places
    samples = lattice.samples
    depths = np.empty(len(places), np.float32)
    for index in range(len(places)):
        place = places[index]
        depth = np.float32(pixels[place]) * unit_m
        slack = np.float32(0.02) + np.float32(0.04) * depth
        is_read = 0 < depth < np.float32(_FARTHEST_M) and (
            abs(np.float32(pixels[place + 1]) * unit_m - depth) < slack
            or abs(np.float32(pixels[place - 1]) * unit_m - depth) < slack
            or abs(np.float32(pixels[place + width]) * unit_m - depth) < slack
            or abs(np.float32(pixels[place - width]) * unit_m - depth) < slack
        )
        depths[samples[index]] = depth if is_read else np.float32(np.nan)
    return depths


@compiled_helper
def _judge_blindness(depths: NDArray[np.float32], lattice: _Lattice, pose: Floats) -> float:
    """The blind share of an image that must be refused, or 0. It fills a wholly blind strip with a near thing.

    Open space gives no readings either, so most of the image may lack them while the floor has its own.
    """
    height = pose[2, 3]
    a, b, c, _ = pose[2]
    least_sinking = np.float32(abs(height) / max(_FLOOR_REACH_M, 4 * height))
    all_blind = all_floor = blind_floor = 0
    for number in range(_STRIPS):
        start, end = lattice.starts[number : number + 2]
        strip = depths[start:end]
        x = lattice.rays[0, start:end]
        y = lattice.rays[1, start:end]
        z = lattice.rays[2, start:end]
        blind = floor = 0
        for index in range(len(strip)):
            sinking = -(np.float32(a) * x[index] + np.float32(b) * y[index] + np.float32(c) * z[index])
            blind += math.isnan(strip[index])
            floor += sinking > least_sinking
            blind_floor += math.isnan(strip[index]) & (sinking > least_sinking)
        all_blind += blind
        all_floor += floor
        is_inner = _OUTER_STRIPS <= number < _STRIPS - _OUTER_STRIPS
        if is_inner and height > 0 and floor > 0 and blind > _ALL_BLIND_SHARE * len(strip):
            strip[:] = _TOO_NEAR_M
    share = all_blind / len(depths) if len(depths) else 1.0
    is_floor_blind = blind_floor > _BLIND_SHARE * all_floor
    return share if share >= (_BLIND_SHARE if is_floor_blind else _ALL_BLIND_SHARE) else 0.0


@compiled_helper
def _along_rays(rays: Coordinates, depths: NDArray[np.float32], matrix: Floats) -> Coordinates:
    points = np.empty(rays.shape, np.float32)
    for axis in range(3):
        a = np.float32(matrix[axis, 0])
        b = np.float32(matrix[axis, 1])
        c = np.float32(matrix[axis, 2])
        shift = np.float32(matrix[axis, 3])
        for index in range(len(depths)):
            points[axis, index] = (a * rays[0, index] + b * rays[1, index] + c * rays[2, index]) * depths[index] + shift
    return points


def _is_from_depth_camera(scan: CloudScan, pose: Floats, camera_pose: Floats) -> bool:
    """Whether a cloud comes from the camera's own housing, where no lidar has room, and shows nothing behind it."""
    if math.dist(pose[:3, 3].tolist(), camera_pose[:3, 3].tolist()) > _SAME_HOUSING_M:
        return False
    some = scan.points[:: len(scan.points) // 251 + 1]
    return not ((some * (camera_pose[:3, 2] @ pose[:3, :3])).sum(axis=1) < 0).any()


def _cloud_points(scan: CloudScan, pose: Floats, camera_pose: Floats, most: int) -> Coordinates:
    cloud = _read_only(scan.points)
    ahead = camera_pose[:3, 2] @ pose[:3]
    ahead[3] -= camera_pose[:3, 2] @ camera_pose[:3, 3]
    rows = _is_ahead(cloud, ahead.astype(np.float32)).nonzero()[0]
    if len(rows) < _LEAST_CLOUD_POINTS:
        raise GeometryError(
            "no_readings",
            "the cloud has no valid reading before the camera, so the way cannot be called free. "
            "Check that the sensor is not covered, and that it looks where the camera does.",
        )
    return transformed(_pick(cloud, rows, min(len(rows), most)), pose)


@compiled
def _is_ahead(cloud: Points, plane: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Whether each point is a reading that lies before a plane."""
    a, b, c, d = plane
    is_ahead = np.empty(len(cloud), np.bool_)
    for index in range(len(cloud)):
        x = cloud[index, 0]
        y = cloud[index, 1]
        z = cloud[index, 2]
        size = abs(x) + abs(y) + abs(z)  # some lidars put a beam with no echo at their own origin
        is_ahead[index] = (a * x + b * y + c * z + d > 0) & (size > 0) & (size < np.float32(_FARTHEST_M))
    return is_ahead


@compiled
def _pick(cloud: Points, rows: NDArray[np.intp], count: int) -> Coordinates:
    """So many of some rows of a cloud. An even stride could pick the same few beams from each turn of a lidar."""
    points = np.empty((3, count), np.float32)
    stride = len(rows) / count
    for index in range(count):
        jitter = (index * 40503 & 0xFFFF) / 0x10000  # by the golden ratio
        row = np.uint64(rows[int((index + jitter) * stride) if stride > 1 else index])
        for axis in range(3):
            points[axis, index] = cloud[row, axis]
    return points
