"""The readings of a depth image or a cloud, in the two forms that the rest works on.

They are points of the ground frame, each with its height above the fitted ground. They are also a range image of how
far the sensor saw in each direction, which tells space that was seen to be free from space that was not seen.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.ground import Coordinates, fit_ground
from tkdnn_ros.perception.objects import Floats, Points
from tkdnn_ros.perception.scans import CloudScan, DepthScan, Scan

_SAMPLE_ANGLE = 0.0135  # radians between the samples of a depth image: four on a post of 7 x 40 cm at 6 m
_FARTHEST_M = 1000.0
_GROUND_M = 0.03  # what is lower belongs to the ground, even in a box
_GROUND_ERROR = 0.004  # what the fitted ground may be off, for each metre of range
_FLOOR_REACH_M = 3.0
_BLIND_SHARE = 2 / 3
_ALL_BLIND_SHARE = 0.97
_STRIPS = 10  # of a depth image, side by side
_OUTER_STRIPS = 2  # at each side may lie outside the sensor's view, if its image was aligned to a camera's
_TOO_NEAR_M = 0.2
_LEAST_CLOUD_POINTS = 10
_SAME_HOUSING_M = 0.08

_BIN_ANGLE = 0.01  # radians. The bins are those of a stereographic projection about the camera's axis.
_OPEN = 1e6
_GROUND = 4096.0  # is added to a range of the ground, so that any other reading in its bin is the smaller
_GRAZING_M = 0.1  # a place just above the ground is free if a ray meets the ground beside it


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
    reach_m: float
    plane: Floats
    """a, b and c of the ground's z = a x + b y + c."""
    points: Coordinates
    """NaN for a sample with no reading, which counts as ground."""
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
        sensor = DEPTH_CAMERA if _is_from_depth_camera(scan, pose, camera_pose) else LIDAR
        origin = pose[:3, 3].copy()
        points = _cloud_points(scan, pose, camera_pose, sensor.most_points)
        sample_angle = 0.0
    reach_m = band.reach_m or sensor.reach_m
    limits = np.array([sensor.noise_m, sensor.noise_per_m2, band.lowest_m, band.highest_m, reach_m])
    plane, heights, is_ground, is_in_band = _stand_on_ground(points, origin, limits, sensor.cell_m, sensor.has_rings)
    return Readings(sensor, origin, sample_angle, float(reach_m), plane, points, heights, is_ground, is_in_band)


@compiled
def _stand_on_ground(
    points: Coordinates, origin: Floats, limits: Floats, cell_m: float, has_rings: bool
) -> tuple[Floats, NDArray[np.float32], NDArray[np.bool_], NDArray[np.bool_]]:
    """`limits` are the sensor's two terms of noise, and then the `HeightBand`."""
    heights, plane = fit_ground(points, origin, (limits[0], limits[1]), 5 * cell_m, limits[4], has_rings)
    is_ground, is_in_band = _classify(points, heights, origin.astype(np.float32), limits.astype(np.float32))
    return plane, heights, is_ground, is_in_band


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


@compiled_helper
def _classify(
    points: Coordinates,
    heights: NDArray[np.float32],
    origin: NDArray[np.float32],
    limits: NDArray[np.float32],
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    noise_m, noise_per_m2, lowest_m, highest_m, reach_m = limits
    is_ground = np.empty(len(heights), np.bool_)
    is_in_band = np.empty(len(heights), np.bool_)
    ground_m = min(np.float32(_GROUND_M), lowest_m)
    for index in range(len(heights)):
        x = points[0, index] - origin[0]
        y = points[1, index] - origin[1]
        height = heights[index]
        below = abs(origin[2] - height) + abs(points[2, index] - height)
        distance = np.sqrt(x * x + y * y)
        # Noise lies along the ray, so it changes a height by the slope of the ray and that of a ramp.
        noise = (noise_m + noise_per_m2 * (x * x + y * y + below * below)) * below / (distance + below)
        doubt = np.float32(_GROUND_ERROR) * distance + np.float32(3) * noise
        is_high = (height > lowest_m) & (height > np.float32(0.5) * lowest_m + doubt)
        is_ground[index] = not (is_high | (height >= ground_m + doubt))
        is_in_band[index] = is_high & (height < highest_m) & (distance < reach_m)
    return is_ground, is_in_band


def _depth_points(scan: DepthScan, pose: Floats, origin: Floats) -> tuple[Coordinates, float]:
    lattice = _lattice(scan.model)
    pixels = scan.image.pixels
    if scan.image.inverse or not pixels.dtype.isnative:
        pixels = scan.image.metres().astype(np.float32)
    pixels = _read_only(pixels).reshape(-1)
    unit_m = np.float32(1.0 if pixels.dtype.kind == "f" else 0.001)
    depths = _sample(pixels, unit_m, scan.image.width, lattice.places)
    matrix = pose.copy()
    matrix[:3, 3] = origin
    _judge_blindness(depths, lattice, matrix)
    return _along_rays(lattice.rays, depths, matrix), lattice.angle


@compiled
def _along_rays(rays: Coordinates, depths: NDArray[np.float32], matrix: Floats) -> Coordinates:
    points = np.empty(rays.shape, np.float32)
    for axis in range(3):
        for index in range(len(depths)):
            points[axis, index] = rays[axis, index] * depths[index]
    return transformed(points, matrix)


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """The array as it would lie in a message, so that one compiled version of a loop serves."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


class _Lattice(NamedTuple):
    places: NDArray[np.uint32]
    rays: Coordinates
    starts: NDArray[np.intp]
    """Of each strip's samples, and their end."""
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
    strips = columns * _STRIPS // model.width
    kept = np.flatnonzero(is_inner)[strips[is_inner].argsort(kind="stable")]
    return _Lattice(
        places=(rows * model.width + columns)[kept].astype(np.uint32),
        rays=np.ascontiguousarray(directions[kept].T / along[kept], np.float32),
        starts=np.searchsorted(strips[kept], range(_STRIPS + 1)),
        angle=stride / focal,
    )


@compiled
def _sample(pixels: NDArray[Any], unit_m: np.float32, width: int, places: NDArray[np.uint32]) -> NDArray[np.float32]:
    """The depth of each sample that a neighbouring pixel bears out, or NaN."""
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
        depths[index] = depth if is_read else np.float32(np.nan)
    return depths


def _judge_blindness(depths: NDArray[np.float32], lattice: _Lattice, pose: Floats) -> None:
    """Refuses an image that is mostly blind, and fills a strip that is blind from top to bottom with a near thing.

    Open space gives no readings either, so most of the image may lack them while the floor has its own.
    """
    blind, blindest = _count_blind(depths, lattice.starts)
    if blindest <= _ALL_BLIND_SHARE and blind < _BLIND_SHARE * len(depths):
        return
    is_blind = np.isnan(depths)
    sinking = -transformed(lattice.rays, pose * (1, 1, 1, 0))[2]
    meets_floor = sinking * max(_FLOOR_REACH_M, 4 * pose[2, 3]) > abs(pose[2, 3])
    is_floor_blind = np.count_nonzero(is_blind & meets_floor) > _BLIND_SHARE * np.count_nonzero(meets_floor)
    if blind >= _ALL_BLIND_SHARE * len(depths) or (is_floor_blind and blind >= _BLIND_SHARE * len(depths)):
        raise GeometryError(
            "no_readings",
            f"{blind / max(len(depths), 1):.0%} of the depth image has no valid reading, so the way cannot be called "
            "free. Check that the sensor is not covered, and that nothing is too near to it.",
        )
    for number in range(_OUTER_STRIPS, _STRIPS - _OUTER_STRIPS):
        strip = slice(*lattice.starts[number : number + 2])
        if pose[2, 3] > 0 and meets_floor[strip].any() and is_blind[strip].mean() > _ALL_BLIND_SHARE:
            depths[strip] = _TOO_NEAR_M


@compiled
def _count_blind(depths: NDArray[np.float32], starts: NDArray[np.intp]) -> tuple[int, float]:
    """The number of samples with no reading, and their largest share of a strip."""
    total = 0
    blindest = 0.0
    for number in range(_STRIPS):
        strip = depths[starts[number] : starts[number + 1]]
        count = 0
        for index in range(len(strip)):
            count += math.isnan(strip[index])
        total += count
        if _OUTER_STRIPS <= number < _STRIPS - _OUTER_STRIPS:
            blindest = max(blindest, count / max(len(strip), 1))
    return total, blindest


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


class RangeImage(NamedTuple):
    """The nearest reading in each direction, or infinity where there was none."""

    ranges: NDArray[np.float32]
    from_target: Floats
    """The 4 x 4 matrix that takes points of the target frame to the sensor's origin and the camera's axes."""
    gap: int
    """How many rows apart its readings may lie."""


def shape_for(directions: Floats, margin: float) -> tuple[int, int]:
    """The rows and columns that hold N x 3 unit vectors of the optical frame, and a margin in radians."""
    across, down = np.nanmax(np.abs(2 * directions[:, :2] / (1 + directions[:, 2:].clip(0))), axis=0) + margin
    return 2 * math.ceil(down / _BIN_ANGLE) + 4, 2 * math.ceil(across / _BIN_ANGLE) + 4


@compiled
def nearest_ranges(points: Coordinates, is_ground: NDArray[np.bool_], shape: tuple[int, int]) -> NDArray[np.float32]:
    """The `ranges`, in so many rows and columns, of points that are given from the sensor along the camera's axes."""
    bins = np.empty(len(is_ground), np.uint32)
    distances = np.empty(len(is_ground), np.float32)
    for index in range(len(bins)):
        place, distance = _bin(points[0, index], points[1, index], points[2, index], shape)
        bins[index] = place
        distances[index] = distance + np.float32(_GROUND) * np.float32(is_ground[index])
    ranges = np.empty(shape[0] * shape[1], np.float32)
    for place in range(len(ranges)):
        ranges[place] = np.inf
    for index in range(len(bins)):
        ranges[bins[index]] = min(ranges[bins[index]], distances[index])
    ranges[0] = np.inf
    return ranges.reshape(shape)


@compiled
def clearance(image: RangeImage, points: Points, is_strict: bool) -> NDArray[np.float32]:
    """How far a sensor saw past each of N x 3 points of the target frame.

    That is about 0 for a point on a surface, negative for a hidden one, and NaN where the sensor had no reading.
    The ground hides nothing, unless `is_strict`. Then rays must also have passed both above and below a point.
    """
    ranges, to_sensor, gap = image
    past = np.empty(len(points), np.float32)
    for index in range(len(points)):
        past[index] = np.nan
        a = points[index, 0]
        b = points[index, 1]
        c = points[index, 2]
        x = np.float32(to_sensor[0, 0] * a + to_sensor[0, 1] * b + to_sensor[0, 2] * c + to_sensor[0, 3])
        y = np.float32(to_sensor[1, 0] * a + to_sensor[1, 1] * b + to_sensor[1, 2] * c + to_sensor[1, 3])
        z = np.float32(to_sensor[2, 0] * a + to_sensor[2, 1] * b + to_sensor[2, 2] * c + to_sensor[2, 3])
        place, distance = _bin(x, y, z, ranges.shape)
        if place == 0:
            continue
        row = place // ranges.shape[1]
        column = place - row * ranges.shape[1]
        # The neighbours count too, since a small error of the pose moves a ray off the edge of a thing.
        level = _nearest_in_row(ranges, row, column, is_strict)
        above = below = np.inf
        for step in range(1, gap + 1):
            if step == 1 or (level == np.inf and above == np.inf):
                above = _nearest_in_row(ranges, row - step, column, is_strict)
            if step == 1 or (level == np.inf and below == np.inf):
                below = _nearest_in_row(ranges, row + step, column, is_strict)
        nearest = min(level, above, below)
        if nearest < np.inf and (level < np.inf or max(above, below) < np.inf or not is_strict):
            past[index] = nearest - distance
    return past


@compiled_helper
def _nearest_in_row(ranges: NDArray[np.float32], row: int, column: int, is_strict: bool) -> float:
    nearest = np.inf
    inside = min(max(row, 0), len(ranges) - 1)  # the rim is empty
    for step in range(3):
        value = ranges[inside, column - 1 + step]
        past_ground = value - (_GROUND - _GRAZING_M) if is_strict else value + _OPEN
        nearest = min(nearest, value if value < _GROUND else past_ground)
    return nearest


@compiled_helper
def _bin(x: np.float32, y: np.float32, z: np.float32, shape: tuple[int, ...]) -> tuple[int, np.float32]:
    """A point's bin, counted row by row, and its distance. The bin is 0 outside the image, and on its rim."""
    distance = np.sqrt(x * x + y * y + z * z)
    scale = np.float32(2 / _BIN_ANGLE) / (distance + z)
    down = y * scale
    across = x * scale
    is_inside = (abs(down) < np.float32(shape[0] / 2 - 1)) & (abs(across) < np.float32(shape[1] / 2 - 1))
    row = np.int32(down + np.float32(shape[0] / 2))
    column = np.int32(across + np.float32(shape[1] / 2))
    return int(row * shape[1] + column) if is_inside else 0, distance
