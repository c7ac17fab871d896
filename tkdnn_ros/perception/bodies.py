"""Finds each box's body among the readings, and the bodies that no box explains. All is in the ground frame."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.footprints import (
    CLOSE_M,
    LARGEST_UNKNOWN_M,
    LONG_M,
    ViewPoints,
    extents,
    fit_body,
    fit_unknown,
    line_of_sight,
)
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
_DEEP_M = 0.8  # a deeper body may show parts behind a gap

_LEAST_UNKNOWN_READINGS = 6
_LEAST_UNEXPLAINED = 0.3  # of a cluster's cells
_SIDE_GAP_M = 0.1
_SIDE_GAP_ANGLE = 0.05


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
        fit_body(frustum, own, seen, eye, doubt_m, noise_per_m2, body)
        length = max(body.size[0], body.size[1]) if math.isnan(frustum.class_size[0]) else frustum.class_size[0]
        for index in own:
            claims[index] = length
            if seen.cell_of[index] >= 0:
                cells[seen.cell_of[index]].body = row
        if length > LONG_M:  # its far parts must not pass for the next car in the row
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
        is_rival = length > LONG_M and other.class_size[0] == length and not bodies[row].is_measured
        if is_rival and _iou(frustum.box, other.box) > 0.1:
            is_theirs |= abs(distance - other.distance) < abs(distance - frustum.distance) / 2
    return is_theirs


@compiled_helper
def _claim_footprint(body: Any, near: Indices, points: Points, length: float, claims: NDArray[np.float32]) -> None:
    cos = math.cos(body.heading)
    sin = math.sin(body.heading)
    x, y, _ = body.position
    half_length = body.size[0] / 2 + CLOSE_M
    half_width = body.size[1] / 2 + CLOSE_M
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
