"""Gives each object that one camera sees an id that lasts from frame to frame.

Each frame, the tracks are predicted and moved with the camera in `_advance`, and then matched to the boxes and
corrected in `_match`. A `Reidentifier` may change their ids between frames.
"""

import itertools
import math
import threading
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.appearance import EmbeddingRequest, ReidGallery
from tkdnn_ros.perception.association import assign, candidates, claim
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.reidentifier import Reidentifier, TrackedFrame
from tkdnn_ros.perception.track_filter import (
    BOX,
    HEIGHT,
    HORIZON_S,
    NEEDS_ID,
    TRACK,
    UNCONFIRMED,
    Floats,
    Indices,
    Records,
    Travel,
    common_step,
    correct,
    count_detection,
    find_border,
    find_cover,
    follow_travel,
    follow_turn,
    is_alive,
    is_cut,
    order_from_left,
    predict,
    read_boxes,
    start_track,
    stop_following_travel,
    travel_shows,
)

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

_NO_WARP = np.empty((0, 3))
_NO_TRAVEL = Travel(np.zeros(3), np.empty(0))


class _State(NamedTuple):
    """What is known after one frame. The next makes a new one, so a frame with a stray stamp can be taken back."""

    stamp: float
    clock: float
    """The stamp, but going on where stamps do not."""
    steps: tuple[float, ...]
    """The seconds between the last few frames."""
    tracks: Records
    view: Floats
    """What the boxes have shown of the image's extent: see `find_border`."""

    def timing_at(self, stamp: float) -> tuple[float, float, tuple[float, ...], float]:
        """The `stamp`, `clock` and `steps` of the next frame, and the seconds until then."""
        step = stamp - self.stamp
        if not math.isfinite(stamp) or -_JITTER_S <= step <= 0:
            return self.stamp, self.clock + _ASSUMED_STEP_S, self.steps, _ASSUMED_STEP_S
        if step > 0:
            return stamp, stamp, (*self.steps[-4:], step), step
        return stamp, stamp, self.steps, _ASSUMED_STEP_S

    def tracks_at(self, stamp: float) -> Records:
        """The tracks that go on to a frame with this stamp."""
        if stamp < self.stamp:
            return self.tracks[:0]
        if len(self.tracks) > MAX_TRACKS:
            return self.tracks[self.tracks["unseen_s"].argsort(kind="stable")[:MAX_TRACKS]]
        return self.tracks

    def usual_step(self) -> float | None:
        """The camera's median frame interval, once there has been one."""
        return median_low(self.steps) if self.steps else None


class Tracker:
    """Follows the boxes of one camera through time.

    Args:
        threshold: The score that a box needs to start a track. It may be assigned between frames, also as an array
            with a value for each box of the next frame.
        ids: Where ids come from. Trackers that share one counter never give out the same id.
        lifetime_s: How long a track waits for its next box. It always waits for three of the camera's frames.
        gallery: For re-identification, the `ReidGallery` that it shares with the other cameras' trackers. It then needs
            embeddings, either with the boxes or as answers to `embedding_request`.

    Example:
        >>> tracker = Tracker(threshold=0.3)
        >>> found = Detections(np.float32([[10, 10, 50, 90]]), np.float32([0.9]), np.int32([0]), ("person",))
        >>> [tracker.update(found, stamp).track_id.tolist() for stamp in (0.0, 0.1, 0.2)]
        [[-1], [1], [1]]
    """

    def __init__(
        self,
        threshold: float = 0.3,
        ids: Iterator[int] | None = None,
        lifetime_s: float = LIFETIME_S,
        gallery: ReidGallery | None = None,
    ) -> None:
        if not lifetime_s >= 0:
            raise TkdnnError(f"lifetime_s is {lifetime_s}. Give a number of seconds from 0.")
        self.threshold: float | NDArray[np.floating] = threshold
        if gallery:
            ids = gallery.share_ids(ids)
        self._ids = itertools.count(1) if ids is None else ids
        self._lifetime_s = lifetime_s
        view = np.array([[0, 0, 0, 0], [0, 0, math.inf, math.inf]])
        self._state = _State(math.nan, 0.0, (), np.empty(0, TRACK), view)
        self._previous = self._state
        self._reidentifier = Reidentifier(gallery) if gallery else None
        self._lock = gallery.lock if gallery else threading.Lock()

    def update(
        self,
        detections: Detections,
        stamp: float,
        warp: NDArray[np.floating] | None = None,
        travel: Travel | None = None,
        embeddings: ArrayLike | None = None,
    ) -> Detections:
        """Gives a frame's boxes their ids.

        Args:
            detections: The frame's boxes, from the score `WEAK_SCORE` on.
            stamp: The frame's time in seconds. Stamps that start again from an earlier time end all tracks.
            warp: For a camera whose rotation is known, the 3 x 3 homography from the last frame's pixels to these.
            travel: For a camera whose change of place is known too, that change.
            embeddings: For re-identification, a row for each box, with NaN for a box that has none. A tracker without
                a `gallery` then makes its own.

        Returns:
            The same boxes in their order, with a `track_id` that is -1 while a track is unconfirmed. A box under
            `threshold` is left out, unless it continues a confirmed track. With re-identification, an id may be
            corrected from one frame to the next, and is -1 too while someone who was lost has yet to be recognised.

        Example:
            tracked = tracker.update(found, stamp=12.5)
            print(tracked.track_id, tracked.class_name)
        """
        if embeddings is not None:
            self._expect_embeddings(np.shape(embeddings), len(detections))
        motion = _motion(warp, travel)
        self._previous = self._state_before(stamp)
        stamp, clock, steps, step = self._previous.timing_at(float(stamp))
        usual_step = self._previous.usual_step() or step
        lifetime_s = max(self._lifetime_s, _LEAST_LIFETIME_FRAMES * usual_step)
        pace = min(1.0, _LONGEST_USUAL_STEP_S / usual_step)

        # These are copies, since another dtype, layout or write flag would be compiled anew.
        xyxy = np.array(detections.xyxy, np.float32, order="C")
        score = np.array(detections.score, np.float32)
        class_id = np.array(detections.class_id, np.int32)
        is_strong = detections.score >= self.threshold
        with self._lock:
            if self._reidentifier:
                self._reidentifier.catch_up()
            old = self._previous.tracks_at(stamp)
            view = self._previous.view.copy()
            tracks, boxes, shown, needs_ids = _step(
                old, view, xyxy, score, class_id, is_strong, *motion, step * pace, lifetime_s * pace
            )
            if self._reidentifier:
                has_jumped = stamp < self._previous.stamp or stamp > self._previous.stamp + lifetime_s
                self._reidentifier.take(TrackedFrame(clock, has_jumped, tracks, boxes, xyxy), embeddings)
                if embeddings is not None:
                    shown, needs_ids = _shown(tracks, boxes, is_strong)
            rows = shown[0]
            track_id = shown[1]
            for place in (track_id == NEEDS_ID).nonzero()[0].tolist() if needs_ids else ():
                track_id[place] = tracks["id"][boxes["track"][rows[place]]] = next(self._ids)
        self._state = _State(stamp, clock, steps, tracks, view)
        return detections.with_columns(None if len(rows) == len(score) else rows, track_id=track_id)

    def embedding_request(self) -> EmbeddingRequest | None:
        """Which of the last frame's boxes it would like to have embedded: those that are new, in doubt, or stale.

        Returns:
            A request, whose `answer` counts from the next frame. None if no box is due, or there is no `gallery`.

        Example:
            tracked = tracker.update(found, stamp)
            if request := tracker.embedding_request():
                request.answer(reid.embed(image, request.xyxy))
        """
        return self._reidentifier.request() if self._reidentifier else None

    def stamp_before(self, stamp: float) -> float | None:
        """The stamp of the frame from which the `warp` for `stamp` must start: the last one that was no stray."""
        before = self._state_before(stamp).stamp
        return None if math.isnan(before) else before

    def _expect_embeddings(self, shape: tuple[int, ...], boxes: int) -> None:
        if shape[:1] != (boxes,) or (boxes and len(shape) != 2):
            raise TkdnnError(f"The embeddings have the shape {shape}. Give a row for each of the {boxes} boxes.")
        if self._reidentifier is None:
            gallery = ReidGallery()
            gallery.share_ids(self._ids)
            self._reidentifier = Reidentifier(gallery)
            self._lock = gallery.lock

    def _state_before(self, stamp: float) -> _State:
        """The state that a frame follows on.

        One stamp cannot tell a stray from a new clock. So a jump ends the tracks, and the next stamp brings them back
        if it belongs to the clock of before.
        """
        last = self._state.stamp
        before = self._previous.stamp
        was_stray = last > stamp + _JITTER_S or last < before
        return self._previous if was_stray and stamp >= before - _JITTER_S else self._state


def warm_up(with_reid: bool = True) -> None:
    """Compiles the tracker, or loads it from the cache, so that no frame waits for that."""
    Tracker().update(Detections.none(), 0.0, embeddings=np.ones((0, 1)) if with_reid else None)


def _motion(warp: NDArray[np.floating] | None, travel: Travel | None) -> tuple[Floats, Floats, Floats]:
    """The warp, parallax and heights, in the one form that is compiled."""
    homography = _NO_WARP if warp is None else np.array(warp, np.float64, order="C")
    if warp is not None and homography.shape != (3, 3):
        raise TkdnnError(f"warp has the shape {homography.shape}. Give a 3 x 3 homography, or None.")
    if travel is None:
        return homography, *_NO_TRAVEL
    parallax = np.array(travel[0], np.float64)
    heights_m = np.array(travel[1], np.float64)
    if parallax.shape != (3,) or heights_m.ndim != 1:
        raise TkdnnError("travel has the wrong shape. Give a parallax of 3 numbers, and a height for each class.")
    return homography, parallax, heights_m


@compiled
def _step(
    old: Records,
    view: Floats,
    xyxy: NDArray[np.float32],
    score: NDArray[np.float32],
    class_id: NDArray[np.int32],
    is_strong: NDArray[np.bool_],
    warp: Floats,
    parallax: Floats,
    heights_m: Floats,
    seconds: float,
    lifetime_s: float,
) -> tuple[Records, Records, Indices, bool]:
    """A frame's tracks and boxes, and what `_shown` gives. It is one call, since each hands the GIL over."""
    boxes = np.empty(len(score), BOX)
    read_boxes(xyxy, score, class_id, is_strong, WEAK_SCORE, boxes)
    tracks = np.empty(2 * len(old) + len(boxes), TRACK)
    count = _advance(old, tracks, warp, parallax, heights_m, seconds, lifetime_s)
    count = _match(tracks, count, view, boxes)
    shown, needs_ids = _shown(tracks, boxes, is_strong)
    return tracks[:count], boxes, shown, needs_ids


@compiled_helper
def _advance(
    old: Records, tracks: Records, warp: Floats, parallax: Floats, heights_m: Floats, seconds: float, lifetime_s: float
) -> int:
    """Moves the `old` tracks that live on to this frame, into `tracks`, and returns how many those are."""
    count = 0
    for index in range(len(old)):
        tracks[count] = old[index]
        track = tracks[count]
        is_new = track["age_s"] == 0
        predict(track, min(seconds, max(HORIZON_S - track["unseen_s"], 0.0)))
        track["unseen_s"] += seconds
        track["age_s"] += seconds
        if not is_alive(track, lifetime_s) or (len(warp) and not follow_turn(track["value"], warp)):
            continue
        height_m = heights_m[track["class_id"]] if 0 <= track["class_id"] < len(heights_m) else math.nan
        nearness = track["value"][HEIGHT] / height_m
        if is_new and nearness > 0:
            # What was seen once may stand still, or go along with the camera. If that matters, each guess is tried.
            if travel_shows(track["value"], parallax, nearness):
                track["follows_travel"] = False
                count += 1
                tracks[count] = track
                track["detections"] = 0.5  # so that it ends with its first miss
                track["is_withheld"] |= track["id"] != UNCONFIRMED  # an id by appearance stays with the other guess
                track["id"] = UNCONFIRMED
                track["serial"] = 0
                track = tracks[count]
            track["follows_travel"] = True
        if track["follows_travel"] and nearness > 0:
            follow_travel(track, parallax, nearness, seconds)
        count += 1
    return count


@compiled_helper
def _match(tracks: Records, count: int, view: Floats, boxes: Records) -> int:
    """Gives the first `count` tracks their boxes, starts more, and returns how many there are."""
    from_left = order_from_left(boxes)
    find_border(view, boxes)
    find_cover(boxes, from_left)
    live = tracks[:count]
    for is_vote in (True, False):  # the first round's pairs only tell how the camera has moved
        choices, worths = candidates(live, boxes, from_left, view[1], is_vote)
        chosen = assign(choices, worths, len(boxes))
        for axis in range(2 if is_vote else 0):
            step = common_step(live, boxes, chosen, axis)
            for index in range(count):
                live[index]["value"][axis] += step

    for index in range(count):
        track = live[index]
        row = chosen[index]
        if row < 0:
            track["misses"] += 1
            track["detections"] -= 0.5
            continue
        claim(boxes, row, choices[index])
        correct(track, boxes[row])
        if track["follows_travel"] and is_cut(boxes[row]["value"], view[1]):
            stop_following_travel(track)
        count_detection(track, boxes[row])
        boxes[row]["track"] = index
    for row in range(len(boxes)):
        if boxes[row]["is_new"]:
            start_track(tracks[count], boxes[row])
            count_detection(tracks[count], boxes[row])
            boxes[row]["track"] = count
            count += 1
    return count


@compiled
def _shown(tracks: Records, boxes: Records, is_strong: NDArray[np.bool_]) -> tuple[Indices, bool]:
    """The rows of the boxes that go out, above their ids, and whether any of those is `NEEDS_ID`."""
    shown = np.empty((2, len(boxes)), np.int64)
    count = 0
    needs_ids = False
    for row in range(len(boxes)):
        index = boxes[row]["track"]
        track_id = UNCONFIRMED if index < 0 or tracks[index]["is_withheld"] else tracks[index]["id"]
        if is_strong[row] or track_id != UNCONFIRMED:
            shown[0, count] = row
            shown[1, count] = track_id
            needs_ids |= track_id == NEEDS_ID
            count += 1
    return shown[:, :count], needs_ids
