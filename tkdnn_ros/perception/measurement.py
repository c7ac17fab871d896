"""All that one frame shows: a body for each box, the bodies that no box explains, and the cells where things stand."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.images.masks import Masks
from tkdnn_ros.perception.bodies import MaskPixels, measure_boxes
from tkdnn_ros.perception.compiled import Handle, compiled, compiled_helper, norm
from tkdnn_ros.perception.footprints import LARGEST_UNKNOWN_M, extents, fit_unknown, line_of_sight
from tkdnn_ros.perception.frame_view import GroundView, ScanInGround, pixels_in_view
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records
from tkdnn_ros.perception.range_image import clearance
from tkdnn_ros.perception.ranging import fit_bodies, frustums_of

SAMPLES = 16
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
        ("range_m", "f4"),  # from the camera to its centre
        ("samples", "f4", (SAMPLES, 3)),  # some of its readings
        ("is_measured", "?"),  # by the sensor, rather than from the ground and its class's size
        ("is_partial", "?"),  # the image's border, or something nearer, hides where it ends
        ("is_moving", "?"),  # its object moves, or did a moment ago. The filter sets it
        ("stands_free", "?"),  # for a body without a box: it is no piece of something larger
    ],
    align=True,
)
"""One thing as one frame shows it: an upright cuboid."""

_MAX_UNKNOWN = 128
_LEAST_UNKNOWN_READINGS = 6
_LEAST_UNEXPLAINED = 0.3  # of a cluster's cells
_SIDE_GAP_M = 0.1
_SIDE_GAP_ANGLE = 0.05
_FREE_BESIDE_M = 0.15
_RANGE_MARGIN_M = 0.5
_LEAST_ANGLE = 0.015
_NO_MASKS = MaskPixels(np.zeros(0, bool), np.zeros((1, 5), np.int64))


class Boxes(NamedTuple):
    """A frame's `Detections` and the length, width and height of each class, in the types that the loops take."""

    xyxy: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: Indices
    track_ids: NDArray[np.int64]
    masks: MaskPixels
    class_sizes: Floats

    @classmethod
    def of(cls, boxes: Detections, class_sizes: Floats) -> "Boxes":
        """Copies the columns, since a view or a read-only array would be compiled for anew."""
        return cls(
            np.array(boxes.xyxy, np.float32, order="C"),
            np.array(boxes.score, np.float32),
            np.array(boxes.class_id, np.int32),
            np.full(len(boxes), -1) if boxes.track_id is None else np.array(boxes.track_id, np.int64),
            _mask_pixels(boxes.mask) if boxes.mask else _NO_MASKS,
            np.ascontiguousarray(class_sizes),
        )


@compiled
def measure(boxes: Boxes, priors: Floats, details: Handle) -> tuple[Records, Records]:
    """Places a frame's boxes in metres. `priors` are from `object_filter.priors_of`, and `details` are its view's.

    Returns a `BODY` in the target frame for each box, and then one for each small cluster that no box explains.
    Beside them come the boxes' frustums, in the ground frame.
    """
    view, _, ground, _ = details.value
    scan = view.scan
    frustums = frustums_of(boxes.xyxy, boxes.class_ids, boxes.class_sizes, view)
    count = len(frustums)
    bodies: Records = np.zeros(count + min(len(scan.clusters.sizes), _MAX_UNKNOWN), BODY)
    _start_bodies(bodies, frustums, priors, ground)
    if len(scan.points.heights):
        measure_boxes(frustums, boxes.masks, scan, view.eye, bodies)
    beside = _measure_unknown(scan, bodies[count:])
    bodies = bodies[: count + len(beside) // 2]
    _judge_standing_free(bodies[count:], beside, view)
    fit_bodies(frustums, view.eye, view.viewport.optics[0].matrix[0, 0], bodies)
    _finish_bodies(bodies, boxes, ground, view.eye)
    return bodies, frustums


def _mask_pixels(masks: Masks) -> MaskPixels:
    """A box whose mask is empty is left to its box."""
    places = np.zeros((len(masks), 5), np.int64)
    pieces = [np.zeros(0, bool)]
    start = 0
    for row, patch in enumerate(masks.patches):
        if patch.words.any():
            pixels = patch.pixels()
            places[row] = start, patch.left, patch.top, pixels.shape[1], pixels.shape[0]
            pieces.append(pixels.ravel())
            start += pixels.size
    return MaskPixels(np.concatenate(pieces), places)


@compiled_helper
def _measure_unknown(scan: ScanInGround, bodies: Records) -> Points:
    """Measures each small cluster, or what the boxes leave of one.

    Returns two places for each, just beside its cluster. It stands free if the sensor saw past both.
    """
    seen = scan.points
    cells, _, sizes = scan.clusters
    eye = scan.origin
    totals = np.zeros(len(sizes), np.int32)
    unexplained = np.zeros(len(sizes), np.int32)
    starts = np.zeros(len(sizes) + 2, np.int32)
    for cell in cells:
        totals[cell.cluster] += 1
        unexplained[cell.cluster] += cell.body < 0
        starts[cell.cluster + 2] += cell.readings
    for cluster in range(2, len(starts)):
        starts[cluster] += starts[cluster - 1]
    members = np.empty(starts[-1], np.uint32)
    for index in range(len(seen.cell_of)):
        if seen.cell_of[index] >= 0:
            cluster = cells[seen.cell_of[index]].cluster + 1
            members[starts[cluster]] = index
            starts[cluster] += 1

    beside = np.empty((2 * len(bodies), 3), np.float32)
    count = 0
    for cluster in range(len(sizes)):
        is_explained = unexplained[cluster] < _LEAST_UNEXPLAINED * totals[cluster]
        if is_explained or sizes[cluster] < _LEAST_UNKNOWN_READINGS or count == len(bodies):
            continue
        whole = members[starts[cluster] : starts[cluster + 1]]
        sight = line_of_sight(seen.points, whole[:: len(whole) // 16 + 1].copy(), eye)
        near, far, right, left = extents(seen.points, whole, 1, sight)
        if max(far - near, left - right) > 1.5 * LARGEST_UNKNOWN_M:
            continue
        kept = 0
        for index in whole:
            if cells[seen.cell_of[index]].body < 0:
                whole[kept] = index
                kept += 1
        body = bodies[count]
        if kept < _LEAST_UNKNOWN_READINGS or not fit_unknown(whole[:kept], seen, eye, sight, body):
            continue
        middle = (near + far) / 2
        distance = middle - (eye[0] * math.cos(sight) + eye[1] * math.sin(sight))
        noise = scan.noise_m + scan.noise_per_m2 * distance**2
        for axis in range(3):
            body.covariance[axis, axis] = noise**2 + (0.03 + 0.08 * max(body.size[0], body.size[1])) ** 2
        gap = _SIDE_GAP_M + _SIDE_GAP_ANGLE * distance
        for side in range(2):
            across = left + gap if side else right - gap
            beside[2 * count + side, 0] = middle * math.cos(sight) - across * math.sin(sight)
            beside[2 * count + side, 1] = middle * math.sin(sight) + across * math.cos(sight)
            beside[2 * count + side, 2] = body.position[2]
        count += 1
    return beside[: 2 * count]


@compiled_helper
def _judge_standing_free(bodies: Records, beside: Points, view: GroundView) -> None:
    """A body stands free if the two places beside it are in view, and nothing was seen at them or before them.

    One that the end of the range cuts may go on beyond it. One as flat as a far kerb is a piece of a lidar's ring.
    """
    scan = view.scan
    past = clearance(scan.ranges, beside, False)
    columns, _ = pixels_in_view(view.viewport, view.pose, view.eye, beside.T.copy())
    for row in range(len(bodies)):
        body = bodies[row]
        distance = norm(body.position[0] - scan.origin[0], body.position[1] - scan.origin[1])
        is_within = distance + body.size[0] / 2 < scan.reach_m - _RANGE_MARGIN_M
        body.stands_free = is_within and body.size[2] > _LEAST_ANGLE * distance
        for side in range(2 * row, 2 * row + 2):
            if past[side] < _FREE_BESIDE_M or math.isnan(columns[side]):
                body.stands_free = False


@compiled_helper
def _start_bodies(bodies: Records, frustums: Records, priors: Floats, ground: Floats) -> None:
    yaw = math.atan2(ground[1, 0], ground[0, 0])
    for row in range(len(bodies)):
        bodies[row].same_as = -1
    for row in range(len(frustums)):
        bodies[row].heading = priors[row, 0] - yaw
        frustums[row].expected_near = priors[row, 1]
        frustums[row].expected_spread = priors[row, 2]


@compiled_helper
def _finish_bodies(bodies: Records, boxes: Boxes, pose: Floats, eye: Floats) -> None:
    """Gives each body what its box says, and brings it from the ground frame to the target frame."""
    yaw = math.atan2(pose[1, 0], pose[0, 0])
    turned = np.empty((3, 3))
    for row in range(len(bodies)):
        body = bodies[row]
        has_box = row < len(boxes.class_ids)
        body.class_id = boxes.class_ids[row] if has_box else -1
        body.score = boxes.scores[row] if has_box else 1.0
        body.track_id = boxes.track_ids[row] if has_box else -1
        body.heading += yaw
        x, y, z = body.position
        body.sight = math.atan2(y - eye[1], x - eye[0]) + yaw
        body.range_m = math.sqrt((x - eye[0]) ** 2 + (y - eye[1]) ** 2 + (z - eye[2]) ** 2)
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
