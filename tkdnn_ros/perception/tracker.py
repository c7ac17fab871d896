"""Gives each object that one camera sees an id that lasts from frame to frame."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.perception import track_motion as motion
from tkdnn_ros.perception.track_matching import match

WEAK_SCORE = 0.1
"""The lowest score of a box that may continue a track."""

_RECORD = np.dtype([("id", np.int64), ("class_id", np.int64), ("unseen_s", np.float64)])


class Tracker:
    """Follows the boxes of one camera through time."""

    def __init__(self, threshold: float = 0.3, ids: Iterator[int] | None = None) -> None:
        self.threshold = threshold
        self._ids = itertools.count(1) if ids is None else ids
        self._stamp = math.nan
        self._state = motion.start(np.empty((4, 0)))
        self._records = np.empty(0, _RECORD)

    def update(self, detections: Detections, stamp: float, warp: NDArray[np.floating] | None = None) -> Detections:
        """Returns a frame's boxes with their `track_id`."""
        step, self._stamp = stamp - self._stamp, stamp
        if step < 0 or step > 5:
            self._keep(np.zeros(len(self._records), bool))
        step = step if 0 < step <= 5 else 1 / 30
        motion.predict(self._state, step)
        if warp is not None:
            self._keep(motion.turn(self._state, warp))
        strong = detections.score >= self.threshold
        usable = np.flatnonzero((strong | (detections.score >= WEAK_SCORE)) & np.isfinite(detections.xyxy).all(1))
        boxes, class_id = motion.centred(detections.xyxy[usable]), detections.class_id[usable]
        records = self._records
        allowed = (records["id"] >= 0)[:, None] | strong[usable]
        tracks, found = match(self._state, records["class_id"], boxes, class_id, allowed)
        self._state[..., tracks] = motion.corrected(self._state[..., tracks], boxes[:, found])
        records["unseen_s"] += step
        records["unseen_s"][tracks] = 0
        for track in tracks[records["id"][tracks] < 0]:
            records["id"][track] = next(self._ids)
        track_id = np.full(len(detections), -1, np.int64)
        track_id[usable[found]] = records["id"][tracks]
        self._keep(records["unseen_s"] <= np.where(records["id"] < 0, 0, 1.0))
        new = strong[usable]
        new[found] = False
        born = np.zeros(new.sum(), _RECORD)
        born["id"], born["class_id"] = -1, class_id[new]
        self._state = np.concatenate([self._state, motion.start(boxes[:, new])], axis=2)
        self._records = np.concatenate([self._records, born])
        return replace(detections, track_id=track_id)[strong | (track_id >= 0)]

    def _keep(self, tracks: NDArray[np.bool_]) -> None:
        self._state, self._records = self._state[..., tracks], self._records[tracks]
