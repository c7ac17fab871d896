"""Finds each box's body among the readings, and the bodies that no box explains, and fits a footprint to each.

What was measured wins: a footprint holds all of its readings, and the class's size only fills in what was not seen.
All is in the ground frame.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records

_STRIPS = 64  # the readings are sorted into columns of the image, so that a box reads only its own
_VOTERS = 48
_MEAN_WEIGHT = (8 / 15) ** 2  # over a whole box
# What is left for a reading that a much larger body has taken, as a table takes a chair's, or a person a bag's.
_CLAIMED_WEIGHT = 0.5
_HIDDEN_SHARE = 0.5  # of a box, which shows readings that are not its body's
_ODD_SIZE = 0.1  # the likelihood that is left for a body far from its class's size
_LEAST_SCORE = 0.03  # a few readings are enough where the class's size expects them, and a third of the box elsewhere
_WHOLE_CLUSTER = 0.75
_SAME_BOX_IOU = 0.8
_SINKING_M = 0.09  # how far under the transforms' ground a foot may seem to be: metres, and radians more
_SINKING_TILT = 0.045

_HEADINGS = 30
_HEADING_VOTERS = 64
_CLOSE_M = 0.06  # a reading this near to a side lies on it
_HEADING_BIAS = 0.12  # for the heading that the body had before, and for the robot's, as on a road or in an aisle
_HEADING_SPREAD = math.radians(8)
_LONG_M = 0.9  # a shorter body shows no sides by which to tell its heading
_LENGTHS = np.array([1.0, 0.9, 0.8, 1.1, 1.2])  # of the class's, among which the box's far edge chooses
_LENGTH_COST = 0.7  # in square metres of misfit, for the square of that share's distance from 1
_DEEP_M = 0.8  # a deeper body may show parts behind a gap
_END_M = 0.3
_ROUND_RATIO = 1.5
_FACING = math.cos(math.radians(50))
_SLIVER = 0.3  # of the class's length: less of a body tells nothing of its heading

LARGEST_UNKNOWN_M = 3.0
_LEAST_UNKNOWN_READINGS = 6
_HIGHEST_FOOT_M = 1.2
_LEAST_UNEXPLAINED = 0.3  # of a cluster's cells
_SIDE_GAP_M = 0.1
_SIDE_GAP_ANGLE = 0.05


class ViewPoints(NamedTuple):
    """The readings that a camera sees above the ground."""

    points: Points
    heights: NDArray[np.float32]
    columns: NDArray[np.float32]
    rows: NDArray[np.float32]
    """Where each is in the image. A column is NaN for one outside the view."""
    cell_of: Indices


class MaskPixels(NamedTuple):
    """The masks of a frame's boxes, end to end."""

    pixels: NDArray[np.bool_]
    places: NDArray[np.int64]
    """For each box: where its pixels start, and their left, top, width and height. The width is 0 for no mask."""


@compiled
def measure_boxes(
    frustums: Records,
    order: Indices,
    seen: ViewPoints,
    masks: MaskPixels,
    cells: Records,
    eye: Floats,
    sample_area_px: float,
    noise_m: float,
    noise_per_m2: float,
    bodies: Records,
) -> None:
    """Measures the body of each box that the sensor shows, and marks its cells. The nearest box must come first.

    A body's `heading` is that of an earlier frame, or NaN. `sample_area_px` is 0 where the density is not known.
    """
    sorted_points, starts, strip_px = _sort_into_strips(seen.columns)
    claims = np.zeros(len(seen.points), np.float32)  # the length of the body that has taken each reading
    inside = np.empty(len(seen.points), np.int32)
    clusters = 0
    for cell in cells:
        clusters = max(clusters, cell.cluster + 1)
    sizes = np.zeros(clusters)
    for cell in cells:
        sizes[cell.cluster] += cell.readings
    for turn in range(len(order)):
        row = order[turn]
        frustum = frustums[row]
        body = bodies[row]
        if not math.isfinite(frustum.opening[0] + frustum.opening[1]):
            continue
        for earlier in order[:turn]:
            if bodies[earlier].is_measured and _iou(frustum.box, frustums[earlier].box) > _SAME_BOX_IOU:
                bodies[row] = bodies[earlier]  # one body under two classes
                body.same_as = earlier
                break
        if body.is_measured:
            continue
        first = starts[min(max(int(frustum.box[0] / strip_px), 0), _STRIPS - 1)]
        last = starts[min(max(int(frustum.box[2] / strip_px), 0), _STRIPS - 1) + 1]
        count = _gather(frustum, sorted_points[first:last], seen, masks.pixels, masks.places[row], inside)
        has_mask = masks.places[row, 3] > 0
        expected = float(count)
        if sample_area_px > 0 and not has_mask:
            area = (frustum.box[2] - frustum.box[0]) * (frustum.box[3] - frustum.box[1])
            expected = max(area / sample_area_px, expected)
        body.is_partial = count > max(_HIDDEN_SHARE * expected, 3)
        is_alone = True
        for other in frustums:
            is_alone &= not 0.1 < _iou(frustum.box, other.box) <= _SAME_BOX_IOU
        count, doubt_m = _keep_body(
            frustum,
            inside[:count],
            expected,
            has_mask,
            is_alone,
            sizes.copy(),
            seen,
            cells,
            claims,
            eye,
            noise_m,
            noise_per_m2,
        )
        if count == 0 or _is_of_nearer_box(frustums, order[: turn + 1], bodies, seen.points[inside[0]], eye):
            continue
        own = inside[:count]
        _fit_body(frustum, own, seen, eye, doubt_m, noise_per_m2, body)
        length = max(body.size[0], body.size[1]) if math.isnan(frustum.class_size[0]) else frustum.class_size[0]
        for index in own:
            claims[index] = length
            if seen.cell_of[index] >= 0:
                cells[seen.cell_of[index]].body = row
        if length > _LONG_M:  # its far parts must not pass for the next car in the row
            _claim_footprint(body, sorted_points[first:last], seen.points, length, claims)


@compiled_helper
def _is_of_nearer_box(
    frustums: Records, rows: Indices, bodies: Records, point: NDArray[np.float32], eye: Floats
) -> bool:
    """Whether a reading of the last of some boxes suits an earlier one better, whose own were too few to measure it."""
    frustum = frustums[rows[-1]]
    length = frustum.class_size[0]
    distance = math.hypot(point[0] - eye[0], point[1] - eye[1]) + length / 4
    is_theirs = False
    for row in rows[:-1]:
        other = frustums[row]
        is_rival = length > _LONG_M and other.class_size[0] == length and not bodies[row].is_measured
        if is_rival and _iou(frustum.box, other.box) > 0.1:
            is_theirs |= abs(distance - other.distance) < abs(distance - frustum.distance) / 2
    return is_theirs


@compiled_helper
def _claim_footprint(body: Any, near: Indices, points: Points, length: float, claims: NDArray[np.float32]) -> None:
    cos = math.cos(body.heading)
    sin = math.sin(body.heading)
    x, y, _ = body.position
    half_length = body.size[0] / 2 + _CLOSE_M
    half_width = body.size[1] / 2 + _CLOSE_M
    for index in near:
        dx = points[index, 0] - x
        dy = points[index, 1] - y
        if abs(dx * cos + dy * sin) < half_length and abs(dy * cos - dx * sin) < half_width:
            claims[index] = max(claims[index], length)


@compiled_helper
def _sort_into_strips(columns: NDArray[np.float32]) -> tuple[Indices, Indices, float]:
    """The readings in view by strip, where each strip starts, and a strip's width."""
    widest = 1.0
    for column in columns:
        if column > widest:
            widest = column
    strip_px = (widest + 1) / _STRIPS
    starts = np.zeros(_STRIPS + 2, np.int32)
    for column in columns:
        if column == column:
            starts[int(max(column, 0) / strip_px) + 2] += 1
    for strip in range(2, _STRIPS + 2):
        starts[strip] += starts[strip - 1]
    ordered = np.empty(starts[_STRIPS + 1], np.int32)
    for index in range(len(columns)):
        if columns[index] == columns[index]:
            strip = int(max(columns[index], 0) / strip_px) + 1
            ordered[starts[strip]] = index
            starts[strip] += 1
    return ordered, starts, strip_px


@compiled_helper
def _iou(a: Floats, b: Floats) -> float:
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0.0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0.0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@compiled_helper
def _gather(
    frustum: Any, near: Indices, seen: ViewPoints, pixels: NDArray[np.bool_], mask: NDArray[np.int64], inside: Indices
) -> int:
    """Lists the readings in a box, or on its mask, and returns their number."""
    left, top, right, bottom = frustum.box
    columns = seen.columns
    rows = seen.rows
    has_mask = mask[3] > 0
    count = 0
    for index in near:
        if not (top <= rows[index] <= bottom and left <= columns[index] <= right):
            continue
        if has_mask:
            x = int(columns[index] + 0.5) - mask[1]
            y = int(rows[index] + 0.5) - mask[2]
            if not (0 <= x < mask[3] and 0 <= y < mask[4] and pixels[mask[0] + y * mask[3] + x]):
                continue
        inside[count] = index
        count += 1
    return count


@compiled_helper
def _keep_body(
    frustum: Any,
    inside: Indices,
    expected: float,
    has_mask: bool,
    is_alone: bool,
    outside: Floats,
    seen: ViewPoints,
    cells: Records,
    claims: NDArray[np.float32],
    eye: Floats,
    noise_m: float,
    noise_per_m2: float,
) -> tuple[int, float]:
    """Moves the body's own readings to the front of `inside`. Returns their number, and how unsure their range is.

    A box also shows the background and what stands before its body. Each voter opens a window of range in its cluster,
    and the window wins that best fills the middle of the box at a distance that suits the class.
    `is_alone` says that no other box overlaps it. `outside` has the readings of each cluster, and is used up.
    """
    voters = min(len(inside), _VOTERS)
    if voters < 2:
        return 0, 0.0
    points = seen.points
    cell_of = seen.cell_of
    away_x, away_y, away_z = frustum.away
    offset = eye[0] * away_x + eye[1] * away_y + eye[2] * away_z
    left, top, right, bottom = frustum.box
    size = frustum.class_size
    ranges = np.empty(voters)
    weights = np.empty(voters)
    labels = np.empty(voters, np.int32)
    picks = np.empty(voters, np.int32)
    for voter in range(voters):
        index = inside[int((voter + voter * 0.618 % 1) * len(inside) / voters)]
        picks[voter] = index
        ranges[voter] = points[index, 0] * away_x + points[index, 1] * away_y + points[index, 2] * away_z - offset
        labels[voter] = cells[cell_of[index]].cluster if cell_of[index] >= 0 else -1
        across = (seen.columns[index] - left) / (right - left)
        down = (seen.rows[index] - top) / (bottom - top)
        weights[voter] = 1.0 if has_mask else (16 * across * (1 - across) * down * (1 - down)) ** 2 / _MEAN_WEIGHT
        weights[voter] *= len(inside) / (voters * expected)
        if claims[index]:
            weights[voter] *= _CLAIMED_WEIGHT if _may_share(claims[index], frustum, ranges[voter]) else 0.0

    is_known = not math.isnan(size[2])
    slant = 1 / (away_x * frustum.centre[0] + away_y * frustum.centre[1] + away_z * frustum.centre[2])
    depth_share = min(frustum.opening[0], frustum.opening[1])  # the body's extent along `away`, for each metre
    if is_known:
        depth_share = (size[2] if away_z else (size[0] + size[1]) / 2) / frustum.distance
    shares = np.zeros(voters)
    for voter in range(voters):
        end = ranges[voter] * (1 + depth_share / 2) + noise_m + noise_per_m2 * ranges[voter] ** 2
        for other in range(voters):
            is_in_window = (labels[other] == labels[voter]) & (ranges[voter] <= ranges[other]) & (ranges[other] <= end)
            shares[voter] += weights[other] * is_in_window
    largest = 1e-9
    for share in shares:
        largest = max(largest, share)
    best = 0
    for voter in range(voters):  # each share becomes a score
        if has_mask:  # a mask's stray pixels must not win for lying where the class's size expects the body
            shares[voter] *= shares[voter] / largest
        distance = max(ranges[voter], 1e-3) * (1 + depth_share / 2) * slant
        surprise = math.log(distance / frustum.distance) / frustum.spread
        by_size = 1.0 if math.isnan(surprise) else math.exp(surprise * surprise / -2)
        shares[voter] *= _ODD_SIZE + max(by_size, _by_foot(frustum, ranges[voter] * slant, eye[2]))
        # Further off than where its foot meets the ground, a body would stand under the ground.
        if eye[2] > 0 and ranges[voter] * (slant * frustum.drop - _SINKING_TILT) > eye[2] + _SINKING_M:
            shares[voter] *= _ODD_SIZE
        if shares[voter] > shares[best]:
            best = voter
    if not shares[best] > _LEAST_SCORE:
        return 0, 0.0

    near = ranges[best]
    extent = 1.5 * depth_share * near
    if is_known:
        extent = math.hypot(size[0], size[1])
        if away_z or frustum.opening[0] * near < size[2] / 2:  # it is seen from above, or it lies
            extent = max(extent, size[2])
        elif frustum.opening[0] * near < 0.75 * size[2]:  # it sits
            extent = max(extent, size[2] / 2)
    ahead = 0.3 * extent
    for index in inside:
        if cell_of[index] >= 0:
            outside[cells[cell_of[index]].cluster] -= 1 / _WHOLE_CLUSTER
    is_lidar = noise_per_m2 == 0  # a depth image smears the edge of a body far behind it
    if is_lidar and is_alone and is_known and labels[best] >= 0 and outside[labels[best]] < 0:
        extent = ahead = max(extent, size[2])  # all of the cluster is this body, be it a rider with a bicycle
    doubt_m = 0.0  # a window elsewhere that scores nearly as well may be the body instead
    for voter in range(voters):
        if labels[voter] != labels[best] and not 0 < ranges[voter] - near < extent:
            doubt_m = max(doubt_m, (shares[voter] / shares[best]) ** 2 * abs(ranges[voter] - near) / 2)
    noise = noise_m + noise_per_m2 * near**2
    takes_claimed = claims[picks[best]] > 0
    count = 0
    for index in inside:
        behind = points[index, 0] * away_x + points[index, 1] * away_y + points[index, 2] * away_z - offset - near
        if -ahead <= behind <= extent + noise and (
            claims[index] == 0 or (takes_claimed and _may_share(claims[index], frustum, near))
        ):
            label = cells[cell_of[index]].cluster if cell_of[index] >= 0 else -1
            # A piece of it is such as a roof, behind a windscreen.
            is_piece = extent > _DEEP_M and label >= 0 and outside[label] < 0 and behind > 0
            if label == labels[best] or has_mask or is_piece:
                inside[count] = index
                count += 1
    return count, math.hypot(noise, doubt_m)


@compiled_helper
def _by_foot(frustum: Any, distance: float, camera_height: float) -> float:
    """How well a distance puts the box's foot on the ground, which tells a child from an adult further off."""
    if frustum.is_cut[0] or frustum.drop < _SINKING_TILT or camera_height <= 0:
        return 0.0
    spread = 0.05 + _SINKING_TILT / 3 / frustum.drop
    surprise = math.log(max(distance, 1e-3) * frustum.drop / camera_height) / spread
    return min(0.08 / spread, 0.5) * math.exp(surprise * surprise / -2)


@compiled_helper
def _may_share(claimer_m: float, frustum: Any, distance: float) -> bool:
    length = frustum.opening[1] * distance if math.isnan(frustum.class_size[0]) else frustum.class_size[0]
    return claimer_m > 1.5 * length


@compiled_helper
def _extents(points: Points, own: Indices, stride: int, heading: float) -> tuple[float, float, float, float]:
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
def _heading_of_sides(points: Points, own: Indices, eye: Floats, expected: float) -> float:
    """The heading at which the readings lie closest to the sides that face the sensor: an L, or a single side."""
    stride = len(own) // _HEADING_VOTERS + 1
    best = expected
    best_score = 0.0
    for step in range(_HEADINGS):
        turn = (step - _HEADINGS // 2) * math.pi / 2 / _HEADINGS
        heading = expected + turn
        cos = math.cos(heading)
        sin = math.sin(heading)
        along_low, along_high, across_low, across_high = _extents(points, own, stride, heading)
        end = _facing_side(along_low, along_high, eye[0] * cos + eye[1] * sin)
        side = _facing_side(across_low, across_high, eye[1] * cos - eye[0] * sin)
        score = 0.0
        for place in range(0, len(own), stride):
            x = points[own[place], 0]
            y = points[own[place], 1]
            score += 1 / (min(abs(x * cos + y * sin - end), abs(y * cos - x * sin - side)) + 2 * _CLOSE_M)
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
def _line_of_sight(points: Points, own: Indices, eye: Floats) -> float:
    x = 0.0
    y = 0.0
    for index in own:
        x += points[index, 0] - eye[0]
        y += points[index, 1] - eye[1]
    return math.atan2(y, x)


@compiled_helper
def _fit_body(
    frustum: Any, own: Indices, seen: ViewPoints, eye: Floats, doubt_m: float, noise_per_m2: float, body: Any
) -> None:
    points = seen.points
    size = frustum.class_size
    is_known = not math.isnan(size[2])
    sight = _line_of_sight(points, own, eye)
    near, far, right, left = _extents(points, own, 1, sight)
    distance = near - (eye[0] * math.cos(sight) + eye[1] * math.sin(sight))
    earlier = body.heading
    # A child is smaller all round, and a van that is called a truck is shorter.
    height = frustum.opening[0] * math.hypot(distance, points[own[0], 2] - eye[2])
    shows_height = not (frustum.is_cut[0] or frustum.is_cut[2] or frustum.away[2])
    scale = min(max(1.1 * height / size[2], 0.5), 1.0) if is_known and shows_height else 1.0

    is_long = is_known and size[0] > _ROUND_RATIO * size[1] and size[0] > _LONG_M
    extent = max(far - near, left - right)
    body.is_partial = frustum.is_cut[1] + frustum.is_cut[3] > 0
    expected = 0.0 if math.isnan(earlier) else earlier
    heading = sight
    if is_long and body.is_partial and extent < _SLIVER * size[0]:
        heading = expected
    elif is_long or extent > _LONG_M:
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
def _undo_noise(points: Points, own: Indices, near: float, side: float, most_m: float, body: Any) -> None:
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
def _take_end_in_view(normal: Floats, points: Points, own: Indices, body: Any) -> None:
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
    frustum: Any, points: Points, own: Indices, eye: Floats, heading: float, length: float, width: float, body: Any
) -> float:
    """Gives the body the footprint of this size that holds its readings and best fits its box. Returns the misfit."""
    along_low, along_high, across_low, across_high = _extents(points, own, 1, heading)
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
def _fit_height(frustum: Any, own: Indices, seen: ViewPoints, eye: Floats, body: Any) -> None:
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
    return eye[2] - (inside - math.hypot(along * body.size[0], across * body.size[1]) / 2) / normal[2]


@compiled_helper
def _take_samples(points: Points, own: Indices, body: Any) -> None:
    count = len(body.samples)
    for sample in range(count):
        index = own[int((sample + sample * 0.618 % 1) * len(own) / count)]
        for axis in range(3):
            body.samples[sample, axis] = points[index, axis]


@compiled
def measure_unknown(
    seen: ViewPoints, cells: Records, sizes: Indices, eye: Floats, noise_m: float, noise_per_m2: float, bodies: Records
) -> Points:
    """Measures each small cluster, or what the boxes leave of one.

    Returns two places for each, just beside its cluster. It stands free if the sensor saw past both.
    """
    totals = np.zeros(len(sizes), np.int32)
    unexplained = np.zeros(len(sizes), np.int32)
    starts = np.zeros(len(sizes) + 2, np.int32)
    for cell in cells:
        totals[cell.cluster] += 1
        unexplained[cell.cluster] += cell.body < 0
        starts[cell.cluster + 2] += cell.readings
    for cluster in range(2, len(starts)):
        starts[cluster] += starts[cluster - 1]
    members = np.empty(starts[-1], np.int32)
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
        sight = _line_of_sight(seen.points, whole[:: len(whole) // 16 + 1].copy(), eye)
        near, far, right, left = _extents(seen.points, whole, 1, sight)
        if max(far - near, left - right) > 1.5 * LARGEST_UNKNOWN_M:
            continue
        kept = 0
        for index in whole:
            if cells[seen.cell_of[index]].body < 0:
                whole[kept] = index
                kept += 1
        body = bodies[count]
        if kept < _LEAST_UNKNOWN_READINGS or not _fit_unknown(whole[:kept], seen, eye, sight, body):
            continue
        middle = (near + far) / 2
        distance = middle - (eye[0] * math.cos(sight) + eye[1] * math.sin(sight))
        noise = noise_m + noise_per_m2 * distance**2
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
def _fit_unknown(own: Indices, seen: ViewPoints, eye: Floats, sight: float, body: Any) -> bool:
    """Fits a footprint to what was seen. Returns whether it is small enough, and stands on the ground."""
    foot = np.inf
    high = -np.inf
    ground = 0.0
    for index in own:
        if seen.heights[index] < foot:
            foot = seen.heights[index]
            ground = seen.points[index, 2] - foot
        high = max(high, seen.points[index, 2])
    back, front, right, left = _extents(seen.points, own, 1, sight)
    heading = sight
    if foot > _HIGHEST_FOOT_M:
        return False
    if max(front - back, left - right) > _LONG_M:
        heading = _heading_of_sides(seen.points, own, eye, 0.0)
        back, front, right, left = _extents(seen.points, own, 1, heading)
    if max(front - back, left - right) > LARGEST_UNKNOWN_M:
        return False
    _set_footprint(back, front, right, left, heading, body)
    body.position[2] = (ground + high) / 2
    body.size[2] = max(high - ground, 0.02)
    body.is_measured = True
    _take_samples(seen.points, own, body)
    return True
