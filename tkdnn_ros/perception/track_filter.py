"""One track: the Kalman filter of its box, and the evidence that confirms and ends it.

To the tracker, a frame's boxes are centres and sizes, which overlap and which the border may cut.
The camera's own motion is taken out of each track: its turn, its travel, and the step on which the boxes agree.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Records = NDArray[Any]
Record = Any

X, Y, WIDTH, HEIGHT = range(4)
FAR_OUTSIDE_PX = 1e7
_BORDER_PX = 1.5

BOX = np.dtype(
    [
        ("value", "f8", 4),  # centre and size, in pixels
        ("score", "f8"),
        ("cover", "f8"),  # from 0 to 1: how much it lies on a better box of its class
        ("class_id", "i8"),
        ("track", "i8"),
        ("is_strong", "?"),
        ("is_new", "?"),
    ],
    align=True,
)

# The filter. Its standard deviations are in box sizes and seconds, so that resolution and range do not matter.
NOISE = (0.18, 0.12, 0.14, 0.091)
FIRST_SPEED = (4.4, 0.86, 0.82, 0.82)
_ACCELERATION = (0.94, 0.11, 0.15, 0.15)
PERSPECTIVE = 0.71
"""How much of a box's growth is taken for an approach. The rest is a side that comes into view, or noise."""
_GROWTH_FADES_S = 0.28
"""A lost track stops growing, as its last boxes were often cut by what hid it."""
HORIZON_S = 3.0
"""A track that has been lost for longer waits where it is, and grows no more doubtful."""
_SCORE_GAIN = 0.2

# Confirmation.
_SURE_SCORE = 0.75
"""Two detections with this score confirm a track. Fainter ones count for much less, down to `_LEAST_EVIDENCE`."""
_LEAST_EVIDENCE = 0.15
_STEADY_S = 0.39
_STEADY_DETECTIONS = 3
"""A track of any score is confirmed once it is `_STEADY_S` old, and has this many detections."""
_CLEAR_COVER = 0.36
"""A box that is covered more than this is no detection, but counts `_COVERED_DETECTION`."""
_COVERED_DETECTION = -0.3
_UNCONFIRMED_LIFETIME_S = 0.15
UNCONFIRMED = -1
NEEDS_ID = -2

TRACK = np.dtype(
    [
        ("value", "f8", 4),
        ("rate", "f8", 4),  # the centre's in pixels, and the size's as a share of itself
        ("flow", "f8", 4),  # what the camera's travel last added to that
        ("variance", "f8", 4),  # these three are in box sizes
        ("covariance", "f8", 4),
        ("rate_variance", "f8", 4),
        ("score", "f8"),
        ("evidence", "f8"),
        ("detections", "f8"),
        ("age_s", "f8"),
        ("unseen_s", "f8"),
        ("misses", "i8"),  # frames in a row
        ("class_id", "i8"),
        ("id", "i8"),
        ("follows_travel", "?"),  # if not, `rate` holds what the camera's travel does to it too
        # The rest is the reidentifier's.
        ("is_withheld", "?"),  # it shows no id until it has been embedded, or until `withheld_until`
        ("is_in_doubt", "?"),
        ("withheld_until", "f8"),
        ("embedded_at", "f8"),
        ("serial", "i8"),  # tells it from its camera's other tracks. 0 until it is numbered
        ("recent", "i8"),  # the row with the mean of its embeddings since the last cause for doubt, or -1
        ("weight", "f8"),  # of that mean
    ],
    align=True,
)

_VOTE_TAILS = 0.66
_VOTE_DOUBT = 4.0
"""How much disagreement among the pairs shrinks their common step."""
_STILL_VOTE = 0.46


@compiled_helper
def read_boxes(xyxy: Any, score: Any, class_id: Any, is_strong: Any, weak_score: float, boxes: Records) -> None:
    """Fills in `boxes`. The x of a box which cannot be tracked is infinite."""
    for row in range(len(boxes)):
        box = boxes[row]
        value = box["value"]
        is_usable = is_strong[row] or score[row] >= weak_score
        for axis in range(2):
            low = float(xyxy[row, axis])
            high = float(xyxy[row, axis + 2])
            value[axis] = (low + high) / 2
            value[axis + 2] = max(high - low, 1.0)
            is_usable = is_usable and abs(low) + abs(high) < FAR_OUTSIDE_PX
        if not is_usable:
            value[X] = math.inf
        box["score"] = min(max(float(score[row]), weak_score), 1.0)
        box["cover"] = 0.0
        box["class_id"] = class_id[row]
        box["track"] = -1
        box["is_strong"] = box["is_new"] = is_strong[row] and is_usable


@compiled_helper
def order_from_left(boxes: Records) -> Indices:
    """The rows of the boxes by their x. This is Shell's sort, since Numba takes seconds to compile `argsort`."""
    rows = np.empty(len(boxes), np.int64)
    for row in range(len(boxes)):
        rows[row] = row
    for gap in (121, 40, 13, 4, 1):
        for start in range(gap, len(boxes)):
            row = rows[start]
            place = start
            while place >= gap and boxes[rows[place - gap]]["value"][X] > boxes[row]["value"][X]:
                rows[place] = rows[place - gap]
                place -= gap
            rows[place] = row
    return rows


@compiled_helper
def find_border(view: Floats, boxes: Records) -> None:
    """Learns the border of the image, or of its crop, as the line that boxes reach again and never cross.

    The view's first row is how far left, up, right and down boxes have reached. Its second row is the same where that
    is a border, and else infinite.
    """
    for side in range(4):
        outwards = -1.0 if side < 2 else 1.0
        furthest = -math.inf
        for row in range(len(boxes)):
            value = boxes[row]["value"]
            if value[X] < math.inf:
                furthest = max(furthest, outwards * value[side % 2] + value[side % 2 + 2] / 2)
        if furthest > view[0, side] + _BORDER_PX:
            view[1, side] = math.inf
        elif furthest > view[0, side] - _BORDER_PX:
            view[1, side] = view[0, side]
        view[0, side] = max(view[0, side], furthest)


@compiled_helper
def is_cut(value: Floats, border: Floats) -> bool:
    """Whether a box reaches the left or the right border."""
    left = value[X] - value[WIDTH] / 2
    right = value[X] + value[WIDTH] / 2
    return bool(-left > border[0] - _BORDER_PX or right > border[2] - _BORDER_PX)


@compiled_helper
def clip(value: Floats, border: Floats, visible: Floats) -> bool:
    """Writes what the border leaves of a box, as a detector would give it, and tells whether its centre is in view."""
    is_in_view = True
    for axis in range(2):
        low = max(value[axis] - value[axis + 2] / 2, -border[axis])
        high = min(value[axis] + value[axis + 2] / 2, border[axis + 2])
        visible[axis] = (low + high) / 2 if high > low else value[axis]
        visible[axis + 2] = high - low if high > low else value[axis + 2]
        is_in_view = is_in_view and low < value[axis] < high
    return is_in_view


@compiled_helper
def find_cover(boxes: Records, from_left: Indices) -> None:
    """Notes how much each box lies on a better one. A faint box that does is mostly a part, or two objects in one."""
    for place in range(len(boxes)):
        box = boxes[from_left[place]]
        value = box["value"]
        for direction in (-1, 1):
            for at in range(place + direction, len(boxes) if direction > 0 else -1, direction):
                other = boxes[from_left[at]]
                if not abs(other["value"][X] - value[X]) < value[WIDTH]:
                    break
                if other["class_id"] == box["class_id"] and other["score"] < box["score"]:
                    other["cover"] = max(other["cover"], _cover(other["value"], value))


@compiled_helper
def _cover(value: Floats, better: Floats) -> float:
    """The share of a box that lies on a better one, unless it shows something smaller that stands in front."""
    if not stands_behind(value, better) and value[HEIGHT] < 0.6 * better[HEIGHT]:
        return 0.0
    return overlap(value, better) / area(value)


@compiled_helper
def stands_behind(value: Floats, other: Floats) -> bool:
    """Whether a box's foot is clearly higher in the image than another's."""
    return bool(value[Y] + value[HEIGHT] / 2 <= other[Y] + other[HEIGHT] / 2 - 0.05 * other[HEIGHT])


@compiled_helper
def area(value: Floats) -> float:
    return float(value[WIDTH] * value[HEIGHT])


@compiled_helper
def overlap(first: Floats, second: Floats) -> float:
    area = 1.0
    for axis in range(2):
        shared = (first[axis + 2] + second[axis + 2]) / 2 - abs(first[axis] - second[axis])
        area *= max(min(shared, first[axis + 2], second[axis + 2]), 0.0)
    return area


@compiled_helper
def iou(first: Floats, second: Floats) -> float:
    shared = overlap(first, second)
    return shared / (area(first) + area(second) - shared)


@compiled_helper
def first_from(boxes: Records, from_left: Indices, x: float) -> int:
    """The first place in `from_left` whose box has its centre at `x` or beyond."""
    first = 0
    last = len(boxes)
    while first < last:
        middle = (first + last) // 2
        if boxes[from_left[middle]]["value"][X] < x:
            first = middle + 1
        else:
            last = middle
    return first


@compiled_helper
def box_variance(box: Record, axis: int) -> float:
    """How far a box strays from its object. A faint one strays further."""
    return float((NOISE[axis] / box["score"]) ** 2)


@compiled
def start_track(track: Record, box: Record) -> None:
    """Makes a track of a box that was seen once, and may be moving in any direction."""
    for axis in range(4):
        track["value"][axis] = box["value"][axis]
        track["rate"][axis] = track["flow"][axis] = 0.0
        track["variance"][axis] = box_variance(box, axis)
        track["covariance"][axis] = 0.0
        track["rate_variance"][axis] = FIRST_SPEED[axis] ** 2
    track["score"] = box["score"]
    track["evidence"] = track["detections"] = track["age_s"] = 0.0
    track["id"] = UNCONFIRMED
    track["misses"] = track["serial"] = 0
    track["follows_travel"] = track["is_withheld"] = False


@compiled
def predict(track: Record, seconds: float) -> None:
    """Moves a track ahead at a constant velocity in space: what comes nearer grows, and speeds up in the image."""
    value = track["value"]
    rate = track["rate"]
    if track["misses"]:
        rate[WIDTH] *= math.exp(-seconds / _GROWTH_FADES_S)
        rate[HEIGHT] *= math.exp(-seconds / _GROWTH_FADES_S)
    zoom = 1 / min(max(1 - PERSPECTIVE * rate[HEIGHT] * seconds, 0.5), 2.0)
    for axis in range(2):
        value[axis] += rate[axis] * seconds * zoom
        rate[axis] *= zoom * zoom
        growth = rate[axis + 2] * seconds * math.sqrt(zoom)
        value[axis + 2] *= math.exp(min(max(growth, -1.0), 1.0))
        rate[axis + 2] *= zoom
    for axis in range(4):
        noise = _ACCELERATION[axis] ** 2 * seconds
        drift = track["rate_variance"][axis] * seconds
        track["variance"][axis] += seconds * (2 * track["covariance"][axis] + drift + noise * seconds / 3)
        track["covariance"][axis] += drift + noise * seconds / 2
        track["rate_variance"][axis] += noise


@compiled
def correct(track: Record, box: Record) -> None:
    """Moves a track towards its box, with a Kalman filter for each of x, y and the logarithms of the sides."""
    value = track["value"]
    seen = box["value"]
    for axis in range(4):
        noise = box_variance(box, axis)
        spread = track["variance"][axis] + noise
        gain = track["variance"][axis] / spread
        rate_gain = track["covariance"][axis] / spread
        if axis < 2:
            surprise = seen[axis] - value[axis]
            value[axis] += gain * surprise
        else:
            surprise = math.log(seen[axis] / value[axis])
            value[axis] *= math.exp(gain * surprise)
        track["rate"][axis] += rate_gain * surprise
        track["rate_variance"][axis] -= rate_gain * track["covariance"][axis]
        track["variance"][axis] = gain * noise
        track["covariance"][axis] = rate_gain * noise


@compiled_helper
def count_detection(track: Record, box: Record) -> None:
    """Notes that a track has been seen, and confirms it if its boxes have been sure enough, or steady enough."""
    track["class_id"] = box["class_id"]
    track["score"] += _SCORE_GAIN * (box["score"] - track["score"])
    track["unseen_s"] = 0.0
    track["misses"] = 0
    if box["cover"] < _CLEAR_COVER or track["age_s"] == 0:
        track["detections"] += 1.0 if box["is_strong"] else 0.5
    else:
        track["detections"] += _COVERED_DETECTION
    if track["id"] == UNCONFIRMED and box["is_strong"]:
        evidence = min(max(0.5 * (box["score"] / _SURE_SCORE) ** 4, _LEAST_EVIDENCE), 0.9)
        track["evidence"] += evidence * (1 - box["cover"] * (1 - box["score"]))
        is_steady = track["age_s"] >= _STEADY_S and track["detections"] >= _STEADY_DETECTIONS
        if track["evidence"] >= 1 or is_steady:
            track["id"] = NEEDS_ID


@compiled_helper
def is_alive(track: Record, lifetime_s: float) -> bool:
    """Whether a track still waits for a box. An unconfirmed one may miss a frame, but not most frames."""
    if track["id"] == UNCONFIRMED:
        is_lost = track["misses"] > 1 and track["unseen_s"] > _UNCONFIRMED_LIFETIME_S
        if is_lost or track["detections"] <= 0:
            return False
    return bool(track["unseen_s"] <= lifetime_s)


class Travel(NamedTuple):
    """How a camera has moved from its place since the last frame, and what tells how far away its boxes are."""

    parallax: Floats
    """K t / fy, where K is the camera matrix, and t the last frame's origin in this one's optical frame."""
    heights_m: Floats
    """The usual height of each class, or NaN."""


@compiled_helper
def follow_turn(value: Floats, warp: Floats) -> bool:
    """Moves a box through a homography, and tells whether it is still in front of the camera."""
    determinant = 0.0
    for i in range(3):
        j = (i + 1) % 3
        k = (i + 2) % 3
        determinant += warp[0, i] * (warp[1, j] * warp[2, k] - warp[1, k] * warp[2, j])
    if not math.isfinite(determinant):
        return True
    x = value[X]
    y = value[Y]
    depth = warp[2, 0] * x + warp[2, 1] * y + warp[2, 2]
    for axis in range(2):
        value[axis] = (warp[axis, 0] * x + warp[axis, 1] * y + warp[axis, 2]) / depth
    # Each side is stretched as at the centre, since the bounds of the corners would grow with every roll.
    for axis in range(2):
        across = warp[0, axis] - value[X] * warp[2, axis]
        down = warp[1, axis] - value[Y] * warp[2, axis]
        value[axis + 2] *= math.hypot(across, down) / abs(depth)
    # A homography's sign is free. That of a rotation has a positive determinant.
    return bool(depth * determinant > 0 and abs(value[X]) + abs(value[Y]) < FAR_OUTSIDE_PX)


@compiled_helper
def follow_travel(track: Record, parallax: Floats, nearness: float, seconds: float) -> None:
    """Moves a track as the camera's travel moves a thing that stands still. `nearness` is its pixels to a metre."""
    value = track["value"]
    zoom = 1 / max(1 + parallax[2] * nearness, 0.4)
    for axis in range(2):
        moved = (value[axis] + parallax[axis] * nearness) * zoom
        track["flow"][axis] = (moved - value[axis]) / seconds
        track["flow"][axis + 2] = math.log(zoom) / seconds
        value[axis] = moved
        value[axis + 2] *= zoom
        track["rate"][axis] *= zoom ** (2 * PERSPECTIVE)
        track["rate"][axis + 2] *= zoom**PERSPECTIVE


@compiled_helper
def stop_following_travel(track: Record) -> None:
    """Leaves a track's motion to its filter. What the border leaves of a box does not move as its object does."""
    track["follows_travel"] = False
    for axis in range(4):
        track["rate"][axis] += track["flow"][axis]
    for axis in (Y, HEIGHT):  # it soon stops growing. Doubt about x would let it take its neighbour's box
        track["variance"][axis] = NOISE[axis] ** 2
        track["covariance"][axis] = 0.0
        track["rate_variance"][axis] = FIRST_SPEED[axis] ** 2


@compiled_helper
def travel_shows(value: Floats, parallax: Floats, nearness: float) -> bool:
    """Whether `follow_travel` would change a box by more than its noise."""
    growth = -parallax[2] * nearness
    step = parallax[X] * nearness + value[X] * growth
    return bool(abs(growth) > NOISE[HEIGHT] or abs(step) > 2 * NOISE[X] * value[WIDTH])


@compiled_helper
def common_step(tracks: Records, boxes: Records, chosen: Indices, axis: int) -> float:
    """The step in pixels from track to box on which the pairs agree, as after a pan or a jolt of the camera."""
    mean = disagreement = 0.0
    others = 0
    for _ in range(3):  # each round gives less weight to the pairs that disagree with the last
        total = squares = weights = 0.0
        others = -1
        for index in range(len(tracks)):
            if chosen[index] < 0:
                continue
            track = tracks[index]
            box = boxes[chosen[index]]
            step = box["value"][axis] - track["value"][axis]
            size = track["value"][axis + 2]
            spread = (track["variance"][axis] + box_variance(box, axis)) * size * size
            weight = math.sqrt(size) / (spread + (step - mean) ** 2 / _VOTE_TAILS)
            total += weight * step
            squares += weight * step * step
            weights += weight
            others += 1
        if others < 1:  # a lone object must not pass for the camera
            return 0.0
        mean = total / weights
        disagreement = max(squares / weights - mean * mean, 0.0)
    agreement = mean * mean / max(mean * mean + _VOTE_DOUBT * disagreement / others, 1e-12)
    return mean * agreement * others / (others + _STILL_VOTE)
