"""Places boxes in metres with one camera alone: from their edges, the ground and their class's size.

All is in the ground frame, whose z axis points up and whose x axis is the robot's. A body is an upright cuboid. At a
given heading each constraint is linear in its centre and size, so a few hypotheses are tried and merged by their fit.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper, norm
from tkdnn_ros.perception.frame_view import GroundView
from tkdnn_ros.perception.objects import Floats, Indices, Records
from tkdnn_ros.perception.optics import directions_of

FRUSTUM = np.dtype(
    [
        ("box", "f8", 4),  # left, top, right and bottom, in the calibration's pixels
        ("normals", "f8", (4, 3)),  # of the edges' planes, inwards, clockwise from the foot: foot, side, head, side
        ("is_cut", "u1", 4),  # the edge is the image's border, and the body may go on behind it
        ("centre", "f8", 3),  # the unit vector through the middle
        ("away", "f8", 3),  # the axis along which range is measured: level, unless the view is steep
        ("opening", "f8", 2),  # the box's height and width, at one metre
        ("drop", "f8"),  # how far the foot's edge is below the camera, at one metre
        ("class_size", "f8", 3),  # or NaN
        ("distance", "f8"),  # a first guess, or NaN
        ("spread", "f8"),  # the standard deviation of that guess's logarithm
        ("expected_near", "f8"),  # the range at which its track's object should begin, or NaN
        ("expected_spread", "f8"),  # and the standard deviation of that
    ],
    align=True,
)
"""A box as the space that it covers, with its apex in the camera."""

_BORDER = 0.008  # of the image's side, and a pixel more: detectors stop a little short of the border
_STEEP = math.sin(math.radians(60))
# Two places on each edge, clockwise from the left one, and then the centre, in shares of the box.
_PLACES = np.array([[0, 3], [0, 1], [1, 0], [3, 0], [4, 1], [4, 3], [3, 4], [1, 4], [2, 2]]) / 4
_SHARE_IN_VIEW = 0.7  # of a body, for each edge that the border cuts
_LEAST_DROP = 0.02  # nearer to the horizon, a tilt of one degree hides where a foot stands

_GROUND_NOISE_M = 0.03
_GROUND_TILT = 0.012
"""How far the true ground is from the plane of the transforms: metres, and radians more."""
_EDGE_NOISE_PX = 1.0
_EDGE_NOISE_SHARE = 0.02
_LEAST_HIDDEN = 0.1  # shares of a body that the border cuts
_HIDDEN_SPREAD = 0.3
_TOUCHING = 0.05  # of the nearer box's width
_PERSISTENCE = 4.0  # an occlusion lasts for many frames and would look like motion, so it weighs more than noise
_LIFT_GATE = 3.0  # this many standard deviations above the ground, a body is as likely to stand on something

# Six headings at the class's size, of which the robot's own is the likeliest, as on a road or in an aisle. Two more
# are for an odd size, such as a child's, and the last is for any pose on the ground, such as that of a fallen person.
_CHANCES = np.array([0.5, 0.08, 0.08, 0.17, 0.08, 0.08, 0.005, 0.005, 0.002])
_USUAL_HYPOTHESES = 6
_ANY_POSE = 8
_ODD_SPREAD = 0.3
_SIDE_SPREAD = np.array([0.15, 0.15, 0.03])  # how much members of a class differ in each side alone

_HYPOTHESIS = np.dtype(
    [
        ("mean", "f8", 6),  # the centre from the camera; length, width and height
        ("covariance", "f8", (6, 6)),
        ("heading", "f8"),
        ("surprise", "f8"),  # the sum of its constraints' squared errors, in standard deviations
        ("vagueness", "f8"),  # the product of their variances
        ("weight", "f8"),
        ("rows", "f8", (5, 6)),  # of the constraints: one for each edge, and one for the ground
        ("hidden", "f8", 4),  # the share of the body that lies behind the border at each edge
    ]
)


@compiled_helper
def frustums_of(xyxy: NDArray[np.float32], class_ids: Indices, class_sizes: Floats, view: GroundView) -> Records:
    """A `FRUSTUM` for each of N x 4 boxes. `class_sizes` has a row for each class."""
    frustums = np.zeros(len(xyxy), FRUSTUM)
    for row in range(len(frustums)):
        for axis in range(3):
            frustums[row].class_size[axis] = class_sizes[class_ids[row], axis]
    directions = directions_of(view.viewport.optics, _edge_pixels(xyxy, view.viewport.box, frustums))
    _turn(directions, view.pose)
    _shape_frustums(frustums, directions, view.eye[2])
    return frustums


@compiled_helper
def _edge_pixels(xyxy: NDArray[np.float32], view: tuple[int, ...], frustums: Records) -> Floats:
    """Notes each box and its cut edges, and gives the pixels of its `_PLACES`."""
    pixels = np.empty((len(xyxy) * len(_PLACES), 2))
    for row in range(len(xyxy)):
        frustum = frustums[row]
        for axis in range(2):
            border = 1 + _BORDER * (view[axis + 2] - view[axis])
            frustum.is_cut[axis] = xyxy[row, axis] <= view[axis] + border
            frustum.is_cut[axis + 2] = xyxy[row, axis + 2] >= view[axis + 2] - border
            start = max(xyxy[row, axis], view[axis])
            extent = max(min(xyxy[row, axis + 2], view[axis + 2]) - start, 1.0)
            start -= 0.5  # boxes count from the first pixel's corner, and calibrations from its centre
            frustum.box[axis] = start
            frustum.box[axis + 2] = start + extent
            for place in range(len(_PLACES)):
                pixels[row * len(_PLACES) + place, axis] = start + _PLACES[place, axis] * extent
    return pixels


@compiled_helper
def _turn(vectors: Floats, pose: Floats) -> None:
    for row in range(len(vectors)):
        x = vectors[row, 0]
        y = vectors[row, 1]
        z = vectors[row, 2]
        for axis in range(3):
            vectors[row, axis] = pose[axis, 0] * x + pose[axis, 1] * y + pose[axis, 2] * z


@compiled_helper
def _shape_frustums(frustums: Records, directions: Floats, camera_height: float) -> None:
    normals = np.empty((4, 3))
    is_cut = np.empty(4, np.bool_)
    for row in range(len(frustums)):
        frustum = frustums[row]
        foot = 0
        for edge in range(4):
            a = directions[row * len(_PLACES) + 2 * edge]
            b = directions[row * len(_PLACES) + 2 * edge + 1]
            x = a[1] * b[2] - a[2] * b[1]
            y = a[2] * b[0] - a[0] * b[2]
            z = a[0] * b[1] - a[1] * b[0]
            length = math.sqrt(x * x + y * y + z * z)
            normals[edge, 0] = x / length
            normals[edge, 1] = y / length
            normals[edge, 2] = z / length
            is_cut[edge] = frustum.is_cut[edge]
            if normals[edge, 2] > normals[foot, 2]:
                foot = edge
        centre = directions[row * len(_PLACES) + 8]
        for edge in range(4):
            frustum.is_cut[edge] = is_cut[(foot + edge) % 4]
            inside = 0.0
            for axis in range(3):
                frustum.normals[edge, axis] = normals[(foot + edge) % 4, axis]
                inside += frustum.normals[edge, axis] * centre[axis]
            frustum.opening[edge % 2] += inside
            if edge == 0:
                frustum.drop = inside * frustum.normals[0, 2] - centre[2]
        for axis in range(3):
            frustum.centre[axis] = centre[axis]
        if abs(centre[2]) > _STEEP:
            frustum.away[2] = math.copysign(1.0, centre[2])
        else:
            frustum.away[0] = centre[0] / norm(centre[0], centre[1])
            frustum.away[1] = centre[1] / norm(centre[0], centre[1])
        _guess_distance(frustum, camera_height)


@compiled_helper
def _guess_distance(frustum: Any, camera_height: float) -> None:
    """Guesses from the class's size, or else from the ground."""
    size = frustum.class_size
    if math.isnan(size[2]):
        meets_ground = frustum.drop > _LEAST_DROP and camera_height > 0
        frustum.distance = camera_height / frustum.drop if meets_ground else np.nan
        frustum.distance *= _SHARE_IN_VIEW if frustum.is_cut[0] else 1.0
        frustum.spread = 0.7
        return
    by_height = _distance_by_size(frustum, 0)
    frustum.distance = by_height
    frustum.spread = _class_spread(size[2]) + 0.1
    if frustum.is_cut[0] or frustum.is_cut[2]:
        # A width depends on heading and pose, so it only serves where the height is cut, and only so far.
        frustum.distance = min(by_height, max(_distance_by_size(frustum, 1), by_height / 3))
        frustum.spread += 0.3


@compiled_helper
def _distance_by_size(frustum: Any, pair: int) -> float:
    """The distance at which a body of the class's size fills the box's height (pair 0) or its width (pair 1)."""
    size = frustum.class_size
    extent = 0.0
    in_view = 1.0
    for edge in range(pair, 4, 2):
        normal = frustum.normals[edge]
        extent += (size[2] * abs(normal[2]) + (size[0] + size[1]) / 2 * norm(normal[0], normal[1])) / 2
        in_view *= _SHARE_IN_VIEW if frustum.is_cut[edge] else 1.0
    return extent * in_view / frustum.opening[pair]


@compiled_helper
def _class_spread(height: float) -> float:
    """By what share the members of a class differ in size. People and cars differ least; dogs and trucks far more."""
    return min(0.04 + 0.16 * max(0.0, (1.4 - height) / 0.6, (height - 1.9) / 0.9), 0.2)


@compiled_helper
def fit_bodies(frustums: Records, eye: Floats, focal_px: float, bodies: Records) -> None:
    """Places those of the bodies that no sensor has measured. The position is NaN where nothing can range one."""
    hypotheses = np.empty(len(_CHANCES), _HYPOTHESIS)
    for index, frustum in enumerate(frustums):
        body = bodies[index]
        if body.is_measured:
            continue
        is_known = not math.isnan(frustum.class_size[2])
        square = math.atan2(frustum.centre[0], -frustum.centre[1])  # to the line of sight
        tried = hypotheses if is_known else hypotheses[:1]
        for number, hypothesis in enumerate(tried):
            hypothesis.heading = square
            if is_known and number < _USUAL_HYPOTHESES:
                hypothesis.heading = math.pi * number / _USUAL_HYPOTHESES
            elif number == _USUAL_HYPOTHESES + 1:
                hypothesis.heading += math.pi / 2
            _start_hypothesis(frustum, number, eye[2], hypothesis)
            _fit_hypothesis(frustum, number, eye[2], focal_px, hypothesis)
        _merge_hypotheses(frustum, tried, eye, body)
        is_cut = frustum.is_cut
        hidden_m = _hidden_width(frustums, index)
        for axis in range(2):
            body.covariance[axis, axis] += (_PERSISTENCE * hidden_m) ** 2
        body.is_partial = body.is_partial or is_cut[1] + is_cut[3] > 0 or is_cut[0] + is_cut[2] > 1


@compiled_helper
def _hidden_width(frustums: Records, index: int) -> float:
    """How much narrower than its class a box is that ends at a nearer one, in metres."""
    frustum = frustums[index]
    missing_m = frustum.class_size[1] - frustum.opening[1] * frustum.distance
    if not missing_m > 0:
        return 0.0
    box = frustum.box
    for other in frustums:
        margin = _TOUCHING * (other.box[2] - other.box[0]) + 1
        shares_rows = box[1] < other.box[3] + margin and other.box[1] - margin < box[3]
        if (
            other.distance < frustum.distance
            and shares_rows
            and box[0] < other.box[2] + margin
            and other.box[0] - margin < box[2]
        ):
            return missing_m
    return 0.0


@compiled_helper
def _start_hypothesis(frustum: Any, number: int, camera_height: float, hypothesis: Any) -> None:
    """What is believed before any constraint."""
    mean = hypothesis.mean
    covariance = hypothesis.covariance
    hypothesis.surprise = 0
    hypothesis.vagueness = 1
    size = frustum.class_size
    is_known = not math.isnan(size[2])
    distance = frustum.distance
    if number == _ANY_POSE:
        is_on_ground = frustum.drop > _LEAST_DROP and not frustum.is_cut[0]
        distance = camera_height / frustum.drop if is_on_ground else np.nan
    for axis in range(3):
        mean[axis] = frustum.centre[axis] * distance
        mean[3 + axis] = size[axis]
    if number == _ANY_POSE or not is_known:
        # Where the border cuts a body, the other side is the only hint of how far it goes on.
        height = frustum.opening[0] * distance
        width = frustum.opening[1] * distance
        mean[5] = max(height, width) if frustum.is_cut[0] or frustum.is_cut[2] else height
        mean[3] = max(width, height / 2) if frustum.is_cut[1] or frustum.is_cut[3] else width
        mean[4] = min(mean[3], mean[5])
    scale_spread = _class_spread(mean[5]) if number < _USUAL_HYPOTHESES else _ODD_SPREAD
    for row in range(6):
        for column in range(6):
            is_of_size = row >= 3 and column >= 3
            covariance[row, column] = mean[row] * mean[column] * scale_spread**2 if is_of_size else 0.0
    for axis in range(3):
        covariance[axis, axis] = (3 * distance) ** 2
        side_spread = _SIDE_SPREAD[axis] if is_known and number != _ANY_POSE else 1.0
        covariance[3 + axis, 3 + axis] += (mean[3 + axis] * side_spread) ** 2


@compiled_helper
def _fit_hypothesis(frustum: Any, number: int, camera_height: float, focal_px: float, hypothesis: Any) -> None:
    """Takes in each constraint."""
    x, y, z, length, width, height = hypothesis.mean
    rows = hypothesis.rows
    hidden = hypothesis.hidden
    distance = math.sqrt(x * x + y * y + z * z)
    if number == _ANY_POSE:  # a pose changes which side is the longest, but hardly its length
        longest = max(frustum.class_size[0], frustum.class_size[2])
        hypothesis.surprise += (math.log(max(length, height) / longest) / 0.25) ** 2
    cos = math.cos(hypothesis.heading)
    sin = math.sin(hypothesis.heading)
    for edge in range(4):
        normal = frustum.normals[edge]
        for axis in range(3):
            rows[edge, axis] = normal[axis]
        rows[edge, 3] = -abs(normal[0] * cos + normal[1] * sin) / 2
        rows[edge, 4] = -abs(normal[1] * cos - normal[0] * sin) / 2
        rows[edge, 5] = -abs(normal[2]) / 2
        hidden[edge] = 0
        if frustum.is_cut[edge]:
            extent = -2 * (rows[edge, 3] * length + rows[edge, 4] * width + rows[edge, 5] * height)
            share = max(1 - frustum.opening[edge % 2] * distance / extent, _LEAST_HIDDEN)
            hidden[edge] = share / (1 + frustum.is_cut[(edge + 2) % 4])
    steps = _USUAL_HYPOTHESES if number < _USUAL_HYPOTHESES else 2
    has_heading = number != _ANY_POSE and not math.isnan(frustum.class_size[2])
    heading_noise = math.pi / steps / math.sqrt(12) * (length - width) / 2 * has_heading
    pixel_m = distance / focal_px
    for edge in range(4):  # the body touches each edge's plane, or goes through it by as much as the box lacks
        footprint_reach = -rows[edge, 3] * length - rows[edge, 4] * width
        reach = footprint_reach - rows[edge, 5] * height
        # What would touch an edge may be behind the next edge's border: a corner, or in a sliver even the head.
        beside = max(hidden[(edge + 1) % 4], hidden[(edge + 3) % 4])
        variance = (_EDGE_NOISE_PX * pixel_m + _EDGE_NOISE_SHARE * 2 * reach) ** 2
        variance += (_HIDDEN_SPREAD * 2 * reach * frustum.is_cut[edge]) ** 2
        variance += (beside * footprint_reach + beside**4 * reach / 2) ** 2
        variance += heading_noise**2 * (1 - rows[edge, 2] ** 2)
        _observe(hypothesis, edge, -hidden[edge] * 2 * reach, variance, False)
    if camera_height > 0:
        for unknown in range(6):
            rows[4, unknown] = 0
        rows[4, 2] = 1
        rows[4, 5] = -0.5
        noise = _GROUND_NOISE_M + _GROUND_TILT * math.sqrt(x * x + y * y)
        _observe(hypothesis, 4, -camera_height, noise**2, number != _ANY_POSE)
    # A body that has to shrink to almost nothing is no member of its class.
    hypothesis.surprise += (math.log(max(hypothesis.mean[5] / height, 1e-3)) / 0.5) ** 4


@compiled_helper
def _observe(hypothesis: Any, row: int, value: float, variance: float, is_lower_bound: bool) -> None:
    """Learns that a row times the unknowns is about `value`. A lower bound is met, unless they are clearly above it."""
    mean = hypothesis.mean
    p = hypothesis.covariance
    factors = hypothesis.rows[row]
    spread = (
        _dot(p[0], factors),
        _dot(p[1], factors),
        _dot(p[2], factors),
        _dot(p[3], factors),
        _dot(p[4], factors),
        _dot(p[5], factors),
    )
    error = value - _dot(mean, factors)
    total = variance + _dot(spread, factors)
    pull = shrink = 1 / total
    surprise = error * error * pull
    if is_lower_bound and error < 0:
        met = math.exp(surprise / -2)
        either = met + math.exp(_LIFT_GATE**2 / -2)
        is_met = met / either
        pull *= is_met
        shrink = pull * (1 - (1 - is_met) * surprise)
        surprise = -2 * math.log(either)
    for i in range(6):
        mean[i] += spread[i] * pull * error
        for j in range(6):
            p[i, j] -= spread[i] * shrink * spread[j]
    hypothesis.surprise += surprise
    hypothesis.vagueness *= total


@compiled_helper
def _dot(a: Any, b: Any) -> float:
    return (a[0] * b[0] + a[1] * b[1]) + (a[2] * b[2] + a[3] * b[3]) + (a[4] * b[4] + a[5] * b[5])


@compiled_helper
def _merge_hypotheses(frustum: Any, hypotheses: Records, eye: Floats, body: Any) -> None:
    least = np.inf
    for hypothesis in hypotheses:
        least = hypothesis.surprise if hypothesis.surprise < least else least
    total = 0.0
    best = hypotheses[0]
    for number, hypothesis in enumerate(hypotheses):
        weight = _CHANCES[number] * math.exp((least - hypothesis.surprise) / 2) / math.sqrt(hypothesis.vagueness)
        hypothesis.weight = 0.0 if math.isnan(weight) else weight
        total += hypothesis.weight
        if hypothesis.weight > best.weight:
            best = hypothesis
    for axis in range(3):
        body.position[axis] = 0 if total > 0 else np.nan
    for hypothesis in hypotheses:
        hypothesis.weight /= total
        for axis in range(3 if hypothesis.weight > 0 else 0):
            body.position[axis] += hypothesis.weight * hypothesis.mean[axis]
            body.size[axis] += hypothesis.weight * hypothesis.mean[3 + axis]
    for hypothesis in hypotheses:
        for i in range(3 if hypothesis.weight > 0 else 0):
            for j in range(3):
                apart = (hypothesis.mean[i] - body.position[i]) * (hypothesis.mean[j] - body.position[j])
                body.covariance[i, j] += hypothesis.weight * (hypothesis.covariance[i, j] + apart)
    # Constraints that contradict each other must not put a body behind the camera, or the camera inside it.
    ahead = 0.0
    for axis in range(3):
        body.size[axis] = max(body.size[axis], 0.01)
        ahead += body.position[axis] * frustum.centre[axis]
    shortfall = max(min(body.size[0], body.size[1], body.size[2]) / 2 - ahead, 0.0)
    for axis in range(3):
        body.position[axis] += eye[axis] + shortfall * frustum.centre[axis]
    body.heading = best.heading
