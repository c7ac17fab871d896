"""Gives each object that one camera sees an id that lasts from frame to frame."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception import track_motion as motion
from tkdnn_ros.perception.track_matching import Indices, Pairs
from tkdnn_ros.perception.track_motion import CLASS, EVIDENCE, NOTES, TRUST, UNSEEN_S, Floats

WEAK_SCORE = 0.1
"""The lowest score of a box that may continue a track."""
LIFETIME_S = 3.0
"""How long a confirmed track waits for its next box."""
MAX_TRACKS = 2 * MAX_DETECTIONS
"""Past this many tracks, those that have waited longest are forgotten."""

_ASSUMED_STEP_S = 0.05
"""The time between two frames whose stamps do not tell."""
_SURE_SCORE = 0.75
"""Two sightings with this score confirm a track. Fainter ones count for much less, so more are needed."""
_MOST_SIGHTINGS = 8
_LOWEST_BEST_SCORE = 0.5
# With each box, a track takes its class, moves towards its trust, adds its evidence, and is no longer unseen.
_NOTES_KEPT = np.array([[0], [0.8], [1], [0]])
_NOTES_TAKEN = np.array([[1], [0.2], [1], [0]])


class Tracker:
    """Follows the boxes of one camera through time.

    A box needs the score `threshold` to start a track. It may be changed between frames, also to an array with a
    value for each box of the next frame. Trackers that share the counter `ids` never give out the same id.
    """

    def __init__(self, threshold: float = 0.3, ids: Iterator[int] | None = None) -> None:
        self.threshold: float | NDArray[np.floating] = threshold
        self._ids = itertools.count(1) if ids is None else ids
        self._stamp = math.nan
        self._state = np.empty((6, 4, 0))
        self._track_id = np.empty(0, np.int64)

    def update(self, detections: Detections, stamp: float, warp: NDArray[np.floating] | None = None) -> Detections:
        """Returns a frame's own boxes, in their order, with a `track_id` that is -1 while a track is unconfirmed.

        Give it the boxes from `WEAK_SCORE` on: one under `threshold` is returned only if it continues a confirmed
        track. `stamp` is in seconds, and one that jumps back ends all tracks. `warp` is a 3 x 3 homography that takes
        pixels of the previous frame to this one, for a camera whose rotation is known.
        """
        if warp is not None and np.shape(warp) != (3, 3):
            raise TkdnnError(f"warp has the shape {np.shape(warp)}. Give a 3 x 3 homography, or None.")
        step = self._advance(float(stamp), warp)
        is_strong = detections.score >= self.threshold
        rows, seen = _sightings(detections, is_strong)
        pairs = Pairs(self._state, seen, is_strong[rows])
        pairs.follow_camera(step)
        tracks, found, new = pairs.match()
        self._state[NOTES, UNSEEN_S] += step
        track_id = np.full(len(is_strong), -1, np.int64)
        track_id[rows[found]] = self._continue(tracks, seen.take(found, 2))
        if len(new):
            new = new[rows[new].argsort()]  # so that the better box gets the lower id
            self._state = np.concatenate([self._state, motion.start(seen.take(new, 2))], axis=2)
            self._track_id = np.concatenate([self._track_id, track_id[rows[new]]])
        tracked, kept = replace(detections, track_id=track_id), (is_strong | (track_id >= 0)).nonzero()[0]
        return tracked if len(kept) == len(track_id) else tracked[kept]

    def _advance(self, stamp: float, warp: NDArray[np.floating] | None) -> float:
        """Ends the tracks that are over, moves the others to this frame, and returns the seconds since the last."""
        step, self._stamp = stamp - self._stamp, stamp
        if step == 0 or math.isnan(step):
            step = _ASSUMED_STEP_S
        if not 0 < step <= LIFETIME_S:
            step = _ASSUMED_STEP_S
            self._keep(np.zeros(len(self._track_id), bool))
        unseen_s = self._state[NOTES, UNSEEN_S]
        is_alive = unseen_s <= np.where(self._track_id < 0, 0.0, LIFETIME_S - step)
        if len(unseen_s) > MAX_TRACKS:
            is_alive[unseen_s.argsort(kind="stable")[MAX_TRACKS:]] = False
        self._keep(is_alive)
        motion.predict(self._state, step)
        if warp is not None and np.isfinite(warp).all():
            self._keep(motion.turn(self._state, np.asarray(warp, np.float64)))
        return step

    def _continue(self, tracks: Indices, seen: Floats) -> NDArray[np.int64]:
        """Gives tracks their boxes, confirms those that have been seen enough, and returns their ids."""
        state = self._state.take(tracks, 2)
        motion.correct(state, seen)
        state[NOTES] = _NOTES_KEPT * state[NOTES] + _NOTES_TAKEN * seen[NOTES]
        self._state[..., tracks] = state
        for track in tracks[(self._track_id[tracks] < 0) & (state[NOTES, EVIDENCE] >= 1)].tolist():
            self._track_id[track] = next(self._ids)
        return self._track_id[tracks]

    def _keep(self, is_kept: NDArray[np.bool_]) -> None:
        if np.count_nonzero(is_kept) < len(is_kept):
            self._state, self._track_id = self._state.compress(is_kept, 2), self._track_id[is_kept]


def _sightings(detections: Detections, is_strong: NDArray[np.bool_]) -> tuple[Indices, Floats]:
    """The rows of the boxes that can be tracked, from left to right, and what the filter needs of them."""
    rows = ((is_strong | (detections.score >= WEAK_SCORE)) & np.isfinite(detections.xyxy).all(1)).nonzero()[0]
    score = np.minimum(np.maximum(detections.score[rows], WEAK_SCORE, dtype=np.float64), 1.0)
    seen = motion.measure(detections.xyxy.take(rows, 0), score)
    seen[NOTES, CLASS] = detections.class_id[rows]
    # Scores count against the frame's best, since some detectors are modest throughout.
    seen[NOTES, TRUST] = score / score.max(initial=_LOWEST_BEST_SCORE)
    seen[NOTES, EVIDENCE] = np.maximum(np.minimum(score**4 * (0.5 / _SURE_SCORE**4), 0.9), 1 / _MOST_SIGHTINGS)
    from_left = seen[motion.VALUE, 0].argsort(kind="stable")
    return rows[from_left], seen.take(from_left, 2)
