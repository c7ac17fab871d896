"""Gives each object that one camera sees an id that lasts from frame to frame.

Each frame, the tracks are predicted, moved with the camera, matched to the boxes, and corrected. Everything after
`_homography` is compiled, and works on arrays of the records `_BOX` and `_TRACK`. `_advance` and `_match` lead it.
"""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.compiled import compiled

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Records = NDArray[Any]
Record = Any

WEAK_SCORE = 0.1
"""The lowest score of a box that may continue a track."""
LIFETIME_S = 3.0
"""How long a confirmed track waits for its next box, by default."""
MAX_TRACKS = 2 * MAX_DETECTIONS
"""Past this many tracks, those that have waited longest are forgotten."""

# Stamps.
_ASSUMED_STEP_S = 0.05
"""The time between two frames whose stamps do not tell."""
_JITTER_S = 0.11
"""A stamp that is this little behind the last one comes from the same clock."""
_LEAST_LIFETIME_FRAMES = 3.5
_LONGEST_USUAL_STEP_S = 0.5
"""A slower camera is tracked as if it had this interval. Over seconds, a speed says little about a place."""

# The filter. Its standard deviations are in box sizes and seconds, so that resolution and range do not matter.
_X, _Y, _WIDTH, _HEIGHT = range(4)
_NOISE = (0.18, 0.12, 0.14, 0.091)
_FIRST_SPEED = (4.4, 0.86, 0.82, 0.82)
_ACCELERATION = (0.94, 0.11, 0.15, 0.15)
_PERSPECTIVE = 0.71
"""How much of a box's growth is taken for an approach. The rest is a side that comes into view, or noise."""
_GROWTH_FADES_S = 0.28
"""A lost track stops growing, as its last boxes were often cut by what hid it."""
_HORIZON_S = 3.0
"""A track that has been lost for longer waits where it is, and grows no more doubtful."""
_SCORE_GAIN = 0.2

# The camera's own motion.
_VOTE_TAILS = 0.66
_VOTE_DOUBT = 4.0
"""How much disagreement among the pairs shrinks their common step."""
_STILL_VOTE = 0.46

# Matching. Worths and costs are in the manner of log likelihoods, and were fitted to `benchmarks/tracking.py`.
_WORTH = 11.0
_IOU_WORTH = 6.5
_MISFIT_COST = 2.4
_MISFIT_TAILS = 0.6
_VAGUENESS_COST = 0.48
_UNSEEN_COST_PER_S = 0.54
_FAINT_COST = 6.5
_COVER_COST = 11.0
_OTHER_CLASS_COST = 7.7
_UNCONFIRMED_PRIORITY = 0.16
_REACH = 5.0
"""How many standard deviations from its track a box may lie."""
_CANDIDATES = 6
"""How many boxes each track may choose from, which keeps a crowd cheap."""
_DUPLICATE_IOU = 0.55
_BORDER_PX = 1.5
_FAR_OUTSIDE_PX = 1e7

# Confirmation.
_SURE_SCORE = 0.75
"""Two sightings with this score confirm a track. Fainter ones count for much less, down to `_LEAST_EVIDENCE`."""
_LEAST_EVIDENCE = 0.15
_STEADY_S = 0.39
_STEADY_SIGHTINGS = 3
"""A track of any score is confirmed once it is `_STEADY_S` old, and has this many sightings."""
_CLEAR_COVER = 0.36
"""A box that is covered more than this is no sighting, but counts `_COVERED_SIGHTING`."""
_COVERED_SIGHTING = -0.3
_UNCONFIRMED_LIFETIME_S = 0.15
_UNCONFIRMED = -1
_NEEDS_ID = -2

_BOX = np.dtype(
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
_TRACK = np.dtype(
    [
        ("value", "f8", 4),
        ("rate", "f8", 4),  # the centre's in pixels, and the size's as a share of itself
        ("flow", "f8", 4),  # what the camera's travel last added to that
        ("variance", "f8", 4),  # these three are in box sizes
        ("covariance", "f8", 4),
        ("rate_variance", "f8", 4),
        ("score", "f8"),
        ("evidence", "f8"),
        ("sightings", "f8"),
        ("age_s", "f8"),
        ("unseen_s", "f8"),
        ("misses", "i8"),  # frames in a row
        ("class_id", "i8"),
        ("id", "i8"),
        ("follows_travel", "?"),  # if not, `rate` holds what the camera's travel does to it too
    ],
    align=True,
)
_NO_WARP = np.empty((0, 3))


class Travel(NamedTuple):
    """How a camera has moved from its place since the last frame, and what tells how far away its boxes are."""

    parallax: Floats
    """K t / fy, where K is the camera matrix, and t the last frame's origin in this one's optical frame."""
    heights_m: Floats
    """The usual height of each class, or NaN."""


_NO_TRAVEL = Travel(np.zeros(3), np.empty(0))


class _State(NamedTuple):
    """What is known after one frame. It is never changed, so a frame with a stray stamp can be taken back."""

    stamp: float
    steps: tuple[float, ...]
    """The seconds between the last few frames."""
    tracks: Records
    view: Floats
    """What the boxes have shown of the image's extent: see `_find_border`."""

    def at(self, stamp: float) -> tuple["_State", float]:
        """This state with the next frame's stamp, and the seconds until then."""
        step = stamp - self.stamp
        if not math.isfinite(stamp) or -_JITTER_S <= step <= 0:
            return self, _ASSUMED_STEP_S
        if step > 0:
            return _State(stamp, (*self.steps[-4:], step), self.tracks, self.view), step
        tracks = self.tracks[:0] if step < 0 else self.tracks
        return _State(stamp, self.steps, tracks, self.view), _ASSUMED_STEP_S

    def usual_step(self) -> float | None:
        """The camera's frame interval, once there has been one."""
        return statistics.median_low(self.steps) if self.steps else None


class Tracker:
    """Follows the boxes of one camera through time.

    Args:
        threshold: The score that a box needs to start a track. It may be assigned between frames, also as an array
            with a value for each box of the next frame.
        ids: Where ids come from. Trackers that share one counter never give out the same id.
        lifetime_s: How long a track waits for its next box. It always waits for three of the camera's frames.

    Example:
        >>> tracker = Tracker(threshold=0.3)
        >>> found = Detections(np.float32([[10, 10, 50, 90]]), np.float32([0.9]), np.int32([0]), ("person",))
        >>> [tracker.update(found, stamp).track_id.tolist() for stamp in (0.0, 0.1, 0.2)]
        [[-1], [1], [1]]
    """

    def __init__(
        self, threshold: float = 0.3, ids: Iterator[int] | None = None, lifetime_s: float = LIFETIME_S
    ) -> None:
        if not lifetime_s >= 0:
            raise TkdnnError(f"lifetime_s is {lifetime_s}. Give a number of seconds from 0.")
        self.threshold: float | NDArray[np.floating] = threshold
        self._ids = itertools.count(1) if ids is None else ids
        self._lifetime_s = lifetime_s
        view = np.array([[0, 0, 0, 0], [0, 0, math.inf, math.inf]])
        self._state = _State(math.nan, (), np.empty(0, _TRACK), view)
        self._previous = self._state

    def update(
        self,
        detections: Detections,
        stamp: float,
        warp: NDArray[np.floating] | None = None,
        travel: Travel | None = None,
    ) -> Detections:
        """Gives a frame's boxes their ids.

        Args:
            detections: The frame's boxes, from the score `WEAK_SCORE` on.
            stamp: The frame's time in seconds. Stamps that start again from an earlier time end all tracks.
            warp: For a camera whose rotation is known, the 3 x 3 homography from the last frame's pixels to these.
            travel: For a camera whose change of place is known too, that change.

        Returns:
            The same boxes in their order, with a `track_id` that is -1 while a track is unconfirmed. A box under
            `threshold` is left out, unless it continues a confirmed track.
        """
        homography = _homography(warp)
        parallax, heights_m = (np.array(each, np.float64) for each in travel or _NO_TRAVEL)
        if parallax.shape != (3,) or heights_m.ndim != 1:
            raise TkdnnError("travel has the wrong shape. Give a parallax of 3 numbers, and a height for each class.")
        self._previous = self._state_before(stamp)
        state, step = self._previous.at(float(stamp))
        usual_step = self._previous.usual_step() or step
        lifetime_s = max(self._lifetime_s, _LEAST_LIFETIME_FRAMES * usual_step)
        pace = min(1.0, _LONGEST_USUAL_STEP_S / usual_step)

        # These are copies, since another dtype, layout or write flag would be compiled anew.
        xyxy = np.array(detections.xyxy, np.float32, order="C")
        score = np.array(detections.score, np.float32)
        class_id = np.array(detections.class_id, np.int32)
        is_strong = detections.score >= self.threshold
        tracks = np.zeros(2 * len(state.tracks) + len(score), _TRACK)
        boxes = np.zeros(len(score), _BOX)
        view = state.view.copy()
        from_left = _read_boxes(xyxy, score, class_id, is_strong, boxes).argsort()
        track_id = np.empty(len(score), np.int64)
        count = _advance(state.tracks, tracks, homography, parallax, heights_m, step * pace, lifetime_s * pace)
        count = _match(tracks, count, view, boxes, from_left, track_id)
        for row in (track_id == _NEEDS_ID).nonzero()[0].tolist():
            track_id[row] = tracks["id"][boxes["track"][row]] = next(self._ids)

        tracks = tracks[:count]
        if count > MAX_TRACKS:
            tracks = tracks[tracks["unseen_s"].argsort(kind="stable")[:MAX_TRACKS]]
        self._state = _State(state.stamp, state.steps, tracks, view)
        tracked = replace(detections, track_id=track_id)
        kept = (is_strong | (track_id >= 0)).nonzero()[0]
        return tracked if len(kept) == len(track_id) else tracked[kept]

    def stamp_before(self, stamp: float) -> float | None:
        """The stamp of the frame from which the `warp` for `stamp` must start: the last one that was no stray."""
        before = self._state_before(stamp).stamp
        return None if math.isnan(before) else before

    def _state_before(self, stamp: float) -> _State:
        """The state that a frame follows on.

        One stamp cannot tell a stray from a new clock. So a jump ends the tracks, and the next stamp brings them back
        if it belongs to the clock of before.
        """
        last = self._state.stamp
        before = self._previous.stamp
        was_stray = last > stamp + _JITTER_S or last < before
        return self._previous if was_stray and stamp >= before - _JITTER_S else self._state


def warm_up() -> None:
    """Compiles the tracker, or loads it from the cache, so that no frame waits for that."""
    Tracker().update(Detections.none(), 0.0)


def _homography(warp: NDArray[np.floating] | None) -> Floats:
    if warp is None:
        return _NO_WARP
    if np.shape(warp) != (3, 3):
        raise TkdnnError(f"warp has the shape {np.shape(warp)}. Give a 3 x 3 homography, or None.")
    return np.array(warp, np.float64, order="C")


@compiled
def _read_boxes(xyxy: Any, score: Any, class_id: Any, is_strong: Any, boxes: Records) -> Floats:
    """Fills in `boxes`, and returns the x of their centres. That of a box which cannot be tracked is infinite."""
    centres = np.empty(len(boxes))
    for row in range(len(boxes)):
        box = boxes[row]
        value = box["value"]
        is_usable = is_strong[row] or score[row] >= WEAK_SCORE
        for axis in range(2):
            low = float(xyxy[row, axis])
            high = float(xyxy[row, axis + 2])
            value[axis] = (low + high) / 2
            value[axis + 2] = max(high - low, 1.0)
            is_usable = is_usable and abs(low) + abs(high) < _FAR_OUTSIDE_PX
        if not is_usable:
            value[_X] = math.inf
        box["score"] = min(max(float(score[row]), WEAK_SCORE), 1.0)
        box["class_id"] = class_id[row]
        box["is_strong"] = box["is_new"] = is_strong[row] and is_usable
        centres[row] = value[_X]
    return centres


@compiled
def _advance(
    old: Records, tracks: Records, warp: Floats, parallax: Floats, heights_m: Floats, seconds: float, lifetime_s: float
) -> int:
    """Moves the `old` tracks that live on to this frame, into `tracks`, and returns how many those are."""
    count = 0
    for index in range(len(old)):
        tracks[count] = old[index]
        track = tracks[count]
        is_new = track["age_s"] == 0
        _predict(track, min(seconds, max(_HORIZON_S - track["unseen_s"], 0.0)))
        track["unseen_s"] += seconds
        track["age_s"] += seconds
        if not _is_alive(track, lifetime_s) or (len(warp) and not _turn(track["value"], warp)):
            continue
        height_m = heights_m[track["class_id"]] if 0 <= track["class_id"] < len(heights_m) else math.nan
        nearness = track["value"][_HEIGHT] / height_m
        if is_new and nearness > 0:
            # What was seen once may stand still, or go along with the camera. If that matters, each guess is tried.
            if _travel_shows(track["value"], parallax, nearness):
                track["follows_travel"] = False
                count += 1
                tracks[count] = track
                track["sightings"] = 0.5  # so that it ends with its first miss
                track = tracks[count]
            track["follows_travel"] = True
        if track["follows_travel"] and nearness > 0:
            _travel(track, parallax, nearness, seconds)
        count += 1
    return count


@compiled
def _match(tracks: Records, count: int, view: Floats, boxes: Records, from_left: Indices, track_id: Indices) -> int:
    """Gives the first `count` tracks their boxes, starts more, and returns how many there are. Fills in `track_id`."""
    _find_border(view, boxes)
    _find_cover(boxes, from_left)
    live = tracks[:count]
    for is_vote in (True, False):  # the first round's pairs only tell how the camera has moved
        choices, worths = _candidates(live, boxes, from_left, view[1], is_vote)
        chosen = _assign(choices, worths, len(boxes))
        for axis in range(2 if is_vote else 0):
            step = _common_step(live, boxes, chosen, axis)
            for index in range(count):
                live[index]["value"][axis] += step

    for row in range(len(boxes)):
        track_id[row] = _UNCONFIRMED
    for index in range(count):
        track = live[index]
        row = chosen[index]
        if row < 0:
            track["misses"] += 1
            track["sightings"] -= 0.5
            continue
        _claim(boxes, row, choices[index])
        _correct(track, boxes[row])
        if track["follows_travel"] and _is_cut(boxes[row]["value"], view[1]):
            _stop_following_travel(track)
        _count_sighting(track, boxes[row])
        boxes[row]["track"] = index
        track_id[row] = track["id"]
    for row in range(len(boxes)):
        if boxes[row]["is_new"]:
            _start(tracks[count], boxes[row])
            _count_sighting(tracks[count], boxes[row])
            count += 1
    return count


@compiled
def _find_border(view: Floats, boxes: Records) -> None:
    """Learns the border of the image, or of its crop, as the line that boxes reach again and never cross.

    The view's first row is how far left, up, right and down boxes have reached. Its second row is the same where that
    is a border, and else infinite.
    """
    for side in range(4):
        outwards = -1.0 if side < 2 else 1.0
        furthest = -math.inf
        for row in range(len(boxes)):
            value = boxes[row]["value"]
            if value[_X] < math.inf:
                furthest = max(furthest, outwards * value[side % 2] + value[side % 2 + 2] / 2)
        if furthest > view[0, side] + _BORDER_PX:
            view[1, side] = math.inf
        elif furthest > view[0, side] - _BORDER_PX:
            view[1, side] = view[0, side]
        view[0, side] = max(view[0, side], furthest)


@compiled
def _find_cover(boxes: Records, from_left: Indices) -> None:
    """Notes how much each box lies on a better one. A faint box that does is mostly a part, or two objects in one."""
    for place in range(len(boxes)):
        box = boxes[from_left[place]]
        value = box["value"]
        for direction in (-1, 1):
            for at in range(place + direction, len(boxes) if direction > 0 else -1, direction):
                other = boxes[from_left[at]]
                if not abs(other["value"][_X] - value[_X]) < value[_WIDTH]:
                    break
                if other["class_id"] == box["class_id"] and other["score"] < box["score"]:
                    other["cover"] = max(other["cover"], _cover(other["value"], value))


@compiled
def _cover(value: Floats, better: Floats) -> float:
    """The share of a box that lies on a better one, unless it shows something smaller that stands in front."""
    foot = value[_Y] + value[_HEIGHT] / 2
    better_foot = better[_Y] + better[_HEIGHT] / 2
    is_in_front = foot > better_foot - 0.05 * better[_HEIGHT]
    if is_in_front and value[_HEIGHT] < 0.6 * better[_HEIGHT]:
        return 0.0
    return _overlap(value, better) / _area(value)


@compiled
def _area(value: Floats) -> float:
    return float(value[_WIDTH] * value[_HEIGHT])


@compiled
def _overlap(first: Floats, second: Floats) -> float:
    area = 1.0
    for axis in range(2):
        shared = (first[axis + 2] + second[axis + 2]) / 2 - abs(first[axis] - second[axis])
        area *= max(min(shared, first[axis + 2], second[axis + 2]), 0.0)
    return area


@compiled
def _iou(first: Floats, second: Floats) -> float:
    shared = _overlap(first, second)
    return shared / (_area(first) + _area(second) - shared)


@compiled
def _unit(value: Floats, axis: int) -> float:
    """The box size in which x or y is measured. It lies between that axis' own side and the mean of both."""
    return math.sqrt(value[axis + 2] * math.sqrt(_area(value)))


@compiled
def _box_variance(box: Record, axis: int) -> float:
    """How far a box strays from its object. A faint one strays further."""
    return float((_NOISE[axis] / box["score"]) ** 2)


@compiled
def _start(track: Record, box: Record) -> None:
    """Makes a track of a box that was seen once, and may be moving in any direction."""
    for axis in range(4):
        track["value"][axis] = box["value"][axis]
        track["rate"][axis] = track["flow"][axis] = 0.0
        track["variance"][axis] = _box_variance(box, axis)
        track["covariance"][axis] = 0.0
        track["rate_variance"][axis] = _FIRST_SPEED[axis] ** 2
    track["score"] = box["score"]
    track["evidence"] = track["sightings"] = track["age_s"] = 0.0
    track["id"] = _UNCONFIRMED
    track["misses"] = 0
    track["follows_travel"] = False


@compiled
def _predict(track: Record, seconds: float) -> None:
    """Moves a track ahead at a constant velocity in space: what comes nearer grows, and speeds up in the image."""
    value = track["value"]
    rate = track["rate"]
    if track["misses"]:
        rate[_WIDTH] *= math.exp(-seconds / _GROWTH_FADES_S)
        rate[_HEIGHT] *= math.exp(-seconds / _GROWTH_FADES_S)
    zoom = 1 / min(max(1 - _PERSPECTIVE * rate[_HEIGHT] * seconds, 0.5), 2.0)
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
def _correct(track: Record, box: Record) -> None:
    """Moves a track towards its box, with a Kalman filter for each of x, y and the logarithms of the sides."""
    value = track["value"]
    seen = box["value"]
    for axis in range(4):
        noise = _box_variance(box, axis)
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


@compiled
def _turn(value: Floats, warp: Floats) -> bool:
    """Moves a box through a homography, and tells whether it is still in front of the camera."""
    determinant = 0.0
    for i in range(3):
        j = (i + 1) % 3
        k = (i + 2) % 3
        determinant += warp[0, i] * (warp[1, j] * warp[2, k] - warp[1, k] * warp[2, j])
    if not math.isfinite(determinant):
        return True
    x = value[_X]
    y = value[_Y]
    depth = warp[2, 0] * x + warp[2, 1] * y + warp[2, 2]
    for axis in range(2):
        value[axis] = (warp[axis, 0] * x + warp[axis, 1] * y + warp[axis, 2]) / depth
    # Each side is stretched as at the centre, since the bounds of the corners would grow with every roll.
    for axis in range(2):
        across = warp[0, axis] - value[_X] * warp[2, axis]
        down = warp[1, axis] - value[_Y] * warp[2, axis]
        value[axis + 2] *= math.hypot(across, down) / abs(depth)
    # A homography's sign is free. That of a rotation has a positive determinant.
    return bool(depth * determinant > 0 and abs(value[_X]) + abs(value[_Y]) < _FAR_OUTSIDE_PX)


@compiled
def _travel(track: Record, parallax: Floats, nearness: float, seconds: float) -> None:
    """Moves a track as the camera's travel moves a thing that stands still. `nearness` is its pixels to a metre."""
    value = track["value"]
    zoom = 1 / max(1 + parallax[2] * nearness, 0.4)
    for axis in range(2):
        moved = (value[axis] + parallax[axis] * nearness) * zoom
        track["flow"][axis] = (moved - value[axis]) / seconds
        track["flow"][axis + 2] = math.log(zoom) / seconds
        value[axis] = moved
        value[axis + 2] *= zoom
        track["rate"][axis] *= zoom ** (2 * _PERSPECTIVE)
        track["rate"][axis + 2] *= zoom**_PERSPECTIVE


@compiled
def _is_cut(value: Floats, border: Floats) -> bool:
    """Whether a box reaches the left or the right border."""
    left = value[_X] - value[_WIDTH] / 2
    right = value[_X] + value[_WIDTH] / 2
    return bool(-left > border[0] - _BORDER_PX or right > border[2] - _BORDER_PX)


@compiled
def _stop_following_travel(track: Record) -> None:
    """Leaves a track's motion to its filter. What the border leaves of a box does not move as its object does."""
    track["follows_travel"] = False
    for axis in range(4):
        track["rate"][axis] += track["flow"][axis]
    for axis in (_Y, _HEIGHT):  # it soon stops growing. Doubt about x would let it take its neighbour's box
        track["variance"][axis] = _NOISE[axis] ** 2
        track["covariance"][axis] = 0.0
        track["rate_variance"][axis] = _FIRST_SPEED[axis] ** 2


@compiled
def _travel_shows(value: Floats, parallax: Floats, nearness: float) -> bool:
    """Whether `_travel` would change a box by more than its noise."""
    growth = -parallax[2] * nearness
    step = parallax[_X] * nearness + value[_X] * growth
    return bool(abs(growth) > _NOISE[_HEIGHT] or abs(step) > 2 * _NOISE[_X] * value[_WIDTH])


@compiled
def _common_step(tracks: Records, boxes: Records, chosen: Indices, axis: int) -> float:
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
            spread = (track["variance"][axis] + _box_variance(box, axis)) * size * size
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


@compiled
def _candidates(
    tracks: Records, boxes: Records, from_left: Indices, border: Floats, is_vote: bool
) -> tuple[Indices, Floats]:
    """Each track's best few boxes, or -1, and the worth of each pair. Only neighbours are compared."""
    choices = np.full((len(tracks), _CANDIDATES), -1)
    worths = np.zeros((len(tracks), _CANDIDATES))
    visible = np.empty(4)
    for index in range(len(tracks)):
        track = tracks[index]
        is_in_view = _clip(track["value"], border, visible)
        if track["misses"] and (is_vote or not is_in_view):
            continue
        reach_x = _reach(track, _X)
        reach_y = _reach(track, _Y)
        for place in range(_first_from(boxes, from_left, visible[_X] - reach_x), len(boxes)):
            box = boxes[from_left[place]]
            if not box["value"][_X] - visible[_X] < reach_x:
                break
            if abs(box["value"][_Y] - visible[_Y]) > reach_y or (is_vote and not box["is_strong"]):
                continue
            worth = _worth(track, visible, box)
            worst = 0
            for slot in range(_CANDIDATES):
                if worths[index, slot] < worths[index, worst]:
                    worst = slot
            if worth > worths[index, worst]:
                worths[index, worst] = worth
                choices[index, worst] = from_left[place]
    return choices, worths


@compiled
def _clip(value: Floats, border: Floats, visible: Floats) -> bool:
    """Writes what the border leaves of a box, as a detector would give it, and tells whether its centre is in view."""
    is_in_view = True
    for axis in range(2):
        low = max(value[axis] - value[axis + 2] / 2, -border[axis])
        high = min(value[axis] + value[axis + 2] / 2, border[axis + 2])
        visible[axis] = (low + high) / 2 if high > low else value[axis]
        visible[axis + 2] = high - low if high > low else value[axis + 2]
        is_in_view = is_in_view and low < value[axis] < high
    return is_in_view


@compiled
def _reach(track: Record, axis: int) -> float:
    """How many pixels from a track its box may lie, even a faint one."""
    return _REACH * _unit(track["value"], axis) * math.sqrt(track["variance"][axis] + 3 * _NOISE[axis] ** 2)


@compiled
def _first_from(boxes: Records, from_left: Indices, x: float) -> int:
    """The first place in `from_left` whose box has its centre at `x` or beyond."""
    first = 0
    last = len(boxes)
    while first < last:
        middle = (first + last) // 2
        if boxes[from_left[middle]]["value"][_X] < x:
            first = middle + 1
        else:
            last = middle
    return first


@compiled
def _worth(track: Record, expected: Floats, box: Record) -> float:
    """How much speaks for a box being a track's object. A pair is possible if this is positive."""
    seen = box["value"]
    offsets = (
        (seen[_X] - expected[_X]) / _unit(track["value"], _X),
        (seen[_Y] - expected[_Y]) / _unit(track["value"], _Y),
        math.log(seen[_WIDTH] / expected[_WIDTH]),
        math.log(seen[_HEIGHT] / expected[_HEIGHT]),
    )
    misfit = 0.0
    vagueness = 1.0  # a track that could be anywhere is near every box, which says little
    for axis in range(4):
        spread = track["variance"][axis] + _box_variance(box, axis)
        misfit += offsets[axis] ** 2 / spread
        vagueness *= spread / _NOISE[axis] ** 2
    worth = _WORTH + _IOU_WORTH * _iou(expected, seen)
    worth -= _MISFIT_COST * math.log(1 + misfit / _MISFIT_TAILS)  # Student's t, since objects swerve and boxes jump
    worth -= _VAGUENESS_COST * math.log(vagueness)
    worth -= _UNSEEN_COST_PER_S * min(track["unseen_s"], _HORIZON_S)
    worth -= (_FAINT_COST + _COVER_COST * box["cover"]) * (1 - box["score"])
    if box["class_id"] != track["class_id"]:
        worth -= _OTHER_CLASS_COST
    priority = track["score"] * (_UNCONFIRMED_PRIORITY if track["id"] == _UNCONFIRMED else 1.0)
    return float(worth * priority)


@compiled
def _assign(choices: Indices, worths: Floats, box_count: int) -> Indices:
    """The box of each track, or -1, such that the total worth is greatest.

    This is the Hungarian method on a sparse table. Each track in turn joins by the cheapest chain of exchanges, which
    ends at a free box or with a track that goes without. Only the boxes that the chain could reach are touched.
    """
    chosen = np.full(len(choices), -1)
    profit = np.zeros(len(choices))
    owner = np.full(box_count, -1)
    price = np.zeros(box_count)
    loss = np.zeros(box_count)
    bidder = np.full(box_count, -1)
    reached = np.full(box_count, -1)  # the first `settled` of these have their least loss
    for newcomer in range(len(choices)):
        count = settled = 0
        track = loser = newcomer
        least = so_far = 0.0
        end = -1
        while True:  # Dijkstra's search, in which a step is a track that takes another's box
            for slot in range(choices.shape[1]):
                box = choices[track, slot]
                if box < 0:
                    continue
                offer = so_far + profit[track] + price[box] - worths[track, slot]
                if bidder[box] < 0:
                    reached[count] = box
                    count += 1
                elif offer >= loss[box] - 1e-9:
                    continue
                loss[box] = offer
                bidder[box] = track
            if settled == count:
                break
            nearest = settled
            for place in range(settled, count):
                if loss[reached[place]] < loss[reached[nearest]]:
                    nearest = place
            box = reached[nearest]
            so_far = loss[box]
            if so_far >= least:
                break
            if owner[box] < 0:
                least = so_far
                end = box
                break
            reached[nearest] = reached[settled]
            reached[settled] = box
            settled += 1
            track = owner[box]
            if so_far + profit[track] < least:
                least = so_far + profit[track]
                loser = track
        for place in range(settled):  # the new prices keep each track content with its box
            box = reached[place]
            price[box] += least - loss[box]
            profit[owner[box]] -= least - loss[box]
        profit[newcomer] = -least
        if end < 0:
            end = chosen[loser]
            chosen[loser] = -1
        while end >= 0:
            track = bidder[end]
            owner[end] = track
            given_up = chosen[track]
            chosen[track] = end
            end = given_up
        for place in range(count):
            bidder[reached[place]] = -1
    return chosen


@compiled
def _claim(boxes: Records, row: int, neighbours: Indices) -> None:
    """Notes that a box continues a track. A second box on that object must not start a rival."""
    box = boxes[row]
    box["is_new"] = False
    for neighbour in neighbours:
        if neighbour < 0:
            continue
        other = boxes[neighbour]
        is_on_it = _iou(box["value"], other["value"]) > _DUPLICATE_IOU * math.sqrt(other["score"])
        if is_on_it and other["class_id"] == box["class_id"]:
            other["is_new"] = False


@compiled
def _count_sighting(track: Record, box: Record) -> None:
    """Notes that a track has been seen, and confirms it if its boxes have been sure enough, or steady enough."""
    track["class_id"] = box["class_id"]
    track["score"] += _SCORE_GAIN * (box["score"] - track["score"])
    track["unseen_s"] = 0.0
    track["misses"] = 0
    if box["cover"] < _CLEAR_COVER or track["age_s"] == 0:
        track["sightings"] += 1.0 if box["is_strong"] else 0.5
    else:
        track["sightings"] += _COVERED_SIGHTING
    if track["id"] == _UNCONFIRMED and box["is_strong"]:
        evidence = min(max(0.5 * (box["score"] / _SURE_SCORE) ** 4, _LEAST_EVIDENCE), 0.9)
        track["evidence"] += evidence * (1 - box["cover"] * (1 - box["score"]))
        is_steady = track["age_s"] >= _STEADY_S and track["sightings"] >= _STEADY_SIGHTINGS
        if track["evidence"] >= 1 or is_steady:
            track["id"] = _NEEDS_ID


@compiled
def _is_alive(track: Record, lifetime_s: float) -> bool:
    """Whether a track still waits for a box. An unconfirmed one may miss a frame, but not most frames."""
    if track["id"] == _UNCONFIRMED:
        is_lost = track["misses"] > 1 and track["unseen_s"] > _UNCONFIRMED_LIFETIME_S
        if is_lost or track["sightings"] <= 0:
            return False
    return bool(track["unseen_s"] <= lifetime_s)
