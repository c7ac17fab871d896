"""What one frame's geometry shows without its boxes: the camera's view, and the ground and clusters of its scan."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.view import IgnoreMask
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.footprints import ViewPoints
from tkdnn_ros.perception.ground import Coordinates
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records
from tkdnn_ros.perception.ranging import camera_position
from tkdnn_ros.perception.readings import (
    HeightBand,
    RangeImage,
    Readings,
    SensorModel,
    nearest_ranges,
    read_scan,
    shape_for,
    transformed,
)
from tkdnn_ros.perception.scans import FrameGeometry

_STEEPEST_GROUND = math.cos(math.radians(60))
_VIEW_SAMPLES = 400  # along each side: enough to leave no gap in a range image
_RING_GAP = 4
_NOTHING_IGNORED = np.zeros((0, 0), bool)
_PARALLAX = 0.15  # radians by which what a camera sees may lie further out for its sensor

CELL = np.dtype(
    [
        ("x", "f4"),  # of its reading that is nearest to the sensor
        ("y", "f4"),
        ("low", "f4"),  # the z of its lowest and highest readings
        ("high", "f4"),
        ("ground", "f4"),
        ("readings", "i4"),
        ("cluster", "i4"),
        ("body", "i4"),  # the box that explains it, or -1
    ]
)
"""A column of the grid in which something stands."""

_MAX_BLOCKS_A_SIDE = 600
_HALF_SIDE = 1 << 15  # in cells: further than any reading lies
_GAP_PER_M = 0.02  # readings of one surface lie further apart with range


class ImageRegion(NamedTuple):
    """The part of an image in which things count."""

    box: tuple[int, int, int, int]
    """Left, top, right and bottom."""
    ignore: IgnoreMask | None = None


class Projection:
    """From the ground frame to the pixels of a camera's region."""

    def __init__(self, camera: CameraModel, pose: Floats, eye: Floats, region: ImageRegion) -> None:
        self.camera = camera
        self._box = region.box
        self._ignored = region.ignore.pixels(camera.width, camera.height) if region.ignore else _NOTHING_IGNORED
        self._matrix = camera.rotation @ _axes_at(pose, eye)[:3]
        if camera.lens.is_ideal:
            self._matrix = camera.matrix @ self._matrix

    def pixels(self, points: Coordinates) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The columns and rows. A column is NaN outside the region, and on its mask."""
        homogeneous = transformed(points, self._matrix)
        if not self.camera.lens.is_ideal:
            with np.errstate(all="ignore"):
                homogeneous[:2] = self.camera.columns_and_rows(*homogeneous)
            homogeneous[2] = 1
        return _inside_region(homogeneous, *self._box, self._ignored)


class Clusters(NamedTuple):
    """The occupied cells of one scan, in the ground frame."""

    cells: Records
    cell_of: Indices
    """For each reading, its cell or -1."""
    sizes: Indices
    """The number of readings in each cluster."""


class ScanInGround(NamedTuple):
    """What the boxes of a frame are measured on, in the ground frame."""

    points: ViewPoints
    clusters: Clusters
    ranges: RangeImage
    origin: Floats
    reach_m: float
    sample_area_px: float
    """How much of the image one reading stands for, or 0 where that is not known."""
    noise_m: float
    noise_per_m2: float


class SensorView(NamedTuple):
    """What a depth image or a cloud adds to a frame. All but `in_ground` is in the target frame."""

    sensor: SensorModel
    stamp_ns: int
    ranges: RangeImage
    up: Floats
    """The normal of the fitted ground."""
    origin: Floats
    in_ground: ScanInGround
    projection: Projection


class FrameView(NamedTuple):
    """All of one frame that does not wait for its boxes. It serves once, since those mark its clusters."""

    geometry: FrameGeometry
    region: ImageRegion
    pose_in_ground: Floats
    """Of the camera's optical frame."""
    eye_in_ground: Floats
    eye: Floats
    """The camera's position in the target frame."""
    blind_m: float
    """How far from the robot the ground comes into view."""
    field_of_view: RangeImage
    """It has a reading in each direction that the camera sees."""
    scan: SensorView | None


def view_frame(geometry: FrameGeometry, region: ImageRegion, band: HeightBand) -> FrameView:
    """Fits the ground of a frame's scan, and clusters what stands on it. Raises `GeometryError`."""
    camera = geometry.camera
    ground = geometry.ground
    if not ground[2, 2] > _STEEPEST_GROUND:
        raise GeometryError(
            "not_upright",
            "the z axes of target_frame and ground_frame are over 60 degrees apart. Name frames whose z points up.",
        )
    from_target = inverse_pose(ground)
    pose = from_target @ geometry.pose
    eye = camera_position(camera, pose)
    in_view = _field_of_view(camera, region.box)
    field_of_view = RangeImage(in_view, _axes_at(pose, eye) @ from_target, 1)
    scan = None
    if geometry.scan:
        readings = read_scan(geometry.scan, from_target, pose, band)
        projection = Projection(camera, pose, eye, region)
        in_ground = _cluster(readings, projection, pose, in_view.shape)
        scan = SensorView(
            sensor=readings.sensor,
            stamp_ns=geometry.scan.stamp_ns,
            ranges=in_ground.ranges._replace(from_target=in_ground.ranges.from_target @ from_target),
            up=ground[:3, :3] @ (-readings.plane[0], -readings.plane[1], 1),
            origin=ground[:3, :3] @ readings.origin + ground[:3, 3],
            in_ground=in_ground,
            projection=projection,
        )
    eye_in_target = camera_position(camera, geometry.pose)
    blind_m = _blind_range(_edge_directions(camera, region.box), pose, eye)
    return FrameView(geometry, region, pose, eye, eye_in_target, blind_m, field_of_view, scan)


@lru_cache(maxsize=64)
def _edge_directions(camera: CameraModel, box: tuple[int, int, int, int]) -> Floats:
    left, top, right, bottom = box
    x = (left + right) / 2
    y = (top + bottom) / 2
    return camera.directions([(left, y), (right - 1, y), (x, top), (x, bottom - 1)])


def _blind_range(edges: Floats, pose: Floats, eye: Floats) -> float:
    x, y, height = eye.tolist()
    sinking = max(-min((edges @ pose[2, :3]).tolist()), 0.01)
    return height * math.sqrt(max(1 - sinking**2, 0)) / sinking + math.hypot(x, y)


def _cluster(readings: Readings, projection: Projection, pose: Floats, shape: tuple[int, int]) -> ScanInGround:
    sensor = readings.sensor
    to_sensor = _axes_at(pose, readings.origin)
    flags = readings.is_ground, readings.is_in_band
    nearest, points, coordinates, heights, is_in_band = _sift(
        readings.points, readings.heights, flags, to_sensor, shape
    )
    columns, rows = projection.pixels(coordinates)
    clusters = Clusters(*_find_clusters(points, heights, is_in_band, columns, readings.origin, sensor.cell_m))
    matrix = projection.camera.matrix
    return ScanInGround(
        points=ViewPoints(points, heights, columns, rows, clusters.cell_of),
        clusters=clusters,
        ranges=RangeImage(nearest, to_sensor, _RING_GAP if sensor.has_rings else 1),
        origin=readings.origin,
        reach_m=readings.reach_m,
        sample_area_px=float(readings.sample_angle**2 * matrix[0, 0] * matrix[1, 1]),
        noise_m=sensor.noise_m,
        noise_per_m2=sensor.noise_per_m2,
    )


@compiled
def inverse_pose(pose: Floats) -> Floats:
    """The inverse of a rigid motion's 4 x 4 matrix."""
    inverse = np.zeros((4, 4))
    inverse[3, 3] = 1
    for row in range(3):
        for column in range(3):
            inverse[row, column] = pose[column, row]
            inverse[row, 3] -= pose[column, row] * pose[column, 3]
    return inverse


@compiled
def _axes_at(pose: Floats, origin: Floats) -> Floats:
    """The matrix into a frame that has a pose's axes, and another origin."""
    moved = pose.copy()
    for axis in range(3):
        moved[axis, 3] = origin[axis]
    return inverse_pose(moved)


@lru_cache(maxsize=64)
def _field_of_view(camera: CameraModel, box: tuple[int, int, int, int]) -> NDArray[np.float32]:
    columns = np.linspace(box[0], box[2] - 1, _VIEW_SAMPLES)
    rows = np.linspace(box[1], box[3] - 1, _VIEW_SAMPLES)
    directions = camera.directions(np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2))
    shape = shape_for(directions, _PARALLAX)
    return nearest_ranges(np.ascontiguousarray(directions.T, np.float32), np.ones(len(directions), bool), shape)


@compiled
def _inside_region(
    homogeneous: Coordinates, left: int, top: int, right: int, bottom: int, ignored: NDArray[np.bool_]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    columns = np.empty(homogeneous.shape[1], np.float32)
    rows = np.empty(len(columns), np.float32)
    for index in range(len(columns)):
        column = homogeneous[0, index] / homogeneous[2, index]
        row = homogeneous[1, index] / homogeneous[2, index]
        is_inside = (column >= left - 0.5) & (column < right - 0.5) & (row >= top - 0.5) & (row < bottom - 0.5)
        columns[index] = column if is_inside & (homogeneous[2, index] > 0) else np.float32(np.nan)
        rows[index] = row
    for index in range(len(columns) if len(ignored) else 0):
        if not math.isnan(columns[index]) and ignored[int(rows[index] + 0.5), int(columns[index] + 0.5)]:
            columns[index] = np.nan
    return columns, rows


@compiled
def _sift(
    points: Coordinates,
    heights: NDArray[np.float32],
    flags: tuple[NDArray[np.bool_], NDArray[np.bool_]],
    to_sensor: Floats,
    shape: tuple[int, int],
) -> tuple[NDArray[np.float32], Points, Coordinates, NDArray[np.float32], NDArray[np.bool_]]:
    """The range image of all readings, and those above the ground: as N x 3, as 3 x N, their heights and their band."""
    is_ground, is_in_band = flags
    count = 0
    for index in range(len(is_ground)):
        count += not is_ground[index]
    by_point = np.empty((count, 3), np.float32)
    by_axis = np.empty((3, count), np.float32)
    kept_heights = np.empty(count, np.float32)
    kept_flags = np.empty(count, np.bool_)
    number = 0
    for index in range(len(is_ground)):
        if not is_ground[index]:
            for axis in range(3):
                by_point[number, axis] = by_axis[axis, number] = points[axis, index]
            kept_heights[number] = heights[index]
            kept_flags[number] = is_in_band[index]
            number += 1
    return nearest_ranges(transformed(points, to_sensor), is_ground, shape), by_point, by_axis, kept_heights, kept_flags


@compiled
def _find_clusters(
    points: Points,
    heights: NDArray[np.float32],
    is_in_band: NDArray[np.bool_],
    columns: NDArray[np.float32],
    origin: Floats,
    cell_m: float,
) -> tuple[Records, Indices, Indices]:
    """The `Clusters` of the readings in the band and in view: they are thinned to a grid, whose touching cells join."""
    counts = np.empty(len(points), np.bool_)
    total = 0
    for index in range(len(points)):
        counts[index] = is_in_band[index] and not math.isnan(columns[index])
        total += counts[index]
    slots = 2
    while slots <= 2 * total:
        slots *= 2
    cells = np.empty(total, CELL)
    table = np.zeros(slots, np.uint32)
    count, cell_of = _fill_cells(points, heights, counts, origin.astype(np.float32), cell_m, table, cells)
    return cells[:count], cell_of, _join_cells(cells[:count], origin, 2 * cell_m)


@compiled_helper
def _fill_cells(
    points: Points,
    heights: NDArray[np.float32],
    counts: NDArray[np.bool_],
    origin: NDArray[np.float32],
    cell_m: float,
    table: NDArray[np.uint32],
    cells: Records,
) -> tuple[int, Indices]:
    """`table` is a hash table of the cells' numbers, from 1, since a whole grid would grow with the range."""
    scale = 1 / cell_m
    keys = np.empty(len(cells), np.int64)
    cell_of = np.empty(len(points), np.int32)
    count = 0
    for index in range(len(points)):
        cell_of[index] = -1
        if not counts[index]:
            continue
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        key = int(x * scale + _HALF_SIDE) * 2 * _HALF_SIDE + int(y * scale + _HALF_SIDE)
        slot = np.uint64(key * 0x61C8864680B583EB >> 40 & len(table) - 1)
        while table[slot] and keys[table[slot] - 1] != key:
            slot = np.uint64(int(slot) + 1 & len(table) - 1)
        if not table[slot]:
            keys[count] = key
            cell = cells[count]
            cell.x = x
            cell.y = y
            cell.low = z
            cell.high = z
            cell.ground = z - heights[index]
            cell.readings = 0
            cell.body = -1
            count += 1
            table[slot] = count
        number = np.uint64(table[slot] - 1)
        cell = cells[number]
        is_nearer = (x - cell.x) * (x - origin[0]) + (y - cell.y) * (y - origin[1]) < 0
        cell.x = x if is_nearer else cell.x
        cell.y = y if is_nearer else cell.y
        cell.low = min(cell.low, z)
        cell.high = max(cell.high, z)
        cell.readings += 1
        cell_of[index] = number
    return count, cell_of


@compiled_helper
def _join_cells(cells: Records, origin: Floats, block_m: float) -> Indices:
    """Numbers each cell's cluster, by union-find on a coarser grid of blocks. Returns each cluster's readings."""
    left = right = origin[0]
    near = far = origin[1]
    for cell in cells:
        left = min(left, cell.x)
        right = max(right, cell.x)
        near = min(near, cell.y)
        far = max(far, cell.y)
    block_m = max(block_m, max(right - left, far - near) / _MAX_BLOCKS_A_SIDE)
    rows = int((right - left) / block_m) + 1
    columns = int((far - near) / block_m) + 1
    first = np.full(rows * columns, -1, np.int32)
    parent = np.empty(len(cells), np.int32)
    for index in range(len(cells)):
        cell = cells[index]
        row = int((cell.x - left) / block_m)
        column = int((cell.y - near) / block_m)
        parent[index] = first[row * columns + column]
        if parent[index] >= 0:
            continue
        parent[index] = index
        distance = math.sqrt((cell.x - origin[0]) ** 2 + (cell.y - origin[1]) ** 2)
        reach = int(_GAP_PER_M * distance / block_m) + 1
        ours = parent[index]
        for other_row in range(max(row - reach, 0), min(row + reach + 1, rows)):
            for other_column in range(max(column - reach, 0), min(column + reach + 1, columns)):
                other = first[other_row * columns + other_column]
                if other >= 0:
                    theirs = _root(parent, other)
                    parent[max(ours, theirs)] = min(ours, theirs)
                    ours = min(ours, theirs)
        first[row * columns + column] = index
    sizes = np.zeros(len(cells), np.int32)
    count = 0
    for index in range(len(cells)):
        root = _root(parent, parent[index])
        if root == index:
            cells[index].cluster = count
            count += 1
        cells[index].cluster = cells[root].cluster
        sizes[cells[index].cluster] += cells[index].readings
    return sizes[:count]


@compiled_helper
def _root(parent: Indices, index: int) -> int:
    while parent[index] != index:
        parent[index] = parent[parent[index]]
        index = parent[index]
    return index
