"""Joins what several cameras see into one list of objects, each with its velocity."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception import motion
from tkdnn_ros.perception.objects import Floats, Objects

LIFETIME_S = 1.0
"""An object that no camera has seen for this long is gone."""
BLIND_LIFETIME_S = 5.0
"""That holds instead for an object whose camera went blind, which is no sign that the object has left."""
MAX_OBJECTS = 1000
_MAX_LAG_S = 1.0
"""How far one camera's stamps may trail another's, or its own earlier ones."""
_RECENT_S = 0.3
_GATE = 16.3  # 99.9% of squared Mahalanobis distances in three dimensions
_NO_MATCH = 1e6
_ABSURD = 1e8  # more than any position on Earth, and small enough for the arithmetic
_SIZE_GAIN = 0.15
_HEADING_SPEED = 0.5  # m/s. Below it, the direction of the velocity is mostly noise.

Rows = NDArray[Any]


class Sightings(NamedTuple):
    """One frame's tracked boxes, with their centres, covariances and sizes in the filter's frame."""

    boxes: Detections
    position: Floats
    covariance: Floats
    size: Floats
    camera_position: Floats


class ObjectFilter:
    """A Kalman filter for each object. Cameras need not be synchronised, and their frames may come out of order.

    A box's track ties it to its object. A new track joins the object that is at its place, or else starts one.
    """

    def __init__(self, cameras: Sequence[str], labels: tuple[str, ...], ids: Iterator[int]) -> None:
        self._cameras, self._labels, self._ids = list(cameras), labels, ids
        self._row = np.dtype(
            [
                ("id", np.int64),
                ("class_id", np.int32),
                ("score", float),
                ("mean", float, 6),
                ("covariance", float, (6, 6)),
                ("noise", float, (3, 3)),  # the covariance of its last sighting
                ("size", float, 3),
                ("heading", float),
                ("track", np.int64, (len(cameras),)),  # by camera: its track, and how many seconds ago that saw it
                ("unseen_s", float, (len(cameras),)),
            ]
        )
        self._is_blind = np.zeros(len(cameras), bool)
        self._restart(0)

    def set_blind(self, camera: str, is_blind: bool) -> None:
        """Says whether a camera's frames show the scene. While they do not, what it saw last is kept."""
        column = self._cameras.index(camera)
        if is_blind != self._is_blind[column]:
            unseen_s = self._rows["unseen_s"][:, column]
            unseen_s[unseen_s > (LIFETIME_S if is_blind else BLIND_LIFETIME_S)] = np.inf
            if not is_blind:  # it gets time to confirm its tracks again
                unseen_s[np.isfinite(unseen_s) & (unseen_s > _RECENT_S)] = _RECENT_S
            self._is_blind[column] = is_blind

    def update(self, camera: str, stamp_ns: int, sightings: Sightings) -> NDArray[np.int64]:
        """Takes one frame, and returns the id of each box's object, or -1."""
        column, lag_s = self._cameras.index(camera), self._advance(camera, stamp_ns)
        boxes = sightings.boxes
        assert boxes.track_id is not None
        figures = np.hstack([sightings.position, sightings.size, sightings.covariance.reshape(-1, 9)])
        usable = np.flatnonzero((boxes.track_id >= 0) & (np.abs(figures) < _ABSURD).all(axis=1))
        seen = self._new_rows(sightings, column, lag_s)[usable]
        matched, rows = self._match(seen, column, lag_s)
        self._correct(rows, seen[matched], column, lag_s)
        object_id = np.full(len(boxes), -1, np.int64)
        object_id[usable[matched]] = self._rows["id"][rows]
        # A track that is out of place for a moment has the depth of something in front of it.
        unseen_s = self._rows["unseen_s"][:, column] - lag_s
        waiting = np.isin(seen["id"], self._rows["track"][unseen_s < _RECENT_S, column])
        for index in np.setdiff1d(np.flatnonzero(~waiting), matched):
            object_id[usable[index]] = self._start(seen[index : index + 1], column)
        self._merge_twins(object_id)
        self._forget(LIFETIME_S)
        return object_id

    def objects(self) -> Objects:
        """The objects as of `stamp_ns`, oldest first."""
        rows = self._rows.copy()
        # Much of a sighting's error is the same in the next frame, so the filter alone would claim too much.
        covariance = rows["covariance"][:, :3, :3] + rows["noise"]
        position, velocity = rows["mean"][:, :3], rows["mean"][:, 3:]
        columns = (rows["id"], rows["class_id"], rows["score"], position, velocity, rows["size"], rows["heading"])
        return Objects(*columns, covariance, self._labels)

    def _restart(self, stamp_ns: int) -> None:
        self.stamp_ns = stamp_ns
        """The stamp of the newest frame so far."""
        self._rows: Rows = np.zeros(0, self._row)
        self._last_ns: dict[str, int] = {}
        self._trailing_since_ns: dict[str, int] = {}
        self._newest_track = [-1] * len(self._cameras)

    def _advance(self, camera: str, stamp_ns: int) -> float:
        """Moves the objects on to a newer stamp. Returns by how many seconds an older one trails them."""
        max_lag_ns = _MAX_LAG_S * 1e9
        has_jumped_back = stamp_ns < self._last_ns.get(camera, stamp_ns) - max_lag_ns
        is_alone = stamp_ns - self._trailing_since_ns.get(camera, stamp_ns) > max_lag_ns
        if has_jumped_back or (is_alone and self.stamp_ns - stamp_ns > max_lag_ns):
            self._restart(stamp_ns)
        self._last_ns[camera] = stamp_ns
        lag_s = (self.stamp_ns - stamp_ns) / 1e9
        if lag_s > _MAX_LAG_S:
            self._trailing_since_ns.setdefault(camera, stamp_ns)
            raise GeometryError(
                "clocks_differ",
                f"its stamps are {lag_s:.1f} s behind another camera's. Stamp all cameras by one clock.",
            )
        self._trailing_since_ns.clear()
        if lag_s < 0:
            self.stamp_ns = stamp_ns
            self._rows["unseen_s"] -= lag_s
            self._forget(2 * LIFETIME_S)  # a slow camera gets to see its objects again before they go
            rows = self._rows
            rows["mean"], rows["covariance"] = motion.predict(rows["mean"], rows["covariance"], rows["size"], -lag_s)
        return max(lag_s, 0.0)

    def _new_rows(self, sightings: Sightings, column: int, lag_s: float) -> Rows:
        """Each sighting as the object that it would start."""
        boxes = sightings.boxes
        rows = np.zeros(len(boxes), self._row)
        rows["id"], rows["class_id"], rows["score"] = boxes.track_id, boxes.class_id, boxes.score
        rows["size"], rows["noise"] = sightings.size, sightings.covariance
        rows["mean"], rows["covariance"] = motion.start(sightings.position, sightings.covariance, sightings.size, lag_s)
        line_of_sight = sightings.position - sightings.camera_position
        rows["heading"] = np.arctan2(line_of_sight[:, 1], line_of_sight[:, 0])
        rows["track"], rows["unseen_s"] = -1, np.inf
        rows["track"][:, column], rows["unseen_s"][:, column] = boxes.track_id, lag_s
        return rows

    def _match(self, seen: Rows, column: int, lag_s: float) -> tuple[Rows, Rows]:
        """The indices of the sightings that show a known object, and of those objects."""
        rows = self._rows
        expected, spread = motion.earlier_position(rows["mean"], rows["covariance"], lag_s)
        is_tied = seen["id"][:, None] == rows["track"][:, column]
        first, second = np.nonzero(is_tied | (seen["class_id"][:, None] == rows["class_id"]))
        spread = spread[second] + seen["noise"][first] + motion.body_spread(rows["size"])[second]
        distance = motion.squared_distance(seen["mean"][first, :3] - expected[second], spread)
        # The log keeps a long-hidden object, which could be anywhere, from taking a better match's sighting.
        score = distance + np.linalg.slogdet(spread)[1] - _GATE * is_tied[first, second]
        cost = np.full(is_tied.shape, _NO_MATCH)
        cost[first, second] = np.where(distance < _GATE, score, _NO_MATCH)
        # A track stays with its object while that is in its place, even if a swap would let one more pair match.
        holds = is_tied & (cost < _NO_MATCH)
        cost[(holds.any(axis=1)[:, None] | holds.any(axis=0)) & ~holds] = _NO_MATCH
        matched, objects = linear_sum_assignment(cost)
        is_real = cost[matched, objects] < _NO_MATCH
        return matched[is_real], objects[is_real]

    def _correct(self, indices: Rows, seen: Rows, column: int, lag_s: float) -> None:
        tracks = self._rows["track"][:, column]
        tracks[np.isin(tracks, seen["id"])] = -1
        rows = self._rows[indices]
        rows["mean"], rows["covariance"] = motion.correct(
            rows["mean"], rows["covariance"], seen["mean"][:, :3], seen["noise"], lag_s
        )
        for name in ("class_id", "score", "noise"):
            rows[name] = seen[name]
        rows["size"] += _SIZE_GAIN * (seen["size"] - rows["size"])
        vx, vy = rows["mean"][:, 3:5].T
        rows["heading"] = np.where(np.hypot(vx, vy) > _HEADING_SPEED, np.arctan2(vy, vx), rows["heading"])
        rows["track"][:, column], rows["unseen_s"][:, column] = seen["id"], lag_s
        self._rows[indices] = rows

    def _start(self, row: Rows, column: int) -> int:
        """Makes an object of a sighting that matches none, and returns its id."""
        track = int(row["id"][0])
        tied = self._rows["track"][:, column] == track
        is_lost = tied & (self._rows["unseen_s"].min(axis=1) >= _RECENT_S)
        self._rows["track"][tied, column] = -1
        if is_lost.any():  # the filter had it wrong, and no other camera says otherwise
            row["id"] = self._rows["id"][is_lost][0]
            self._rows[is_lost] = row
        else:
            # A track's number serves its first object. Another needs a new one, since ids are never used again.
            row["id"] = track if track > self._newest_track[column] else next(self._ids)
            self._newest_track[column] = max(track, self._newest_track[column])
            self._rows = np.concatenate([self._rows, row])
        return int(row["id"][0])

    def _merge_twins(self, object_id: NDArray[np.int64]) -> None:
        """Joins two objects that different cameras see at one place and speed. The older id stays."""
        rows = self._rows
        sees: Rows = rows["unseen_s"] < _RECENT_S
        saw = (rows["unseen_s"] < LIFETIME_S).astype(float)
        is_seen = rows["unseen_s"].min(axis=1) < _RECENT_S
        may_be_one = (saw @ saw.T == 0) & is_seen & is_seen[:, None] & (rows["class_id"][:, None] == rows["class_id"])
        older, younger = np.nonzero(np.triu(may_be_one))
        if not len(older):
            return
        spread = rows["covariance"][older] + rows["covariance"][younger]
        spread[:, :3, :3] += rows["noise"][older] + rows["noise"][younger] + motion.body_spread(rows["size"][older])
        distance = motion.squared_distance(rows["mean"][older] - rows["mean"][younger], spread)
        if distance.min() < _GATE / 2:
            kept, twin = int(older[distance.argmin()]), int(younger[distance.argmin()])
            rows["track"][kept, sees[twin]] = rows["track"][twin, sees[twin]]
            rows["unseen_s"][kept] = np.minimum(rows["unseen_s"][kept], rows["unseen_s"][twin])
            object_id[object_id == rows["id"][twin]] = rows["id"][kept]
            self._rows = np.delete(rows, twin)

    def _forget(self, after_s: float) -> None:
        overdue_s = (self._rows["unseen_s"] - np.where(self._is_blind, BLIND_LIFETIME_S, after_s)).min(axis=1)
        freshest = np.sort(np.argsort(overdue_s, kind="stable")[:MAX_OBJECTS])
        self._rows = self._rows[freshest[overdue_s[freshest] <= 0]]
