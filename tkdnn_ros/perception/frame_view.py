"""What one frame's geometry shows without its boxes: the camera's view, and the ground and clusters of its scan."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.view import IgnoreMask
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.clusters import Clusters, find_clusters
from tkdnn_ros.perception.compiled import Handle, compiled, compiled_helper, norm
from tkdnn_ros.perception.footprints import ViewPoints
from tkdnn_ros.perception.ground import Coordinates, fit_ground
from tkdnn_ros.perception.objects import Floats, Points, Records
from tkdnn_ros.perception.optics import pixel_of
from tkdnn_ros.perception.poses import inverse_pose, moved_point, placed_at, product
from tkdnn_ros.perception.range_image import RangeImage, nearest_ranges, shape_for
from tkdnn_ros.perception.readings import NO_READINGS, Readings, SensorModel, read_scan, transformed
from tkdnn_ros.perception.scans import FrameGeometry

_STEEPEST_GROUND = math.cos(math.radians(60))
_VIEW_SAMPLES = 400  # along each side: enough to leave no gap in a range image
_RING_GAP = 4
_NOTHING_IGNORED = np.zeros((0, 0), bool)
_PARALLAX = 0.15  # radians by which what a camera sees may lie further out for its sensor
_GROUND_M = 0.03  # what is lower belongs to the ground, even in a box
_GROUND_ERROR = 0.004  # what the fitted ground may be off, for each metre of range


class ImageRegion(NamedTuple):
    """The part of an image in which things count."""

    box: tuple[int, int, int, int]
    """Left, top, right and bottom."""
    ignore: IgnoreMask | None = None


class HeightBand(NamedTuple):
    """Where a reading is an obstacle: between two heights above the ground, and within a range."""

    lowest_m: float
    highest_m: float
    reach_m: float
    """0 takes the sensor's."""


class Viewport(NamedTuple):
    """A camera's optics and its `ImageRegion`, for compiled loops."""

    optics: Records
    box: tuple[int, int, int, int]
    ignored: NDArray[np.bool_]
    """For each pixel, or empty."""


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


class GroundView(NamedTuple):
    """A frame in the ground frame, where its boxes are measured."""

    viewport: Viewport
    pose: Floats
    """Of the camera's optical frame."""
    eye: Floats
    """Where the camera's rays start."""
    scan: ScanInGround
    """It serves once, since the boxes mark its clusters."""


class Coverage(NamedTuple):
    """Where a frame looks, and how far its scan saw, in the target frame."""

    pose: Floats
    """Of the camera's optical frame."""
    eye: Floats
    origin: Floats
    """Where the sensor's rays start, or else the camera's."""
    field_of_view: RangeImage
    """It has a reading in each direction that the camera sees."""
    ranges: RangeImage
    sensor: SensorModel


class ViewDetails(NamedTuple):
    """What compiled loops know of a frame's view. Without a scan, it has no readings."""

    in_ground: GroundView
    coverage: Coverage
    ground: Floats
    """The pose of the ground frame."""
    has_scan: bool


class FrameView(NamedTuple):
    """All of one frame that does not wait for its boxes."""

    geometry: FrameGeometry
    sensor: SensorModel
    details: Handle
    """Its `ViewDetails`."""
    up: tuple[float, float, float]
    """The normal of the fitted ground, in the target frame."""
    blind_m: float
    """How far from the robot the ground comes into view."""


def view_frame(geometry: FrameGeometry, region: ImageRegion, band: HeightBand) -> FrameView:
    """Fits the ground of a frame's scan, and clusters what stands on it. Raises `GeometryError`."""
    ground = geometry.ground
    if not ground[2, 2] > _STEEPEST_GROUND:
        raise GeometryError(
            "not_upright",
            "the z axes of target_frame and ground_frame are over 60 degrees apart. Name frames whose z points up.",
        )
    readings = read_scan(geometry.scan, ground, geometry.pose) if geometry.scan else NO_READINGS
    details, up, blind_m = _view(*_fixed_parts(geometry.camera, region), geometry.pose, ground, readings, band)
    return FrameView(geometry, readings.sensor, details, up, blind_m)


@lru_cache(maxsize=64)
def _fixed_parts(camera: CameraModel, region: ImageRegion) -> tuple[Viewport, NDArray[np.float32], Floats]:
    """A region's viewport, the ranges of its field of view, and the directions of the middles of its edges."""
    left, top, right, bottom = region.box
    ignored = region.ignore.pixels(camera.width, camera.height) if region.ignore else _NOTHING_IGNORED
    columns = np.linspace(left, right - 1, _VIEW_SAMPLES)
    rows = np.linspace(top, bottom - 1, _VIEW_SAMPLES)
    directions = camera.directions(np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2))
    shape = shape_for(directions, _PARALLAX)
    in_view = nearest_ranges(np.ascontiguousarray(directions.T, np.float32), np.ones(len(directions), bool), shape)
    x = (left + right) / 2
    y = (top + bottom) / 2
    edges = camera.directions([(left, y), (right - 1, y), (x, top), (x, bottom - 1)])
    return Viewport(camera.optics, region.box, ignored), in_view, edges


@compiled
def _view(
    viewport: Viewport,
    in_view: NDArray[np.float32],
    edges: Floats,
    camera_pose: Floats,
    ground: Floats,
    readings: Readings,
    band: HeightBand,
) -> tuple[Handle, tuple[float, float, float], float]:
    camera = viewport.optics[0]
    sensor = readings.sensor
    from_target = inverse_pose(ground)
    pose = product(from_target, camera_pose)
    eye = moved_point(pose, camera.origin[0], camera.origin[1], camera.origin[2])
    has_scan = readings.points.shape[1] > 0
    origin = readings.origin if has_scan else eye
    reach_m = (band.reach_m or sensor.reach_m) if has_scan else 0.0

    noise = sensor.noise_m, sensor.noise_per_m2
    heights, plane = fit_ground(readings.points, origin, noise, 5 * sensor.cell_m, reach_m, sensor.has_rings)
    is_ground, is_in_band = _classify(readings.points, heights, origin, sensor, band, reach_m)
    to_sensor = inverse_pose(placed_at(pose, origin))
    ranges = nearest_ranges(transformed(readings.points, to_sensor), is_ground, in_view.shape)
    points, coordinates, heights, is_in_band = _above_ground(readings.points, heights, is_ground, is_in_band)
    columns, rows = pixels_in_view(viewport, pose, eye, coordinates)
    clusters = find_clusters(points, heights, is_in_band, columns, origin, sensor.cell_m)

    gap = _RING_GAP if sensor.has_rings else 1
    scan = ScanInGround(
        points=ViewPoints(points, heights, columns, rows, clusters.cell_of),
        clusters=clusters,
        ranges=RangeImage(ranges, to_sensor, gap),
        origin=origin,
        reach_m=reach_m,
        sample_area_px=readings.sample_angle**2 * camera.matrix[0, 0] * camera.matrix[1, 1],
        noise_m=sensor.noise_m,
        noise_per_m2=sensor.noise_per_m2,
    )
    up = moved_point(placed_at(ground, np.zeros(3)), -plane[0], -plane[1], 1.0)
    coverage = Coverage(
        pose=camera_pose,
        eye=moved_point(ground, eye[0], eye[1], eye[2]),
        origin=moved_point(ground, origin[0], origin[1], origin[2]),
        field_of_view=RangeImage(in_view, product(inverse_pose(placed_at(pose, eye)), from_target), 1),
        ranges=RangeImage(ranges, product(to_sensor, from_target), gap),
        sensor=sensor,
    )
    details = ViewDetails(GroundView(viewport, pose, eye, scan), coverage, ground, has_scan)
    return Handle(details), (up[0], up[1], up[2]), _blind_range(edges, pose, eye)


@compiled_helper
def _blind_range(edges: Floats, pose: Floats, eye: Floats) -> float:
    sinking = 0.01
    for edge in edges:
        sinking = max(sinking, -(edge[0] * pose[2, 0] + edge[1] * pose[2, 1] + edge[2] * pose[2, 2]))
    return eye[2] * math.sqrt(max(1 - sinking**2, 0.0)) / sinking + norm(eye[0], eye[1])


@compiled_helper
def _classify(
    points: Coordinates,
    heights: NDArray[np.float32],
    origin: Floats,
    sensor: SensorModel,
    band: HeightBand,
    reach_m: float,
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each reading is of the ground, as one that is NaN is, and whether it is in the band."""
    noise_m = np.float32(sensor.noise_m)
    noise_per_m2 = np.float32(sensor.noise_per_m2)
    lowest_m = np.float32(band.lowest_m)
    ground_m = min(np.float32(_GROUND_M), lowest_m)
    origin_x, origin_y, origin_z = origin
    is_ground = np.empty(len(heights), np.bool_)
    is_in_band = np.empty(len(heights), np.bool_)
    for index in range(len(heights)):
        x = points[0, index] - np.float32(origin_x)
        y = points[1, index] - np.float32(origin_y)
        height = heights[index]
        below = abs(np.float32(origin_z) - height) + abs(points[2, index] - height)
        distance = np.sqrt(x * x + y * y)
        # Noise lies along the ray, so it changes a height by the slope of the ray and that of a ramp.
        noise = (noise_m + noise_per_m2 * (x * x + y * y + below * below)) * below / (distance + below)
        doubt = np.float32(_GROUND_ERROR) * distance + np.float32(3) * noise
        is_high = (height > lowest_m) & (height > np.float32(0.5) * lowest_m + doubt)
        is_ground[index] = not (is_high | (height >= ground_m + doubt))
        is_in_band[index] = is_high & (height < np.float32(band.highest_m)) & (distance < np.float32(reach_m))
    return is_ground, is_in_band


@compiled_helper
def _above_ground(
    points: Coordinates, heights: NDArray[np.float32], is_ground: NDArray[np.bool_], is_in_band: NDArray[np.bool_]
) -> tuple[Points, Coordinates, NDArray[np.float32], NDArray[np.bool_]]:
    """The readings that are not of the ground: as N x 3, as 3 x N, their heights, and whether they are in the band."""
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
    return by_point, by_axis, kept_heights, kept_flags


@compiled_helper
def pixels_in_view(
    viewport: Viewport, pose: Floats, eye: Floats, points: Coordinates
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The columns and rows of points, for a camera at this pose. A column is NaN outside its region or on the mask."""
    optics, (left, top, right, bottom), ignored = viewport
    camera = optics[0]
    to_image = product(camera.rotation, inverse_pose(placed_at(pose, eye)))
    homogeneous = transformed(points, product(camera.matrix, to_image) if camera.is_ideal else to_image)
    for index in range(0 if camera.is_ideal else points.shape[1]):
        x, y, z = homogeneous[:, index]
        homogeneous[0, index], homogeneous[1, index] = pixel_of(camera, np.float64(x), np.float64(y), np.float64(z))
        homogeneous[2, index] = 1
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
