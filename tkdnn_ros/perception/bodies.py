"""Tells the readings of each box's body from the background and from what hides it, in the ground frame."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper, counting_sort, norm
from tkdnn_ros.perception.footprints import CLOSE_M, LONG_M, Picks, ViewPoints, fit_body, spread_out
from tkdnn_ros.perception.frame_view import ScanInGround
from tkdnn_ros.perception.objects import Floats, Indices, Points, Records

_STRIPS = 64  # the readings are sorted into columns of the image, so that a box reads only its own
_VOTERS = 48
_MEAN_WEIGHT = (8 / 15) ** 2  # over a whole box
# What is left for a reading that a much larger body has taken, as a table takes a chair's, or a person a bag's.
_CLAIMED_WEIGHT = 0.5
_HEAD_SHARE = 0.17  # of a box, at its top, in which a sensor may miss the body
_SHORT_WEIGHT = 0.25  # for a cluster that ends far below that
_HIDDEN_SHARE = 0.5  # of a box, which shows readings that are not its body's
_ODD_SIZE = 0.1  # the likelihood that is left for a body far from its class's size
_LEAP = 0.03  # and for one that has leapt towards the sensor
_LIKELIEST = 1 + _ODD_SIZE
_MOST_LEAD = 2.5  # standard deviations, by which a body may be off the range that its track expects
_LEAST_SHOWN = 0.03  # of a box's readings: fewer may be strays
_LEAST_SCORE = 0.03  # a few readings are enough where the class's size expects them, and a third of the box elsewhere
_WHOLE_CLUSTER = 0.75
_SAME_BOX_IOU = 0.8
_TOUCHING_IOU = 0.1
_SINKING_M = 0.09  # how far under the transforms' ground a foot may seem to be: metres, and radians more
_SINKING_TILT = 0.045
_DEEP_M = 0.8  # a deeper body may show parts behind a gap

_TALLY = np.dtype([("readings", "i4"), ("top", "f4"), ("near", "f4"), ("is_whole", "?")], align=True)
"""What one box shows of a cluster: how many readings, their top row and least range, and whether that is all of it."""


class MaskPixels(NamedTuple):
    """The masks of a frame's boxes, end to end."""

    pixels: NDArray[np.bool_]
    places: NDArray[np.int64]
    """For each box: where its pixels start, and their left, top, width and height. The width is 0 for no mask.

    Where no box has one, a single row serves all.
    """


class _Marks(NamedTuple):
    """What is noted of a frame's readings while its boxes choose."""

    cluster_of: Indices
    """For each reading, or -1."""
    claims: NDArray[np.float32]
    """For each reading: the length of the body that has taken it, or 0."""
    tallies: Records
    """For each cluster, and last for the readings in none: its `_TALLY` in the present box."""


class _Votes(NamedTuple):
    """Some of the readings in one box. Each opens a window of range in its cluster."""

    readings: Indices
    clusters: Indices
    ranges: NDArray[np.float32]
    weights: NDArray[np.float32]
    ends: NDArray[np.float32]
    shares: NDArray[np.float32]
    """Where each one's window ends, and the weight of the votes in it."""


@compiled_helper
def measure_boxes(frustums: Records, masks: MaskPixels, scan: ScanInGround, eye: Floats, bodies: Records) -> None:
    """Measures the body of each box that the sensor shows, and marks its cells. Nearer boxes choose first.

    A body's `heading` is that of an earlier frame, or NaN.
    """
    seen = scan.points
    cells = scan.clusters.cells
    order = _nearest_first(frustums)
    sorted_points, starts, strips_per_px = _sort_into_strips(seen.columns)
    inside = np.empty(len(seen.points), np.uint32)
    marks = _start_marks(scan)
    votes = _Votes(
        np.empty(_VOTERS, np.int32),
        np.empty(_VOTERS, np.int32),
        np.empty(_VOTERS, np.float32),
        np.empty(_VOTERS, np.float32),
        np.empty(_VOTERS, np.float32),
        np.empty(_VOTERS, np.float32),
    )
    for turn, row in enumerate(order):
        frustum = frustums[row]
        body = bodies[row]
        if not math.isfinite(frustum.opening[0] + frustum.opening[1]):
            continue
        first = starts[min(max(int(frustum.box[0] * strips_per_px), 0), _STRIPS - 1)]
        last = starts[min(max(int(frustum.box[2] * strips_per_px), 0), _STRIPS - 1) + 1]
        near = sorted_points[first:last]
        twin, is_alone = _compare_boxes(frustum, frustums, order, bodies)
        if twin >= 0:  # one body under two classes
            bodies[row] = bodies[twin]
            body.same_as = twin
            continue
        mask = masks.places[row if len(masks.pixels) else 0]
        count = _gather(frustum, near, seen, masks.pixels, mask, inside)
        if count < 2:
            continue
        has_mask = mask[3] > 0
        expected = float(count)
        if scan.sample_area_px > 0 and not has_mask:
            area = (frustum.box[2] - frustum.box[0]) * (frustum.box[3] - frustum.box[1])
            expected = max(area / scan.sample_area_px, expected)
        body.is_partial = count > max(_HIDDEN_SHARE * expected, 3)
        _tally(frustum, inside[:count], seen, scan.clusters.sizes, marks, eye)
        if not _shows_expected(frustum, marks.tallies, count):
            frustum.expected_near = np.nan
        _cast_votes(frustum, inside[:count], count / expected, has_mask, seen, marks, eye, votes)
        best, doubt_m = _elect(frustum, votes, min(count, _VOTERS), has_mask, eye[2], scan.noise_m, scan.noise_per_m2)
        if best < 0:
            continue
        noise = scan.noise_m + scan.noise_per_m2 * votes.ranges[best] ** 2
        # A depth image smears the edge of a body far behind it.
        may_be_whole = is_alone and scan.noise_per_m2 == 0
        count = _keep_body(frustum, inside[:count], votes, best, noise, has_mask, may_be_whole, seen.points, marks, eye)
        own = inside[:count]
        if count == 0 or _is_of_nearer_box(frustums, order[: turn + 1], bodies, own, seen.points, eye):
            continue
        fit_body(frustum, own, seen, eye, norm(noise, doubt_m), scan.noise_per_m2, body)
        length = max(body.size[0], body.size[1]) if math.isnan(frustum.class_size[0]) else frustum.class_size[0]
        for index in own:
            marks.claims[index] = length
            if seen.cell_of[index] >= 0:
                cells[seen.cell_of[index]].body = row
        if length > LONG_M:  # its far parts must not pass for the next car in the row
            _claim_footprint(body, near, seen.points, length, marks.claims)


@compiled_helper
def _start_marks(scan: ScanInGround) -> _Marks:
    cells, cell_of, sizes = scan.clusters
    cluster_of = np.empty(len(cell_of), np.int32)
    for index, cell in enumerate(cell_of):
        cluster_of[index] = cells[cell].cluster if cell >= 0 else -1
    return _Marks(cluster_of, np.zeros(len(cell_of), np.float32), np.empty(len(sizes) + 1, _TALLY))


@compiled_helper
def _nearest_first(frustums: Records) -> Indices:
    """The boxes in the order of their ranges, as their tracks or else their sizes tell. Those with none come last."""
    order = np.empty(len(frustums), np.int32)
    distances = np.empty(len(frustums))
    for row, frustum in enumerate(frustums):
        distance = frustum.distance
        if not math.isnan(frustum.expected_near) and not frustum.away[2]:
            distance = frustum.expected_near * (1 + _depth_share(frustum) / 2)
        distance = np.inf if math.isnan(distance) else distance
        place = row
        while place > 0 and distances[place - 1] > distance:
            distances[place] = distances[place - 1]
            order[place] = order[place - 1]
            place -= 1
        distances[place] = distance
        order[place] = row
    return order


@compiled_helper
def _compare_boxes(frustum: Any, frustums: Records, order: Indices, bodies: Records) -> tuple[int, bool]:
    """The row of a measured box that shows the same body as one, or -1, and whether no other box overlaps it."""
    is_alone = True
    for row in order:
        other = frustums[row].box
        if (other[0] < frustum.box[2]) & (frustum.box[0] < other[2]):
            overlap = _iou(frustum.box, other)
            apart = abs(frustums[row].expected_near - frustum.expected_near)
            if overlap > _SAME_BOX_IOU and bodies[row].is_measured and not apart > _MOST_LEAD * frustum.expected_spread:
                return int(row), False
            is_alone &= not _TOUCHING_IOU < overlap <= _SAME_BOX_IOU
    return -1, is_alone


@compiled_helper
def _is_of_nearer_box(
    frustums: Records, rows: Indices, bodies: Records, own: Picks, points: Points, eye: Floats
) -> bool:
    """Whether the readings of the last of some boxes suit an earlier one better, which was left without readings."""
    frustum = frustums[rows[-1]]
    length = frustum.class_size[0]
    if not length > LONG_M:
        return False
    distance = np.inf
    for index in own:
        distance = min(distance, _range_of(frustum, points, index, eye) + length / 4)
    is_theirs = False
    for row in rows[:-1]:
        other = frustums[row]
        is_rival = other.class_size[0] == length and not bodies[row].is_measured
        if is_rival and _iou(frustum.box, other.box) > _TOUCHING_IOU:
            is_theirs |= abs(distance - other.distance) < abs(distance - frustum.distance)
    return is_theirs


@compiled_helper
def _claim_footprint(body: Any, near: Picks, points: Points, length: float, claims: NDArray[np.float32]) -> None:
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
def _sort_into_strips(columns: NDArray[np.float32]) -> tuple[Picks, Picks, float]:
    """The readings by strip, where each strip starts, and the strips to a pixel. Those out of view come last."""
    width = np.float32(1)
    for column in columns:
        width = column if column > width else width
    scale = np.float32(_STRIPS / (width + 1))
    strips = np.empty(len(columns), np.uint8)
    for index, column in enumerate(columns):
        strips[index] = max(column * scale, np.float32(0)) if column == column else _STRIPS
    ordered, starts = counting_sort(strips)
    return ordered, starts, float(scale)


@compiled_helper
def _iou(a: Floats, b: Floats) -> float:
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0.0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0.0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@compiled_helper
def _gather(
    frustum: Any, near: Picks, seen: ViewPoints, pixels: NDArray[np.bool_], mask: NDArray[np.int64], inside: Picks
) -> int:
    """Lists the readings in a box, or on its mask, and returns their number."""
    left, top, right, bottom = frustum.box
    columns = seen.columns
    rows = seen.rows
    count = 0
    for index in near:  # with no branch, which would be mispredicted
        inside[np.uint32(count)] = index
        count += (top <= rows[index]) & (rows[index] <= bottom) & (left <= columns[index]) & (columns[index] <= right)
    start, mask_left, mask_top, width, height = mask
    if width == 0:
        return count
    kept = 0
    for index in inside[:count]:
        x = int(columns[index] + 0.5) - mask_left
        y = int(rows[index] + 0.5) - mask_top
        inside[kept] = index
        kept += 0 <= x < width and 0 <= y < height and pixels[start + y * width + x]
    return kept


@compiled_helper
def _tally(frustum: Any, inside: Picks, seen: ViewPoints, sizes: Indices, marks: _Marks, eye: Floats) -> None:
    cluster_of, _, tallies = marks
    points, _, _, rows, _ = seen
    for tally in tallies:
        tally.readings = 0
        tally.top = tally.near = np.inf
    for index in inside:
        tally = tallies[cluster_of[index]]
        tally.readings += 1
        tally.top = rows[index] if rows[index] < tally.top else tally.top
        distance = np.float32(_range_of(frustum, points, index, eye))
        tally.near = distance if distance < tally.near else tally.near
    for cluster, tally in enumerate(tallies):
        tally.is_whole = cluster < len(sizes) and tally.readings > _WHOLE_CLUSTER * sizes[cluster]


@compiled_helper
def _shows_expected(frustum: Any, tallies: Records, count: int) -> bool:
    """Whether a cluster in a box begins where its track expects the body. If none does, the body may have leapt."""
    is_shown = False
    for tally in tallies[:-1]:
        is_there = abs(tally.near - frustum.expected_near) < _MOST_LEAD * frustum.expected_spread
        is_shown |= is_there and tally.readings > _LEAST_SHOWN * count
    return is_shown and not frustum.away[2]


@compiled_helper
def _range_of(frustum: Any, points: Points, index: int, eye: Floats) -> float:
    away = frustum.away
    return (
        (points[index, 0] - eye[0]) * away[0]
        + (points[index, 1] - eye[1]) * away[1]
        + (points[index, 2] - eye[2]) * away[2]
    )


@compiled_helper
def _cast_votes(
    frustum: Any,
    inside: Picks,
    filled: float,
    has_mask: bool,
    seen: ViewPoints,
    marks: _Marks,
    eye: Floats,
    votes: _Votes,
) -> None:
    """Picks the voters among a box's readings, which fill a share of it. Those in its middle weigh most."""
    cluster_of, claims, tallies = marks
    voters = min(len(inside), _VOTERS)
    left, top, right, bottom = frustum.box
    highest = np.inf
    for tally in tallies[:-1]:
        highest = min(highest, tally.top)
    for voter in range(voters):
        index = inside[spread_out(voter, voters, len(inside))]
        distance = _range_of(frustum, seen.points, index, eye)
        across = (seen.columns[index] - left) / (right - left)
        down = (seen.rows[index] - top) / (bottom - top)
        weight = 1.0 if has_mask else (16 * across * (1 - across) * down * (1 - down)) ** 2 / _MEAN_WEIGHT
        if claims[index]:
            weight *= _CLAIMED_WEIGHT if claims[index] > _largest_rival_m(frustum, distance) else 0.0
        cluster = cluster_of[index]
        if cluster >= 0:  # a body reaches the top of its box, and what hides it mostly does not
            shortfall = (tallies[cluster].top - highest) / (bottom - top)
            weight *= min(max(2 - shortfall / _HEAD_SHARE, _SHORT_WEIGHT), 1.0)
        votes.readings[voter] = index
        votes.clusters[voter] = cluster
        votes.ranges[voter] = distance
        votes.weights[voter] = weight * filled / voters


@compiled_helper
def _elect(
    frustum: Any, votes: _Votes, voters: int, has_mask: bool, camera_height: float, noise_m: float, noise_per_m2: float
) -> tuple[int, float]:
    """The voter at the body's near side, or -1, and how unsure that range is.

    A box also shows the background and what stands before its body. The window wins that best fills the box at a
    likely range.
    """
    _, clusters, ranges, weights, ends, shares = votes
    half_depth = _depth_share(frustum) / 2
    for voter in range(voters):
        ends[voter] = ranges[voter] * (1 + half_depth) + noise_m + noise_per_m2 * ranges[voter] ** 2
        shares[voter] = 0
    for other in range(voters):
        cluster = clusters[other]
        distance = ranges[other]
        weight = weights[other]
        for voter in range(voters):
            is_in_window = (cluster == clusters[voter]) & (ranges[voter] <= distance) & (distance <= ends[voter])
            shares[voter] += weight if is_in_window else np.float32(0)
    best = 0
    for voter in range(voters):
        best = voter if shares[voter] > shares[best] else best
    largest = shares[best]
    for voter in range(voters if has_mask else 0):  # a mask's stray pixels must not win for lying at a likely range
        shares[voter] *= shares[voter] / largest
    best_score = largest * _likelihood(frustum, np.float64(ranges[best]), camera_height)
    for voter in range(voters):
        if shares[voter] * _LIKELIEST > best_score:
            score = shares[voter] * _likelihood(frustum, np.float64(ranges[voter]), camera_height)
            if score > best_score:
                best = voter
                best_score = score
    if not best_score > _LEAST_SCORE:
        return -1, 0.0
    extent = _extent(frustum, np.float64(ranges[best]))
    doubt_m = 0.0  # a window elsewhere that scores nearly as well may be the body instead
    for voter in range(voters):
        behind = ranges[voter] - ranges[best]
        at_most = (shares[voter] / best_score) ** 2 * abs(behind) / 2
        if clusters[voter] != clusters[best] and not 0 < behind < extent and at_most * _LIKELIEST**2 > doubt_m:
            doubt_m = max(doubt_m, at_most * _likelihood(frustum, np.float64(ranges[voter]), camera_height) ** 2)
    return best, doubt_m


@compiled_helper
def _depth_share(frustum: Any) -> float:
    """A box's body's extent along `away`, for each metre of its range."""
    size = frustum.class_size
    if math.isnan(size[2]):
        return min(frustum.opening[0], frustum.opening[1])
    return (size[2] if frustum.away[2] else (size[0] + size[1]) / 2) / frustum.distance


@compiled_helper
def _likelihood(frustum: Any, near: float, camera_height: float) -> float:
    """How well a range of its near side suits a box and its track."""
    likelihood = _by_box(frustum, near, camera_height)
    # What is nearer than the body can have come hides it, unless the box shows that its track has changed bodies.
    lead = (frustum.expected_near - near) / frustum.expected_spread
    if lead > 0 and 2 * _by_box(frustum, frustum.expected_near, camera_height) > likelihood:
        likelihood *= _LEAP + (1 - _LEAP) * math.exp(lead * lead / -2)
    return likelihood


@compiled_helper
def _by_box(frustum: Any, near: float, camera_height: float) -> float:
    """How well a range of its near side suits a box, by its class's size or by its foot."""
    away = frustum.away
    slant = 1 / (away[0] * frustum.centre[0] + away[1] * frustum.centre[1] + away[2] * frustum.centre[2])
    distance = max(near, 1e-3) * (1 + _depth_share(frustum) / 2) * slant
    surprise = math.log(distance / frustum.distance) / frustum.spread
    by_size = 1.0 if math.isnan(surprise) else math.exp(surprise * surprise / -2)
    likelihood = _ODD_SIZE + max(by_size, _by_foot(frustum, near * slant, camera_height))
    # Further off than where its foot meets the ground, a body would stand under the ground.
    if camera_height > 0 and near * (slant * frustum.drop - _SINKING_TILT) > camera_height + _SINKING_M:
        likelihood *= _ODD_SIZE
    return likelihood


@compiled_helper
def _extent(frustum: Any, near: float) -> float:
    """How far a box's body may reach behind its near side."""
    size = frustum.class_size
    if math.isnan(size[2]):
        return 1.5 * _depth_share(frustum) * near
    extent = math.sqrt(size[0] ** 2 + size[1] ** 2)
    if frustum.away[2] or frustum.opening[0] * near < size[2] / 2:  # it is seen from above, or it lies
        return max(extent, size[2])
    if frustum.opening[0] * near < 0.75 * size[2]:  # it sits
        return max(extent, size[2] / 2)
    return extent


@compiled_helper
def _keep_body(
    frustum: Any,
    inside: Picks,
    votes: _Votes,
    best: int,
    noise: float,
    has_mask: bool,
    may_be_whole: bool,
    points: Points,
    marks: _Marks,
    eye: Floats,
) -> int:
    """Moves the readings of the elected window's body to the front of `inside`, and returns their number.

    `may_be_whole` lets it have all of a cluster that lies in its box.
    """
    cluster_of, claims, tallies = marks
    near = np.float64(votes.ranges[best])
    elected = votes.clusters[best]
    height = frustum.class_size[2]
    extent = _extent(frustum, near)
    ahead = 0.3 * extent
    if may_be_whole and not math.isnan(height) and tallies[elected].is_whole:
        extent = ahead = max(extent, height)  # be it a rider with a bicycle
    shares_claimed = claims[votes.readings[best]] > 0
    largest_refused = _largest_rival_m(frustum, near) if shares_claimed else np.inf
    count = 0
    for index in inside:
        behind = _range_of(frustum, points, index, eye) - near
        cluster = cluster_of[index]
        is_free = (claims[index] == 0) | (claims[index] > largest_refused)
        # A piece of it is such as a roof, behind a windscreen.
        is_piece = (extent > _DEEP_M) & (behind > 0) & tallies[cluster].is_whole
        is_its = (cluster == elected) | has_mask | is_piece
        inside[np.uint32(count)] = index
        count += (-ahead <= behind) & (behind <= extent + noise) & is_free & is_its
    return count


@compiled_helper
def _by_foot(frustum: Any, distance: float, camera_height: float) -> float:
    """How well a distance puts the box's foot on the ground, which tells a child from an adult further off."""
    if frustum.is_cut[0] or frustum.drop < _SINKING_TILT or camera_height <= 0:
        return 0.0
    spread = 0.05 + _SINKING_TILT / 3 / frustum.drop
    surprise = math.log(max(distance, 1e-3) * frustum.drop / camera_height) / spread
    return min(0.08 / spread, 0.5) * math.exp(surprise * surprise / -2)


@compiled_helper
def _largest_rival_m(frustum: Any, distance: float) -> float:
    """The length past which a body may hold a box's readings and still share them with it."""
    return 1.5 * (frustum.opening[1] * distance if math.isnan(frustum.class_size[0]) else frustum.class_size[0])
