"""All that one frame shows: a body for each box, the bodies that no box explains, and the cells where things stand."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.masks import Masks
from tkdnn_ros.images.view import IgnoreMask
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.clusters import Clusters, find_clusters
from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.footprints import MaskPixels, ViewPoints, measure_boxes, measure_unknown
from tkdnn_ros.perception.ground import Coordinates
from tkdnn_ros.perception.objects import Floats, Points, Records
from tkdnn_ros.perception.range_image import RangeImage, nearest_ranges, shape_for
from tkdnn_ros.perception.ranging import camera_position, fit_bodies, frustums_of
from tkdnn_ros.perception.readings import HeightBand, Readings, SensorModel, read_scan, transformed
from tkdnn_ros.perception.scans import FrameGeometry

BODY = np.dtype(
    [
        ("position", "f8", 3),  # of its centre, or NaN
        ("covariance", "f8", (3, 3)),
        ("size", "f8", 3),
        ("heading", "f8"),
        ("sight", "f8"),  # the heading of the line from the camera to it
        ("score", "f8"),
        ("track_id", "i8"),  # -1 while its track is unconfirmed
        ("class_id", "i4"),  # or -1, which is `UNKNOWN_CLASS`
        ("same_as", "i4"),  # the body of another box that shows the same thing, or -1
        ("samples", "f4", (16, 3)),  # some of its readings
        ("is_measured", "?"),  # by the sensor, rather than from the ground and its class's size
        ("is_partial", "?"),  # the image's border, or something nearer, hides where it ends
        ("is_moving", "?"),  # its object moves, or did a moment ago. The filter sets it
        ("stands_free", "?"),  # for a body without a box: it is no piece of something larger
    ],
    align=True,
)
"""One thing as one frame shows it: an upright cuboid."""

_MAX_UNKNOWN = 128
_STEEPEST_GROUND = math.cos(math.radians(60))
_FREE_BESIDE_M = 0.15
_VIEW_SAMPLES = 400  # along each side: enough to leave no gap in a range image
_RING_GAP = 4
_RANGE_MARGIN_M = 0.5
_LEAST_ANGLE = 0.015
_NOTHING_IGNORED = np.zeros((0, 0), bool)
_PARALLAX = 0.15  # radians by which what a camera sees may lie further out for its sensor


class ImageRegion(NamedTuple):
    """The part of an image in which things count."""

    box: tuple[int, int, int, int]
    """Left, top, right and bottom."""
    ignore: IgnoreMask | None = None


class SensorView(NamedTuple):
    """What a depth image or a cloud adds to a frame."""

    sensor: SensorModel
    stamp_ns: int
    ranges: RangeImage
    clusters: Clusters
    """In the ground frame."""
    up: Floats
    """The normal of the fitted ground, in the target frame."""
    origin: Floats
    """The sensor's position in the target frame."""


class Measurement(NamedTuple):
    """One frame in metres."""

    bodies: Records
    """A `BODY` in the target frame for each box, and then one for each small cluster that no box explains."""
    frustums: Records
    """Of the boxes, in the ground frame."""
    geometry: FrameGeometry
    eye: Floats
    """The camera's position in the target frame."""
    field_of_view: RangeImage
    """It has a reading in each direction that the camera sees."""
    view: SensorView | None


def measure(
    boxes: Detections,
    class_sizes: Floats,
    headings: Floats,
    geometry: FrameGeometry,
    region: ImageRegion,
    band: HeightBand,
) -> Measurement:
    """Places a frame in metres, or raises `GeometryError`.

    `class_sizes` has a row for each class, and `headings` the earlier heading of each box's body, or NaN.
    """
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
    yaw = math.atan2(ground[1, 0], ground[0, 0])
    frustums = frustums_of(boxes.xyxy, class_sizes[boxes.class_id], camera, pose, np.array(region.box, np.float64))
    bodies = np.zeros(len(boxes) + _MAX_UNKNOWN * (geometry.scan is not None), BODY)
    track_ids = np.full(len(boxes), -1) if boxes.track_id is None else boxes.track_id
    _start_bodies(bodies, headings, yaw)

    in_view = _field_of_view(camera, region.box)
    count = len(boxes)
    view = None
    if geometry.scan:
        readings = read_scan(geometry.scan, from_target, pose, band)
        to_sensor = _axes_at(pose, readings.origin)
        nearest = nearest_ranges(transformed(readings.points, to_sensor), readings.is_ground, in_view.shape)
        ranges = RangeImage(nearest, to_sensor @ from_target, _RING_GAP if readings.sensor.has_rings else 1)
        projection = _Projection(camera, pose, eye, region)
        clusters, beside = _measure_readings(readings, frustums, boxes.mask, projection, eye, bodies)
        count += len(beside) // 2
        columns, _ = projection.pixels(beside.T.copy())
        clearance = RangeImage(nearest, to_sensor, ranges.gap).clearance(beside)
        _judge_standing_free(
            bodies[len(boxes) : count], columns, clearance, readings.origin, float(readings.band.reach_m)
        )
        up = ground[:3, :3] @ (-readings.plane[0], -readings.plane[1], 1)
        origin = ground[:3, :3] @ readings.origin + ground[:3, 3]
        view = SensorView(readings.sensor, geometry.scan.stamp_ns, ranges, clusters, up, origin)
    fit_bodies(frustums, eye, camera.matrix[0, 0], bodies)
    bodies = bodies[:count]
    _finish_bodies(
        bodies, boxes.class_id.astype(np.int64), boxes.score.astype(np.float64), track_ids.copy(), ground, yaw, eye
    )
    field_of_view = RangeImage(in_view, _axes_at(pose, eye) @ from_target)
    return Measurement(bodies, frustums, geometry, camera_position(camera, geometry.pose), field_of_view, view)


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


class _Projection:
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


def _measure_readings(
    readings: Readings, frustums: Records, masks: Masks | None, projection: _Projection, eye: Floats, bodies: Records
) -> tuple[Clusters, Points]:
    """Clusters the readings in view, and measures the bodies. Also returns the places beside each unknown body."""
    sensor = readings.sensor
    camera = projection.camera
    above = (~readings.is_ground).nonzero()[0]
    points, coordinates, heights, is_in_band = _take(readings.points, readings.heights, readings.is_in_band, above)
    columns, rows = projection.pixels(coordinates)
    is_in_band &= np.isfinite(columns)
    clusters = find_clusters(points, heights, is_in_band, readings.origin, sensor.cell_m)
    seen = ViewPoints(points, heights, columns, rows, clusters.cell_of)
    noise = sensor.noise_m, sensor.noise_per_m2
    order = frustums["distance"].argsort(kind="stable").astype(np.int32)
    sample_area_px = readings.sample_angle**2 * camera.matrix[0, 0] * camera.matrix[1, 1]
    mask_pixels = _mask_pixels(masks, len(frustums))
    measure_boxes(frustums, order, seen, mask_pixels, clusters.cells, eye, sample_area_px, *noise, bodies)
    beside = measure_unknown(seen, clusters.cells, clusters.sizes, readings.origin, *noise, bodies[len(frustums) :])
    return clusters, beside


@compiled
def _take(
    points: Coordinates, heights: NDArray[np.float32], flags: NDArray[np.bool_], indices: NDArray[np.intp]
) -> tuple[Points, Coordinates, NDArray[np.float32], NDArray[np.bool_]]:
    """Some of the points, both as N x 3 and as 3 x N, with their heights and flags."""
    by_point = np.empty((len(indices), 3), np.float32)
    by_axis = np.empty((3, len(indices)), np.float32)
    kept_heights = np.empty(len(indices), np.float32)
    kept_flags = np.empty(len(indices), np.bool_)
    for number in range(len(indices)):
        index = np.uint64(indices[number])
        for axis in range(3):
            by_point[number, axis] = by_axis[axis, number] = points[axis, index]
        kept_heights[number] = heights[index]
        kept_flags[number] = flags[index]
    return by_point, by_axis, kept_heights, kept_flags


def _mask_pixels(masks: Masks | None, count: int) -> MaskPixels:
    """A box whose mask is empty is left to its box."""
    places = np.zeros((count, 5), np.int64)
    pieces = [np.zeros(0, bool)]
    start = 0
    for row, patch in enumerate(masks.patches if masks else ()):
        if patch.words.any():
            pixels = patch.pixels()
            places[row] = start, patch.left, patch.top, pixels.shape[1], pixels.shape[0]
            pieces.append(pixels.ravel())
            start += pixels.size
    return MaskPixels(np.concatenate(pieces), places)


@compiled
def _judge_standing_free(
    bodies: Records, columns: NDArray[np.float32], clearance: NDArray[np.float32], origin: Floats, reach_m: float
) -> None:
    """A body stands free if both places beside it are in view, and nothing was seen there or before them.

    One that the end of the range cuts may go on beyond it. One as flat as a far kerb is a piece of a lidar's ring.
    """
    for row in range(len(bodies)):
        body = bodies[row]
        distance = math.hypot(body.position[0] - origin[0], body.position[1] - origin[1])
        is_within = distance + body.size[0] / 2 < reach_m - _RANGE_MARGIN_M
        body.stands_free = is_within and body.size[2] > _LEAST_ANGLE * distance
        for side in range(2 * row, 2 * row + 2):
            if math.isnan(columns[side]) or clearance[side] < _FREE_BESIDE_M:
                body.stands_free = False


@compiled
def _start_bodies(bodies: Records, headings: Floats, yaw: float) -> None:
    for row in range(len(bodies)):
        bodies[row].same_as = -1
        bodies[row].heading = headings[row] - yaw if row < len(headings) else np.nan


@compiled
def _finish_bodies(
    bodies: Records,
    class_ids: NDArray[np.int64],
    scores: Floats,
    track_ids: NDArray[np.int64],
    pose: Floats,
    yaw: float,
    eye: Floats,
) -> None:
    """Gives each body what its box says, and brings it from the ground frame to the target frame."""
    turned = np.empty((3, 3))
    for row in range(len(bodies)):
        body = bodies[row]
        has_box = row < len(class_ids)
        body.class_id = class_ids[row] if has_box else -1
        body.score = scores[row] if has_box else 1.0
        body.track_id = track_ids[row] if has_box else -1
        body.heading += yaw
        x, y, z = body.position
        body.sight = math.atan2(y - eye[1], x - eye[0]) + yaw
        for i in range(3):
            body.position[i] = pose[i, 0] * x + pose[i, 1] * y + pose[i, 2] * z + pose[i, 3]
            for j in range(3):
                turned[i, j] = 0
                for k in range(3):
                    turned[i, j] += pose[i, k] * body.covariance[k, j]
        for i in range(3):
            for j in range(3):
                body.covariance[i, j] = (
                    turned[i, 0] * pose[j, 0] + turned[i, 1] * pose[j, 1] + turned[i, 2] * pose[j, 2]
                )
        samples = body.samples
        for sample in range(len(samples)):
            a = samples[sample, 0]
            b = samples[sample, 1]
            c = samples[sample, 2]
            for i in range(3):
                samples[sample, i] = pose[i, 0] * a + pose[i, 1] * b + pose[i, 2] * c + pose[i, 3]
