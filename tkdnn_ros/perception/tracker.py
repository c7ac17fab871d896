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
from tkdnn_ros.perception.track_matching import Indices, Sightings, common_shift, match

WEAK_SCORE = 0.1
"""The lowest score of a box that may continue a track."""
LIFETIME_S = 2.0
"""How long a confirmed track waits for its next box."""
MAX_TRACKS = 2 * MAX_DETECTIONS
"""Past this many tracks, those that have waited longest are forgotten."""

_ASSUMED_STEP_S = 0.05
"""The time between two frames whose stamps do not tell."""
_SURE_SCORE = 0.75
"""Two sightings with this score confirm a track. Fainter ones count for much less, so more are needed."""
_MOST_SIGHTINGS = 6
_TRUST_GAIN = 0.2
_LOWEST_BEST_SCORE = 0.5
_RECORD = np.dtype([("id", "i8"), ("class_id", "i8"), ("unseen_s", "f8"), ("trust", "f8"), ("evidence", "f8")])


class Tracker:
    """Follows the boxes of one camera through time.

    A box needs the score `threshold` to start a track, which may be changed between frames. Trackers that share the
    counter `ids` never give out the same id.
    """

    def __init__(self, threshold: float = 0.3, ids: Iterator[int] | None = None) -> None:
        self.threshold = threshold
        self._ids = itertools.count(1) if ids is None else ids
        self._stamp = math.nan
        self._state = np.empty((5, 4, 0))
        self._records = np.empty(0, _RECORD)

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
        rows = np.flatnonzero((is_strong | (detections.score >= WEAK_SCORE)) & np.isfinite(detections.xyxy).all(1))
        boxes = motion.centred(detections.xyxy[rows])
        from_left = boxes[0].argsort(kind="stable")
        rows, boxes = rows[from_left], boxes.take(from_left, 1)
        score = np.minimum(np.maximum(detections.score[rows], WEAK_SCORE, dtype=np.float64), 1.0)
        variance, trust = motion.detector_variance(boxes, score), score / score.max(initial=_LOWEST_BEST_SCORE)
        seen = Sightings(boxes, variance, detections.class_id[rows], trust, is_strong[rows])
        evidence = np.maximum((score / _SURE_SCORE) ** 4 / 2, 1.001 / _MOST_SIGHTINGS)

        motion.shift(self._state, common_shift(self._state, self._records, seen), step)
        tracks, found, new = match(self._state, self._records, seen)
        self._records["unseen_s"] += step
        track_id = np.full(len(detections), -1, np.int64)
        track_id[rows[found]] = self._continue(tracks, seen, found, evidence[found])
        if len(new):
            new = new[rows[new].argsort()]  # so that the better box gets the lower id
            self._start(seen, new, evidence[new])
        tracked, is_kept = replace(detections, track_id=track_id), is_strong | (track_id >= 0)
        return tracked if is_kept.all() else tracked[is_kept]

    def _advance(self, stamp: float, warp: NDArray[np.floating] | None) -> float:
        """Ends the tracks that are over, moves the others to this frame, and returns the seconds since the last."""
        step, self._stamp = stamp - self._stamp, stamp
        if step == 0 or math.isnan(step):
            step = _ASSUMED_STEP_S
        if not 0 < step <= LIFETIME_S:
            step = _ASSUMED_STEP_S
            self._keep(np.zeros(len(self._records), bool))
        unseen_s = self._records["unseen_s"]
        is_alive = (unseen_s == 0) | ((self._records["id"] >= 0) & (unseen_s + step <= LIFETIME_S))
        if len(unseen_s) > MAX_TRACKS:
            is_alive[unseen_s.argsort(kind="stable")[MAX_TRACKS:]] = False
        self._keep(is_alive)
        motion.predict(self._state, step, self._records["unseen_s"] > 0)
        if warp is not None and np.isfinite(warp).all():
            self._keep(motion.turn(self._state, np.asarray(warp, np.float64)))
        return step

    def _continue(self, tracks: Indices, seen: Sightings, found: Indices, evidence: motion.Floats) -> NDArray[np.int64]:
        """Gives tracks their boxes, confirms those that have been seen enough, and returns their ids."""
        motion.correct(self._state, tracks, seen.boxes.take(found, 1), seen.variance.take(found, 1))
        records = self._records.take(tracks)
        records["unseen_s"], records["class_id"] = 0, seen.class_id[found]
        records["trust"] += _TRUST_GAIN * (seen.trust[found] - records["trust"])
        records["evidence"] += evidence
        for index in np.flatnonzero((records["id"] < 0) & (records["evidence"] >= 1)):
            records["id"][index] = next(self._ids)
        self._records.put(tracks, records)
        return records["id"]

    def _start(self, seen: Sightings, new: Indices, evidence: motion.Floats) -> None:
        records = np.zeros(len(new), _RECORD)
        records["id"], records["class_id"] = -1, seen.class_id[new]
        records["trust"], records["evidence"] = seen.trust[new], evidence
        self._records = np.concatenate([self._records, records])
        self._state = np.concatenate([self._state, motion.start(seen.boxes[:, new], seen.variance[:, new])], axis=2)

    def _keep(self, is_kept: NDArray[np.bool_]) -> None:
        if not is_kept.all():
            self._state, self._records = self._state.compress(is_kept, 2), self._records[is_kept]
