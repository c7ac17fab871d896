"""Fits an upright cuboid to the readings of one body, in the ground frame.

What was measured wins: a footprint holds all of its readings, and the class's size only fills in what was not seen.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper, norm
from tkdnn_ros.perception.objects import Floats, Indices, Points

Picks = NDArray[np.uint32]
"""Indices of readings. They are unsigned, which spares each use a test for a negative one."""

CLOSE_M = 0.06  # a reading this near to a side lies on it
LONG_M = 0.9  # a shorter body shows no sides by which to tell its heading
LARGEST_UNKNOWN_M = 3.0

_HEADINGS = 30
_HEADING_VOTERS = 64
_HEADING_BIAS = 0.12  # for the heading that the body had before, and for the robot's, as on a road or in an aisle
_HEADING_SPREAD = math.radians(8)
_LENGTHS = np.array([1.0, 0.9, 0.8, 1.1, 1.2])  # of the class's, among which the box's far edge chooses
_LENGTH_COST = 0.7  # in square metres of misfit, for the square of that share's distance from 1
_END_M = 0.3
_ROUND_RATIO = 1.5
_FACING = math.cos(math.radians(50))
_SLIVER = 0.3  # of the class's length: less of a body tells nothing of its heading
_HIGHEST_FOOT_M = 1.2


class ViewPoints(NamedTuple):
    """The readings that a camera sees above the ground."""

    points: Points
    heights: NDArray[np.float32]
    columns: NDArray[np.float32]
    rows: NDArray[np.float32]
    """Where each is in the image. A column is NaN for one outside the view."""
    cell_of: Indices


@compiled_helper
def fit_body(
    frustum: Any, own: Picks, seen: ViewPoints, eye: Floats, doubt_m: float, noise_per_m2: float, body: Any
) -> None:
    """Gives a box's body the cuboid that holds its own readings, whose range is unsure by `doubt_m`."""
    points = seen.points
    size = frustum.class_size
    is_known = not math.isnan(size[2])
    sight = line_of_sight(points, own, eye)
    near, far, right, left = extents(points, own, 1, sight)
    distance = near - (eye[0] * math.cos(sight) + eye[1] * math.sin(sight))
    earlier = body.heading
    # A child is smaller all round, and a van that is called a truck is shorter.
    height = frustum.opening[0] * norm(distance, points[own[0], 2] - eye[2])
    shows_height = not (frustum.is_cut[0] or frustum.is_cut[2] or frustum.away[2])
    scale = min(max(1.1 * height / size[2], 0.5), 1.0) if is_known and shows_height else 1.0

    is_long = is_known and size[0] > _ROUND_RATIO * size[1] and size[0] > LONG_M
    extent = max(far - near, left - right)
    body.is_partial = frustum.is_cut[1] + frustum.is_cut[3] > 0
    expected = 0.0 if math.isnan(earlier) else earlier
    heading = sight
    if is_long and body.is_partial and extent < _SLIVER * size[0]:
        heading = expected
    elif is_long or extent > LONG_M:
        heading = _heading_of_sides(points, own, eye, expected)
    if is_long:
        cost = _fill_in(frustum, points, own, eye, heading, size[0] * scale, size[1] * scale, body)
        turned = _fill_in(frustum, points, own, eye, heading + math.pi / 2, size[0] * scale, size[1] * scale, body)
        if cost < turned + (0.05 if math.isnan(earlier) else 0.3) + body.is_partial * size[0] / 4:
            _fill_in(frustum, points, own, eye, heading, size[0] * scale, size[1] * scale, body)
    else:
        side = (size[0] + size[1]) / 2 * scale
        if not is_known:  # it is taken to be as deep as it is wide or tall, whichever is less
            side = min(frustum.opening[1] * distance, height) if not frustum.away[2] else 0.0
        _fill_in(frustum, points, own, eye, heading, side, side, body)
        if heading == sight and noise_per_m2 > 0:
            _undo_noise(points, own, near, side, 2.5 * noise_per_m2 * distance**2, body)
    _fit_height(frustum, own, seen, eye, body)

    body.is_measured = True
    # The side that was filled in, and the shape of a body, are less sure than a reading.
    length = max(body.size[0], body.size[1])
    hidden_m = max(body.size[1] - (left - right), 0.0) if body.is_partial and not is_long else 0.0
    unsure = (0.02 + (0.15 if body.is_partial else 0.05) * length + 2 * hidden_m) ** 2
    cos = math.cos(sight)
    sin = math.sin(sight)
    across = unsure if body.is_partial or is_long else unsure / 2  # both of its sides were seen
    along = unsure - across + (doubt_m / 2) ** 2
    body.covariance[0, 0] = across + along * cos * cos
    body.covariance[1, 1] = across + along * sin * sin
    body.covariance[0, 1] = body.covariance[1, 0] = along * cos * sin
    body.covariance[2, 2] = (0.005 + (0.02 if shows_height else 0.1) * body.size[2]) ** 2
    _take_samples(points, own, body)
    if body.is_partial:
        _take_end_in_view(frustum.normals[3 if frustum.is_cut[1] else 1], points, own, body)


@compiled_helper
def fit_unknown(own: Picks, seen: ViewPoints, eye: Floats, sight: float, body: Any) -> bool:
    """Fits a footprint to what was seen. Returns whether it is small enough, and stands on the ground."""
    foot = np.inf
    high = -np.inf
    ground = 0.0
    for index in own:
        if seen.heights[index] < foot:
            foot = seen.heights[index]
            ground = seen.points[index, 2] - foot
        high = max(high, seen.points[index, 2])
    back, front, right, left = extents(seen.points, own, 1, sight)
    heading = sight
    if foot > _HIGHEST_FOOT_M:
        return False
    if max(front - back, left - right) > LONG_M:
        heading = _heading_of_sides(seen.points, own, eye, 0.0)
        back, front, right, left = extents(seen.points, own, 1, heading)
    if max(front - back, left - right) > LARGEST_UNKNOWN_M:
        return False
    _set_footprint(back, front, right, left, heading, body)
    body.position[2] = (ground + high) / 2
    body.size[2] = max(high - ground, 0.02)
    body.is_measured = True
    _take_samples(seen.points, own, body)
    return True


@compiled_helper
def extents(points: Points, own: Picks, stride: int, heading: float) -> tuple[float, float, float, float]:
    """Where the readings start and end along a heading, and across it."""
    cos = math.cos(heading)
    sin = math.sin(heading)
    along_low = across_low = np.inf
    along_high = across_high = -np.inf
    for place in range(0, len(own), stride):
        along = points[own[place], 0] * cos + points[own[place], 1] * sin
        across = points[own[place], 1] * cos - points[own[place], 0] * sin
        along_low = min(along_low, along)
        along_high = max(along_high, along)
        across_low = min(across_low, across)
        across_high = max(across_high, across)
    return along_low, along_high, across_low, across_high


@compiled_helper
def line_of_sight(points: Points, own: Picks, eye: Floats) -> float:
    """The heading from the sensor to the middle of some readings."""
    x = 0.0
    y = 0.0
    for index in own:
        x += points[index, 0] - eye[0]
        y += points[index, 1] - eye[1]
    return math.atan2(y, x)


@compiled_helper
def _heading_of_sides(points: Points, own: Picks, eye: Floats, expected: float) -> float:
    """The heading at which the readings lie closest to the sides that face the sensor: an L, or a single side."""
    stride = len(own) // _HEADING_VOTERS + 1
    best = expected
    best_score = 0.0
    for step in range(_HEADINGS):
        turn = (step - _HEADINGS // 2) * math.pi / 2 / _HEADINGS
        heading = expected + turn
        cos = math.cos(heading)
        sin = math.sin(heading)
        along_low, along_high, across_low, across_high = extents(points, own, stride, heading)
        end = _facing_side(along_low, along_high, eye[0] * cos + eye[1] * sin)
        side = _facing_side(across_low, across_high, eye[1] * cos - eye[0] * sin)
        score = 0.0
        for place in range(0, len(own), stride):
            x = points[own[place], 0]
            y = points[own[place], 1]
            score += 1 / (min(abs(x * cos + y * sin - end), abs(y * cos - x * sin - side)) + 2 * CLOSE_M)
        askew = (heading + math.pi / 4) % (math.pi / 2) - math.pi / 4
        score *= (
            1
            + _HEADING_BIAS
            * (math.exp(-((turn / _HEADING_SPREAD) ** 2)) + math.exp(-((askew / _HEADING_SPREAD) ** 2)))
            / 2
        )
        if score > best_score:
            best_score = score
            best = heading
    return best


@compiled_helper
def _facing_side(low: float, high: float, eye: float) -> float:
    if eye < low:
        return low
    return high if eye > high else np.inf


@compiled_helper
def _undo_noise(points: Points, own: Picks, near: float, side: float, most_m: float, body: Any) -> None:
    """Moves a round body's near side back by as much as the nearest of many noisy readings lies before it."""
    cos = math.cos(body.heading)
    sin = math.sin(body.heading)
    total = 0.0
    for index in own:
        total += points[index, 0] * cos + points[index, 1] * sin - near
    shift = min(max(total / len(own) - side / 4, 0.0), most_m)
    depth = max(body.size[0] - 2 * shift, min(body.size[0], side))
    shift -= (body.size[0] - depth) / 2
    body.position[0] += shift * cos
    body.position[1] += shift * sin
    body.size[0] = depth


@compiled_helper
def _take_end_in_view(normal: Floats, points: Points, own: Picks, body: Any) -> None:
    """Makes the first sample the middle of the body's end at an edge of its box. It moves as the body does."""
    nearest = np.inf
    for index in own:
        nearest = min(nearest, normal[0] * points[index, 0] + normal[1] * points[index, 1])
    total_x = total_y = total_z = count = 0.0
    for index in own:
        if normal[0] * points[index, 0] + normal[1] * points[index, 1] < nearest + _END_M:
            total_x += points[index, 0]
            total_y += points[index, 1]
            total_z += points[index, 2]
            count += 1
    body.samples[0, 0] = total_x / count
    body.samples[0, 1] = total_y / count
    body.samples[0, 2] = total_z / count


@compiled_helper
def _fill_in(
    frustum: Any, points: Points, own: Picks, eye: Floats, heading: float, length: float, width: float, body: Any
) -> float:
    """Gives the body the footprint of this size that holds its readings and best fits its box. Returns the misfit."""
    along_low, along_high, across_low, across_high = extents(points, own, 1, heading)
    cos = math.cos(heading)
    sin = math.sin(heading)
    eye_along = eye[0] * cos + eye[1] * sin
    eye_across = eye[1] * cos - eye[0] * sin
    excess = max(along_high - along_low - length, 0.0) ** 2 + max(across_high - across_low - width, 0.0) ** 2
    lowest = np.inf
    highest = -np.inf
    for index in own:
        lowest = min(lowest, points[index, 2] - eye[2])
        highest = max(highest, points[index, 2] - eye[2])
    best = np.inf
    for along_choice in range(3 * len(_LENGTHS) + 1):
        share = _LENGTHS[along_choice // 3 % len(_LENGTHS)]
        if share != 1 and length < _ROUND_RATIO * width:
            continue
        way = along_choice % 3 if along_choice < 3 * len(_LENGTHS) else 3
        back, front, along_cost = _grown(frustum, along_low, along_high, eye_along, length * share, way, cos, sin)
        along_cost += _LENGTH_COST * (share - 1) ** 2
        if along_cost + excess >= best:
            continue
        for across_choice in range(4):
            right, left, cost = _grown(frustum, across_low, across_high, eye_across, width, across_choice, -sin, cos)
            cost += along_cost + excess + 100 * (back < eye_along < front and right < eye_across < left)
            for edge in (1, 3):  # the footprint should touch each side of the box
                normal = frustum.normals[edge]
                along = normal[0] * cos + normal[1] * sin
                across = normal[1] * cos - normal[0] * sin
                gap = min(along * (back - eye_along), along * (front - eye_along))
                gap += min(normal[2] * lowest, normal[2] * highest)
                gap += min(across * (right - eye_across), across * (left - eye_across))
                if gap > 0:
                    cost += gap * gap
                elif not frustum.is_cut[edge]:
                    cost += 0.3 * gap * gap  # something nearer may hide that side
            if cost < best:
                best = cost
                _set_footprint(back, front, right, left, heading, body)
    return best


@compiled_helper
def _grown(
    frustum: Any, low: float, high: float, eye: float, size: float, choice: int, axis_x: float, axis_y: float
) -> tuple[float, float, float]:
    """One of four ways to fill a measured stretch up to `size`, and what speaks against it."""
    missing = max(size - (high - low), 0.0)
    faces_low = eye < low
    faces_high = eye > high
    if choice == 3:  # it was seen whole, as only a side can be that faces the sensor and has about the class's size
        is_whole = missing < 0.3 * size and abs(frustum.away[0] * axis_x + frustum.away[1] * axis_y) < _FACING
        is_whole &= frustum.is_cut[1] + frustum.is_cut[3] == 0
        return low, high, 0.0 if is_whole else np.inf
    below = missing * choice / 2
    above = missing - below
    cost = 0.001 + 0.001 * abs(choice - 1)
    if faces_low or faces_high:
        # Towards the sensor there can be more of the body only where that is out of view.
        sign = -1.0 if faces_low else 1.0
        leaves_view = False
        for edge in (1, 3):
            normal = frustum.normals[edge]
            leaves_view |= frustum.is_cut[edge] > 0 and sign * (normal[0] * axis_x + normal[1] * axis_y) < -0.1
        cost = 0.001 + (0.01 if leaves_view else 10.0) * (below if faces_low else above) ** 2
    return low - below, high + above, cost


@compiled_helper
def _set_footprint(back: float, front: float, right: float, left: float, heading: float, body: Any) -> None:
    along = (back + front) / 2
    across = (right + left) / 2
    body.position[0] = along * math.cos(heading) - across * math.sin(heading)
    body.position[1] = along * math.sin(heading) + across * math.cos(heading)
    body.size[0] = max(front - back, 0.02)
    body.size[1] = max(left - right, 0.02)
    body.heading = heading


@compiled_helper
def _fit_height(frustum: Any, own: Picks, seen: ViewPoints, eye: Floats, body: Any) -> None:
    """The body reaches from its box's foot to its box's head, and holds its readings."""
    low = np.inf
    high = -np.inf
    ground = 0.0
    for index in own:
        z = seen.points[index, 2]
        if z < low:
            low = z
            ground = z - seen.heights[index]
        high = max(high, z)
    foot = _edge_height(frustum.normals[0], eye, body)
    head = _edge_height(frustum.normals[2], eye, body)
    if not (frustum.is_cut[0] or math.isnan(foot)):
        low = max(min(low, foot), ground)
    if not (frustum.is_cut[2] or math.isnan(head)):
        high = max(high, head)
    usual = frustum.class_size[2]
    if frustum.is_cut[0] or math.isnan(foot):
        # Of a thing with no usual size, no more is taken to be hidden than is seen.
        height = 2 * (high - low) if math.isnan(usual) else usual
        low = min(low, max(ground, high - height))
    if frustum.is_cut[2] and not math.isnan(usual):
        high = max(high, low + usual)
    if low - ground < 0.15 * (high - ground):
        low = ground
    body.position[2] = (low + high) / 2
    body.size[2] = max(high - low, 0.02)


@compiled_helper
def _edge_height(normal: Floats, eye: Floats, body: Any) -> float:
    """The z at which a round body over this footprint touches a plane through the camera, or NaN for a steep view."""
    if abs(normal[2]) < 0.5:
        return np.nan
    along = normal[0] * math.cos(body.heading) + normal[1] * math.sin(body.heading)
    across = normal[1] * math.cos(body.heading) - normal[0] * math.sin(body.heading)
    inside = normal[0] * (body.position[0] - eye[0]) + normal[1] * (body.position[1] - eye[1])
    return eye[2] - (inside - norm(along * body.size[0], across * body.size[1]) / 2) / normal[2]


@compiled_helper
def spread_out(number: int, count: int, total: int) -> int:
    """The place of one of `count` picks among `total` readings. An even stride could stay in one row of a scan."""
    jitter = number * 0.618
    return int((number + jitter - int(jitter)) * total / count)


@compiled_helper
def _take_samples(points: Points, own: Picks, body: Any) -> None:
    count = len(body.samples)
    for sample in range(count):
        index = own[spread_out(sample, count, len(own))]
        for axis in range(3):
            body.samples[sample, axis] = points[index, axis]
