"""Joins the bodies that several cameras see into one list of objects, each with a Kalman filter of its velocity.

Times are seconds from any start. A body without a box has a negative class, and so has an object that no box names.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Floats, Indices, Objects, Points, Records
from tkdnn_ros.perception.range_image import RangeImage, clearance

MAX_OBJECTS = 1000

_STATE = np.dtype(
    [
        ("serial", "i8"),  # rises from one to the next, and is never published
        ("id", "i8"),  # -1 until it is listed
        ("class_id", "i4"),  # of its boxes, for as long as they come
        ("sightings", "i4"),
        ("misses", "i4"),  # how often in a row its track was elsewhere
        ("camera", "i4"),  # that saw it last
        ("score", "f8"),
        ("time", "f8"),  # of the mean
        ("first_seen", "f8"),
        ("last_seen", "f8"),
        ("measured_at", "f8"),  # when a sensor last showed it
        ("suspected_since", "f8"),  # since when each scan has shown it to move
        ("named_until", "f8"),  # when its class lapses
        ("listed_until", "f8"),
        ("kept_until", "f8"),  # after its listing, it waits for its track to come back
        ("mean", "f8", 4),  # x, y, vx, vy
        ("covariance", "f8", (4, 4)),
        ("noise", "f8", (3, 3)),  # the covariance of its last sighting
        ("way", "f8", 2),  # that it has come lately
        ("from_end", "f8", 2),  # to its centre from the end that is in view, while the border cuts it; or NaN
        ("z", "f8"),
        ("size", "f8", 3),
        ("heading", "f8"),
        ("is_confirmed", "?"),  # a confirmed track has named it
        ("is_moving", "?"),
        ("is_vacated", "?"),  # its sensor has seen through the place where it should be
        ("stands_free", "?"),  # at its last sighting
        ("needs_id", "?"),
    ],
    align=True,
)

_GATE = 13.8  # 99.9% of squared Mahalanobis distances in two dimensions
_VIEW_SPREAD = 0.12  # of a body's length: how far apart the centres lie that two views of it give
_WALKING_SPEED = 1.5  # at which an object that is not seen may have set off
_FIRST_SPEED = 2.5  # for each metre of a new object's length: the standard deviation of its velocity
_ACCELERATION = 0.15  # for each metre of its length: how much its velocity's variance grows in a second
_LEAST_ACCELERATION = 0.3
_MOST_MISSES = 2
_RECENT_S = 0.3
_MEASURED_S = 1.0
_SWAY_M = 0.045  # by which limbs and thin parts move a measured centre to and fro
_END_NOISE_M = 0.2
_PIECE_NOISE_M = 0.1
_HIDDEN_DISTRUST = 100.0  # for the place of a box whose body is hidden from the sensor
_UNKNOWN_SHRINKING = 0.05
_SURE_SCORE = 0.5
_SMOOTHING = 0.3
_SAME_HEADING = math.radians(20)
_MOST_DOUBT_M = 4.0
_COVER_M = 0.2
_OTHER_CLASS_COST = 4.0
_LEAST_SIGHTINGS = 3  # before an object gets a velocity, and before one without a box is listed
_PROBES = np.array(
    [(0, 0, 0), (0, 0, -0.25), (0, 0, 0.2), (0.3, 0, -0.1), (-0.3, 0, -0.1), (0, 0.3, -0.1), (0, -0.3, -0.1)]
)
_ABSURD = 1e8  # more than any position on Earth, and small enough for the arithmetic

_LEAST_SPEED = 0.1
_WAY_FADES_S = 1.0
_LASTING_S = 0.09
_COARSE = 0.05  # radians: a longer way would show in the scans
_FAR_M = 12.0
_LEAST_WAY_M = 0.2
_SIGNIFICANCE = 4.0  # the squared Mahalanobis length of a velocity that is worth a look at the scans
# With one camera, an error of range looks like speed, in proportion to the body's size and to the robot's own speed.
_DEAD_BAND_PER_M = 0.23
_LEAST_DEAD_BAND = 0.3
_MOST_DEAD_BAND = 1.0
_DEAD_BAND_SHARE = 0.25
_HEADING_SPEED = 0.5  # below it, the direction of the velocity is mostly noise


class Lifetimes(NamedTuple):
    """For how many seconds one camera's sightings count."""

    unconfirmed_s: float
    listed_s: float
    track_s: float


class ObjectFilter:
    """The objects of all cameras, which need not be synchronised, and whose frames may come out of order.

    A box's track ties it to its object. Any other body joins the object that is at its place, or else starts one.
    An object takes the id of its first track. One that has none, or whose track has had an object, takes from `ids`.
    """

    def __init__(self, cameras: int, ids: Iterator[int]) -> None:
        self._ids = ids
        self._states = np.zeros(MAX_OBJECTS, _STATE)
        self._tracks = np.full((MAX_OBJECTS, cameras), -1, np.int64)
        self._seen_at = np.full((MAX_OBJECTS, cameras), -np.inf)
        self._newest_tracks = np.full(cameras, -1, np.int64)
        self._frame_times = np.full(cameras, -np.inf)
        self._count = 0
        self._serial = 0

    def clear(self) -> None:
        """Forgets all objects."""
        self._count = 0

    def headings(self, camera: int, track_ids: NDArray[np.int64]) -> Floats:
        """The heading that a sensor has measured for each track's object, or NaN."""
        return _headings(self._states[: self._count], self._tracks, camera, track_ids)

    def update(
        self, camera: int, bodies: Records, time: float, scan_time: float, lifetimes: Lifetimes, robot_speed: float
    ) -> Indices:
        """Takes one frame's bodies, and returns the row of each one's object, or -1. Rows hold until the next frame.

        A body that is out of its object's place has the row -2 minus that object's.
        """
        tables = self._states, self._tracks, self._seen_at
        self._count = _forget(*tables, self._count, time, min(len(bodies), MAX_OBJECTS // 2))
        self._frame_times[camera] = time
        rows = _match(*tables, self._count, camera, bodies, time, scan_time)
        known = self._count
        self._count = _absorb(*tables, known, camera, bodies, rows, time, scan_time, self._serial, *lifetimes)
        self._serial += self._count - known
        _merge_twins(*tables, self._count, rows, time)
        states = self._states[: self._count]
        if _name(states, bodies, rows, self._newest_tracks[camera:], time, robot_speed):
            for row in np.flatnonzero(states["needs_id"]):
                states["id"][row] = next(self._ids)
                states["needs_id"][row] = False
        return rows

    def suspects(self, bodies: Records, rows: Indices) -> tuple[Indices, NDArray[np.int64]]:
        """The measured bodies whose objects seem to move, and each body's serial number, or -1."""
        return _suspects(self._states, bodies, rows)

    def set_moving(self, rows: Indices, evidence: Floats, least_evidence: float, eye: Floats) -> None:
        """Takes the share of some objects' readings that show motion. With NaN, an object stays as it was."""
        _set_moving(self._states, rows, evidence, least_evidence, eye)

    def look_for_missing(self, camera: int, time: float, ranges: RangeImage) -> None:
        """Takes the footprints off the obstacles where a scan sees through the objects that its frame lacks."""
        rows, probes = _probe_missing(self._states[: self._count], camera, time)
        if len(rows):
            _vacate(self._states, rows, clearance(ranges, probes, False))

    def mark_moving(self, bodies: Records, rows: Indices) -> None:
        """Tells each body whether its object moves."""
        bodies["is_moving"] = self._states["is_moving"][np.maximum(rows, 0)] & (rows >= 0)

    def hold(self, rows: Indices, until: float) -> None:
        """Keeps some objects listed for longer."""
        for name in ("named_until", "listed_until", "kept_until"):
            self._states[name][rows] = np.maximum(self._states[name][rows], until)

    def ids_of(self, rows: Indices) -> NDArray[np.int64]:
        """The id of each row's object, or -1."""
        return np.where(rows == -1, -1, self._states["id"][np.where(rows < 0, -2 - rows, rows)])

    def rename_classes(self, new_ids: NDArray[np.int32]) -> None:
        """Gives each object its class's id in another model, where `UNKNOWN_CLASS` is one that the model lacks."""
        class_ids = self._states["class_id"][: self._count]
        class_ids[:] = np.append(new_ids, UNKNOWN_CLASS)[class_ids]
        self._tracks[:] = -1

    def move(self, motion: Floats) -> None:
        """Moves all objects by a 4 x 4 matrix, as when the robot's pose has jumped."""
        states = self._states[: self._count]
        places = np.column_stack([states["mean"][:, :2], states["z"]]) @ motion[:3, :3].T + motion[:3, 3]
        states["mean"] = np.column_stack([places[:, :2], states["mean"][:, 2:] @ motion[:2, :2].T])
        states["z"] = places[:, 2]
        states["heading"] += math.atan2(motion[1, 0], motion[0, 0])

    def loosen(self, robot: Floats, metres: float, radians: float) -> None:
        """Lets each object's next body move it, at no speed, by as much as the robot's pose has slipped."""
        states = self._states[: self._count]
        variance = (3 * (metres + radians * np.linalg.norm(states["mean"][:, :2] - robot, axis=1))) ** 2
        states["covariance"][:, 0, 0] += variance
        states["covariance"][:, 1, 1] += variance

    def objects(self, time: float, labels: tuple[str, ...], is_listed: NDArray[np.bool_]) -> tuple[Objects, Floats]:
        """The listed objects as of a time, oldest first, and a footprint for each one that has a box, listed or not.

        `is_listed` says for each camera which classes are wanted, and last whether no class is. A footprint is a row of
        position, size, heading, vx, vy and 1 if it has a box.
        """
        ids, class_ids, table, footprints = _report(self._states[: self._count], time, self._frame_times, is_listed)
        objects = Objects(
            id=ids,
            class_id=class_ids,
            score=table[:, 0],
            position=table[:, 1:4],
            velocity=table[:, 4:7],
            size=table[:, 7:10],
            heading=table[:, 10],
            covariance=table[:, 13:].reshape(-1, 3, 3),
            labels=labels,
            speed_std=table[:, 11],
            unseen_s=table[:, 12],
        )
        return objects, footprints


@compiled
def _headings(states: Records, tracks: NDArray[np.int64], camera: int, track_ids: NDArray[np.int64]) -> Floats:
    headings = np.full(len(track_ids), np.nan)
    for index in range(len(track_ids)):
        row = _row_of_track(tracks, len(states), camera, track_ids[index])
        if row >= 0 and _is_measured(states[row]):
            headings[index] = states[row].heading
    return headings


@compiled_helper
def _is_measured(state: Any) -> bool:
    """Whether a sensor has shown it lately, so that one camera alone can add little."""
    return state.last_seen - state.measured_at < _MEASURED_S


@compiled_helper
def _row_of_track(tracks: NDArray[np.int64], count: int, camera: int, track_id: int) -> int:
    for row in range(count if track_id >= 0 else 0):
        if tracks[row, camera] == track_id:
            return row
    return -1


@compiled
def _forget(states: Records, tracks: NDArray[np.int64], seen_at: Floats, count: int, time: float, room: int) -> int:
    """Drops the objects whose time is up, and makes room for some more. Returns how many are left."""
    surplus = count + room - len(states)
    kept = 0
    for row in range(count):
        state = states[row]
        if state.kept_until < time or (surplus > row - kept and state.last_seen < time - _RECENT_S):
            continue
        if state.named_until < time <= state.listed_until:  # the sensor still shows it, but no box does
            state.class_id = -1
            state.is_confirmed = False
        states[kept] = state
        for camera in range(tracks.shape[1]):
            tracks[kept, camera] = tracks[row, camera]
            seen_at[kept, camera] = seen_at[row, camera]
        kept += 1
    return kept


@compiled_helper
def _length(size: Floats) -> float:
    return max(size[0], size[1])


@compiled_helper
def _is_placed(body: Any) -> bool:
    total = 0.0
    for axis in range(3):
        total += abs(body.position[axis]) + abs(body.size[axis]) + abs(body.covariance[axis, axis])
    return total < _ABSURD


@compiled_helper
def _expected(state: Any, time: float) -> tuple[float, float]:
    """Where an object is at a time. One that has not been shown to move stays put once it is out of sight."""
    seconds = time - state.time
    if not state.is_moving and seconds > _RECENT_S:
        seconds = 0.0
    return state.mean[0] + seconds * state.mean[2], state.mean[1] + seconds * state.mean[3]


@compiled_helper
def _misfit(state: Any, body: Any, time: float) -> tuple[float, float]:
    """The squared Mahalanobis distance of a body from an object, and the log of the determinant that it is under."""
    seconds = time - state.time
    x, y = _expected(state, time)
    behind = 0.0
    if body.is_measured and not body.is_partial:  # their near sides are compared
        behind = _reach(state.size, state.heading, body.sight) - _reach(body.size, body.heading, body.sight)
    dx = body.position[0] + behind * math.cos(body.sight) - x
    dy = body.position[1] + behind * math.sin(body.sight) - y
    p = state.covariance
    spread = (_VIEW_SPREAD * max(_length(state.size), _length(body.size), 0.4)) ** 2
    spread += _acceleration(state) * abs(seconds) ** 3 / 3
    xx = p[0, 0] + 2 * seconds * p[0, 2] + seconds**2 * p[2, 2] + body.covariance[0, 0] + spread
    yy = p[1, 1] + 2 * seconds * p[1, 3] + seconds**2 * p[3, 3] + body.covariance[1, 1] + spread
    xy = p[0, 1] + seconds * (p[0, 3] + p[2, 1]) + seconds**2 * p[2, 3] + body.covariance[0, 1]
    determinant = xx * yy - xy * xy
    return (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant, math.log(determinant)


@compiled_helper
def _acceleration(state: Any) -> float:
    # One camera's errors last for seconds, so its objects are held to a smoother course.
    return max(_ACCELERATION * _length(state.size), _LEAST_ACCELERATION * (1.0 if _is_measured(state) else 0.5))


@compiled_helper
def _covers(x: float, y: float, size: Floats, heading: float, other_x: float, other_y: float) -> bool:
    """Whether a place lies on a footprint, or just beside it."""
    dx = other_x - x
    dy = other_y - y
    if abs(dx) + abs(dy) > size[0] + size[1] + 3 * _COVER_M:
        return False
    along = dx * math.cos(heading) + dy * math.sin(heading)
    across = dy * math.cos(heading) - dx * math.sin(heading)
    return abs(along) < size[0] / 2 + _COVER_M and abs(across) < size[1] / 2 + _COVER_M


@compiled_helper
def _cost_of_joining(state: Any, body: Any, time: float) -> float:
    """What speaks against a body's showing an object to which no track ties it. Infinity rules it out."""
    x, y = _expected(state, time)
    apart = math.sqrt((body.position[0] - x) ** 2 + (body.position[1] - y) ** 2)
    ours = _length(state.size)
    theirs = _length(body.size)
    # However vague the filter has grown, an object gets only so far.
    speed = _WALKING_SPEED if state.sightings >= _LEAST_SIGHTINGS else _FIRST_SPEED * max(ours, 1.0)
    doubt = body.covariance[0, 0] + body.covariance[1, 1] + state.noise[0, 0] + state.noise[1, 1]
    if apart > max(ours, theirs) / 2 + min(2.5 * math.sqrt(doubt), _MOST_DOUBT_M) + speed * abs(time - state.time):
        return np.inf
    if body.class_id < 0 and max(ours, theirs) > 2 * min(ours, theirs) + 1:
        return np.inf
    if abs(body.position[2] - state.z) > (body.size[2] + state.size[2]) / 2 + 2.5 * math.sqrt(body.covariance[2, 2]):
        return np.inf
    distance, vagueness = _misfit(state, body, time)
    if body.class_id == state.class_id:
        return distance + vagueness if distance < _GATE else np.inf
    if state.class_id < 0:  # a box names what the sensor has shown, of which it may have seen one side only
        is_inside = _covers(body.position[0], body.position[1], body.size, body.heading, x, y)
        is_alike = ours < 1.5 * theirs + _COVER_M and state.size[2] < 1.5 * body.size[2] + _COVER_M
        return min(distance, _GATE) + vagueness + _OTHER_CLASS_COST if is_inside and is_alike else np.inf
    if body.class_id < 0:
        is_alike = abs(ours - theirs) < max(ours, theirs) / 3 + _COVER_M
    else:
        is_alike = max(body.size[2], state.size[2]) < 1.5 * min(body.size[2], state.size[2])
        is_alike &= apart < max(ours, theirs) / 2
    return distance + vagueness + _OTHER_CLASS_COST if is_alike and distance < _GATE else np.inf


@compiled
def _match(
    states: Records,
    tracks: NDArray[np.int64],
    seen_at: Floats,
    count: int,
    camera: int,
    bodies: Records,
    time: float,
    scan_time: float,
) -> Indices:
    """The row of each body's object, or -1. Tracks come first, and then the pairs that each prefer the other."""
    rows = np.full(len(bodies), -1, np.int32)
    tied = np.full(len(bodies), -1, np.int32)
    is_open = np.zeros(len(bodies), np.bool_)
    is_taken = np.zeros(count, np.bool_)
    for index in range(len(bodies)):
        body = bodies[index]
        is_open[index] = _is_placed(body) and body.same_as < 0
        row = _row_of_track(tracks, count, camera, body.track_id)
        tied[index] = row
        if (
            is_open[index]
            and row >= 0
            and _misfit(states[row], body, scan_time if body.is_measured else time)[0] < _GATE
        ):
            rows[index] = row
            is_taken[row] = True
            is_open[index] = False

    for has_box in (True, False):
        is_done = False
        while not is_done:
            is_done = True
            lowest = np.full(count, np.inf)
            suitor = np.full(count, -1, np.int32)
            for index in range(len(bodies)):
                body = bodies[index]
                if not is_open[index] or (body.class_id >= 0) != has_box:
                    continue
                best = -1
                best_cost = np.inf
                for row in range(count):
                    state = states[row]
                    # A track that is out of place may have the range of something nameless before it.
                    if is_taken[row] or state.listed_until < time or (tied[index] >= 0 and state.class_id < 0):
                        continue
                    cost = _cost_of_joining(state, body, scan_time if body.is_measured else time)
                    if cost < best_cost:
                        best = row
                        best_cost = cost
                is_open[index] = best >= 0
                if best >= 0 and best_cost < lowest[best]:
                    lowest[best] = best_cost
                    suitor[best] = index
            for row in range(count):
                if suitor[row] >= 0:
                    rows[suitor[row]] = row
                    is_open[suitor[row]] = False
                    is_taken[row] = True
                    is_done = False
        for index in range(len(bodies) if has_box else 0):
            row = tied[index]
            if rows[index] == -1 and row >= 0 and not is_taken[row] and bodies[index].same_as < 0:
                is_taken[row] = _is_placed(bodies[index])
                rows[index] = -2 - row if is_taken[row] else -1
    return rows


@compiled
def _absorb(
    states: Records,
    tracks: NDArray[np.int64],
    seen_at: Floats,
    count: int,
    camera: int,
    bodies: Records,
    rows: Indices,
    time: float,
    scan_time: float,
    serial: int,
    unconfirmed_s: float,
    listed_s: float,
    track_s: float,
) -> int:
    """Corrects each object by its body, and starts one for each body that has none. Returns how many there are."""
    for index in range(len(bodies)):
        body = bodies[index]
        row = rows[index]
        if body.same_as >= 0 or not _is_placed(body):
            continue
        at = scan_time if body.is_measured else time
        if row < -1:
            row = -2 - row
            state = states[row]
            state.misses += 1
            if state.misses <= _MOST_MISSES and time - state.last_seen < 2 * _RECENT_S:
                continue  # a moment's wrong range
            if _is_seen_elsewhere(seen_at, row, camera, time):
                row = -1
            else:  # the filter had it wrong
                _seat(state, body, at, state.listed_until < time)
        elif row >= 0:
            state = states[row]
            if state.class_id < 0 <= body.class_id and _length(body.size) > 2 * _length(state.size):
                _seat(state, body, at, False)
            elif body.class_id < 0 <= state.class_id and _is_seen_elsewhere(seen_at, row, camera, time):
                rows[index] = -1  # the camera that has a box for it knows better
                continue
            else:
                _correct(state, body, at)
        if row == -1:
            is_wanted = body.class_id >= 0 or (body.stands_free and not _is_explained(states[:count], body, time))
            if not is_wanted or count == len(states):
                rows[index] = -1
                continue
            row = count
            count += 1
            _start(states[row], body, at, serial)
            serial += 1
            for other in range(tracks.shape[1]):
                tracks[row, other] = -1
                seen_at[row, other] = -np.inf
        rows[index] = row
        seen_at[row, camera] = time
        if body.track_id >= 0 and tracks[row, camera] != body.track_id:
            earlier = _row_of_track(tracks, count, camera, body.track_id)
            if earlier >= 0:
                tracks[earlier, camera] = -1
            tracks[row, camera] = body.track_id
        _note_sighting(states[row], body, camera, time, unconfirmed_s, listed_s, track_s)

    for index in range(len(bodies)):
        body = bodies[index]
        if body.same_as >= 0:
            rows[index] = rows[body.same_as]
            if rows[index] >= 0 and body.track_id >= 0 and bodies[body.same_as].track_id < 0:
                _note_sighting(states[rows[index]], body, camera, time, unconfirmed_s, listed_s, track_s)
        elif rows[index] >= 0:  # a nameless object on this footprint was a piece of this body
            for state in states[:count]:
                is_missed = state.class_id < 0 and state.last_seen < time and state.camera == camera
                # What has long stood still is rather hidden by a passer-by.
                is_missed &= (
                    state.is_moving or time - state.first_seen < _MEASURED_S or not states[rows[index]].is_moving
                )
                if is_missed and _covers(
                    body.position[0], body.position[1], body.size, body.heading, state.mean[0], state.mean[1]
                ):
                    state.listed_until = state.kept_until = -np.inf
    return count


@compiled_helper
def _is_seen_elsewhere(seen_at: Floats, row: int, camera: int, time: float) -> bool:
    is_seen = False
    for other in range(seen_at.shape[1]):
        is_seen |= other != camera and seen_at[row, other] > time - _RECENT_S
    return is_seen


@compiled_helper
def _is_explained(states: Records, body: Any, time: float) -> bool:
    is_explained = False
    for state in states:
        if state.class_id >= 0 and state.listed_until >= time:
            x, y = _expected(state, time)
            # A scrap beside a body is a part that its footprint has missed, such as a knee.
            reach = max(1 - _length(body.size) / (3 * _COVER_M), 0.0) * _COVER_M
            dx = x - body.position[0]
            dy = y - body.position[1]
            share = min(reach / (math.sqrt(dx * dx + dy * dy) + 1e-9), 1.0)
            is_explained |= _covers(
                x, y, state.size, state.heading, body.position[0] + share * dx, body.position[1] + share * dy
            )
    return is_explained


@compiled_helper
def _start(state: Any, body: Any, time: float, serial: int) -> None:
    state.serial = serial
    state.id = -1
    state.class_id = -1
    state.sightings = 0
    state.first_seen = time
    state.last_seen = state.measured_at = state.named_until = state.listed_until = state.kept_until = -np.inf
    state.is_confirmed = state.needs_id = False
    _seat(state, body, time, True)


@compiled_helper
def _seat(state: Any, body: Any, time: float, forgets_velocity: bool) -> None:
    """Puts an object where its body is. Such a jump says nothing of its velocity."""
    for i in range(2):
        state.mean[i] = body.position[i]
        for j in range(2):
            state.covariance[i, j] = body.covariance[i, j]
            state.covariance[i, 2 + j] = state.covariance[2 + i, j] = 0
            if forgets_velocity:
                state.mean[2 + i] = state.way[i] = 0
                state.covariance[2 + i, 2 + j] = (_FIRST_SPEED * max(_length(body.size), 1.0)) ** 2 * (i == j)
    if forgets_velocity:
        state.is_moving = False
        state.suspected_since = np.inf
        state.sightings = 0
    state.time = time
    state.z = body.position[2]
    state.heading = body.heading
    for axis in range(3):
        state.size[axis] = body.size[axis]


@compiled_helper
def _correct(state: Any, body: Any, time: float) -> None:
    """The Kalman filter's step. A body from before the filter's time is compared with where the object was then."""
    mean = state.mean
    p = state.covariance
    if time == state.measured_at and body.is_measured:
        return  # a slow sensor's scan serves several frames
    if time > state.time:
        seconds = time - state.time
        mean[0], mean[1] = _expected(state, time)
        for i in range(2):
            is_known = seconds < _RECENT_S and state.sightings >= _LEAST_SIGHTINGS
            state.way[i] = state.way[i] * math.exp(-seconds / _WAY_FADES_S) + mean[2 + i] * seconds * is_known
        state.time = time
        for i in range(2):
            for j in range(4):
                p[i, j] += seconds * p[2 + i, j]
        for i in range(4):
            for j in range(2):
                p[i, j] += seconds * p[i, 2 + j]
        growth = _acceleration(state) * seconds
        for i in range(2):
            p[i, i] += growth * seconds**2 / 3
            p[i, 2 + i] += growth * seconds / 2
            p[2 + i, i] += growth * seconds / 2
            p[2 + i, 2 + i] += growth
    had_turned = _has_turned(state, body)
    shows_new_side = body.class_id < 0 and body.size[0] * body.size[1] > 2 * state.size[0] * state.size[1] + _COVER_M**2
    if body.class_id < 0 and abs(_length(body.size) - _length(state.size)) > 0.4 * _length(state.size) + _COVER_M:
        state.way[0] = state.way[1] = 0  # a piece of a hedge or a kerb changes its shape as it seems to slide
        state.is_moving = False
    # A footprint that grows or shrinks behind its near side has not moved.
    before = _reach(state.size, state.heading, body.sight)
    _correct_shape(state, body)
    is_anchored = body.is_measured and not body.is_partial
    after = _reach(state.size, state.heading, body.sight)
    grown = (after - before) * is_anchored
    behind = (after - _reach(body.size, body.heading, body.sight)) * is_anchored
    mean[0] += grown * math.cos(body.sight)
    mean[1] += grown * math.sin(body.sight)
    # Where the border cuts a body, its centre is a guess, and only its other end tells how it moves.
    has_end = body.is_measured and body.is_partial and not math.isnan(state.from_end[0]) and _length(body.size) > 2
    for i in range(2 if has_end else 0):
        mean[i] += body.position[i] - body.samples[0, i] - state.from_end[i]
    lag = state.time - time
    shared = np.empty((4, 2))
    for i in range(4):
        for j in range(2):
            shared[i, j] = p[i, j] - lag * p[i, 2 + j]
    trusted = 1.0
    added = _SWAY_M**2
    if has_end:
        trusted = 0.0
        added = _END_NOISE_M**2
    elif body.is_partial and _is_measured(state) and not body.is_measured:
        trusted = _HIDDEN_DISTRUST
    elif body.class_id < 0 and not body.stands_free:  # it may be a piece, such as a sliver at the image's border
        added = (_length(state.size) - min(_length(body.size), _length(state.size)) + _PIECE_NOISE_M) ** 2
    xx = shared[0, 0] - lag * shared[2, 0] + trusted * body.covariance[0, 0] + added
    xy = shared[0, 1] - lag * shared[2, 1] + trusted * body.covariance[0, 1]
    yy = shared[1, 1] - lag * shared[3, 1] + trusted * body.covariance[1, 1] + added
    determinant = xx * yy - xy * xy
    dx = body.position[0] + behind * math.cos(body.sight) - (mean[0] - lag * mean[2])
    dy = body.position[1] + behind * math.sin(body.sight) - (mean[1] - lag * mean[3])
    # A better range is no motion, and without a sensor, a box that is cut seems to move with the robot.
    learns_velocity = body.is_measured == _is_measured(state) and (body.is_measured or not body.is_partial)
    is_reshaped = had_turned or body.is_partial == math.isnan(state.from_end[0])
    learns_velocity &= not shows_new_side
    learns_velocity &= has_end or not (body.is_measured and is_reshaped and _length(body.size) > 2)
    for i in range(4):
        gain_x = (shared[i, 0] * yy - shared[i, 1] * xy) / determinant
        gain_y = (shared[i, 1] * xx - shared[i, 0] * xy) / determinant
        if i < 2 or learns_velocity:
            mean[i] += gain_x * dx + gain_y * dy
        for j in range(4):
            if i < 2 or j < 2 or learns_velocity:
                p[i, j] -= gain_x * shared[j, 0] + gain_y * shared[j, 1]
    state.is_moving &= _is_measured(state) or not body.is_measured or _significance(state) > _GATE


@compiled_helper
def _reach(size: Floats, heading: float, direction: float) -> float:
    """How far a footprint with round corners reaches from its centre in a direction."""
    return math.hypot(size[0] * math.cos(heading - direction), size[1] * math.sin(heading - direction)) / 2


@compiled_helper
def _turn(state: Any, body: Any) -> float:
    return (body.heading - state.heading + math.pi / 2) % math.pi - math.pi / 2


@compiled_helper
def _has_turned(state: Any, body: Any) -> bool:
    return abs(_turn(state, body)) > _SAME_HEADING


@compiled_helper
def _correct_shape(state: Any, body: Any) -> None:
    if (_is_measured(state) and not body.is_measured) or body.class_id < 0 <= state.class_id:
        return
    turn = _turn(state, body)
    is_new = body.is_measured and (_has_turned(state, body) or not _is_measured(state))
    gain = 1.0 if is_new else _SMOOTHING
    state.heading += turn * (gain if body.is_measured else gain / 2)
    state.z += gain * (body.position[2] - state.z)
    for axis in range(3):
        has_grown = body.is_measured and axis < 2 and body.size[axis] > 1.15 * state.size[axis]
        if has_grown or is_new:
            share = 1.0
        else:  # no class tells of the sides that have gone out of view
            share = _UNKNOWN_SHRINKING if body.class_id < 0 and body.size[axis] < state.size[axis] else gain
        state.size[axis] += share * (body.size[axis] - state.size[axis])


@compiled_helper
def _note_sighting(
    state: Any, body: Any, camera: int, time: float, unconfirmed_s: float, listed_s: float, track_s: float
) -> None:
    state.sightings += 1
    # A box that came for a moment only is often of nothing, and so is one that fades before it has been seen for long.
    age_s = time - state.first_seen
    if body.score < _SURE_SCORE or age_s < _RECENT_S:
        listed_s = min(listed_s, max(unconfirmed_s, age_s / 3))
    state.misses = 0
    state.is_vacated = False
    state.stands_free = body.stands_free
    for i in range(2):
        state.from_end[i] = body.position[i] - body.samples[0, i] if body.is_measured and body.is_partial else np.nan
    if body.is_measured:
        state.measured_at = max(state.measured_at, state.time)
    for i in range(3):
        for j in range(3):
            state.noise[i, j] = body.covariance[i, j]
    if time >= state.last_seen:
        state.last_seen = time
        state.camera = camera
    if body.class_id >= 0:
        # Of two cameras that disagree, the surer one names it.
        is_same = state.class_id < 0 or body.class_id == state.class_id
        if is_same or (body.score > state.score and (body.track_id >= 0 or not state.is_confirmed)):
            state.class_id = body.class_id
            state.score = body.score
        else:
            state.score *= 0.98
        state.is_confirmed |= body.track_id >= 0
        state.named_until = max(state.named_until, time + (listed_s if state.is_confirmed else unconfirmed_s))
        state.kept_until = max(state.kept_until, time + (track_s if body.track_id >= 0 else 0))
    elif state.class_id < 0:
        state.score = body.score
    is_listed = state.id >= 0 or state.is_confirmed
    state.listed_until = time + (listed_s if is_listed else unconfirmed_s)
    state.kept_until = max(state.kept_until, state.listed_until)


@compiled
def _merge_twins(
    states: Records, tracks: NDArray[np.int64], seen_at: Floats, count: int, rows: Indices, time: float
) -> None:
    """Joins each object of this frame with one that only other cameras see at its place. The older stays."""
    for index in range(len(rows) if tracks.shape[1] > 1 else 0):
        row = rows[index]
        for other in range(count if row >= 0 else 0):
            ours = states[row]
            theirs = states[other]
            if other == row or theirs.last_seen < time - _RECENT_S or theirs.listed_until < time:
                continue
            x, y = _expected(theirs, ours.time)
            doubt = ours.covariance[0, 0] + ours.covariance[1, 1] + theirs.covariance[0, 0] + theirs.covariance[1, 1]
            reach = max(_length(ours.size), _length(theirs.size)) / 3 + math.sqrt(doubt)
            if (x - ours.mean[0]) ** 2 + (y - ours.mean[1]) ** 2 > reach**2:
                continue
            may_be_one = max(ours.size[2], theirs.size[2]) < 1.5 * min(ours.size[2], theirs.size[2])
            for camera in range(tracks.shape[1]):
                may_be_one &= min(seen_at[row, camera], seen_at[other, camera]) < time - 3 * _RECENT_S
            if may_be_one:
                keeps_ours = ours.id >= 0 > theirs.id or (row < other and (ours.id >= 0 or theirs.id < 0))
                kept = row if keeps_ours else other
                _merge(states, tracks, seen_at, kept, row + other - kept)
                for each in range(len(rows)):
                    rows[each] = kept if rows[each] == row else rows[each]
                break


@compiled_helper
def _merge(states: Records, tracks: NDArray[np.int64], seen_at: Floats, row: int, twin_row: int) -> None:
    for camera in range(tracks.shape[1]):
        if seen_at[twin_row, camera] > seen_at[row, camera]:
            seen_at[row, camera] = seen_at[twin_row, camera]
            tracks[row, camera] = tracks[twin_row, camera]
        tracks[twin_row, camera] = -1
    state = states[row]
    twin = states[twin_row]
    if twin.class_id >= 0 and not state.is_confirmed:
        state.class_id = twin.class_id
        state.is_confirmed = twin.is_confirmed
    state.named_until = max(state.named_until, twin.named_until)
    state.listed_until = max(state.listed_until, twin.listed_until)
    state.kept_until = max(state.kept_until, twin.kept_until)
    twin.listed_until = twin.kept_until = -np.inf


@compiled_helper
def _significance(state: Any) -> float:
    """The squared Mahalanobis length of an object's velocity."""
    p = state.covariance
    vx = state.mean[2]
    vy = state.mean[3]
    return (p[3, 3] * vx * vx - 2 * p[2, 3] * vx * vy + p[2, 2] * vy * vy) / (p[2, 2] * p[3, 3] - p[2, 3] ** 2)


@compiled
def _name(
    states: Records, bodies: Records, rows: Indices, newest_track: NDArray[np.int64], time: float, robot_speed: float
) -> bool:
    """Lists the objects that have earned an id, and judges the motion of those that no sensor shows.

    Returns whether any needs an id that is not a track's.
    """
    needs_ids = False
    newest = newest_track[0]
    for index in range(len(bodies)):
        if rows[index] < 0:
            continue
        body = bodies[index]
        state = states[rows[index]]
        is_steady = state.sightings >= _LEAST_SIGHTINGS
        if state.id < 0 and body.track_id > newest:
            state.id = body.track_id
        elif state.id < 0 and (
            body.track_id >= 0 or (state.class_id < 0 and is_steady and time - state.first_seen > 0.15)
        ):
            state.needs_id = needs_ids = True
        newest_track[0] = max(newest_track[0], body.track_id)  # an id is never used again
        if not (body.is_measured or _is_measured(state)):
            least = min(max(_DEAD_BAND_PER_M * _length(state.size), _LEAST_DEAD_BAND), _MOST_DEAD_BAND)
            least = (least + _DEAD_BAND_SHARE * robot_speed) * (0.7 if state.is_moving else 1.0)
            is_fast = math.hypot(state.mean[2], state.mean[3]) > least
            state.is_moving = (
                is_steady
                and is_fast
                and (state.is_moving or (_significance(state) > _SIGNIFICANCE and not body.is_partial))
            )
    return needs_ids


@compiled
def _suspects(states: Records, bodies: Records, rows: Indices) -> tuple[Indices, NDArray[np.int64]]:
    suspects = np.empty(len(bodies), np.int32)
    serials = np.full(len(bodies), -1, np.int64)
    count = 0
    for index in range(len(bodies)):
        if rows[index] < 0 or not bodies[index].is_measured or bodies[index].same_as >= 0:
            continue
        state = states[rows[index]]
        serials[index] = state.serial
        if state.sightings >= _LEAST_SIGHTINGS and math.hypot(state.mean[2], state.mean[3]) > _LEAST_SPEED:
            suspects[count] = index
            count += 1
        else:
            state.is_moving = False
            state.suspected_since = np.inf
    return suspects[:count], serials


@compiled
def _set_moving(states: Records, rows: Indices, evidence: Floats, least_evidence: float, eye: Floats) -> None:
    for number in range(len(rows)):
        state = states[rows[number]]
        way = math.hypot(state.way[0], state.way[1])
        goes_on = state.way[0] * state.mean[2] + state.way[1] * state.mean[3] > _LEAST_SPEED * way
        if evidence[number] <= least_evidence:
            state.suspected_since = np.inf
        elif evidence[number] > least_evidence:
            state.suspected_since = min(state.suspected_since, state.time)
        if state.is_moving:
            state.is_moving = not evidence[number] <= least_evidence / 2 or (goes_on and way > _LEAST_WAY_M)
        elif evidence[number] > least_evidence:
            # Thin parts come and go between scans, so weak evidence must last.
            is_sure = evidence[number] > 3 * least_evidence or state.time - state.suspected_since > _LASTING_S
            state.is_moving = is_sure and (
                state.class_id >= 0 or (state.stands_free and goes_on and way > _LEAST_WAY_M / 2)
            )
        else:  # far off, the scans are too coarse, and a slow body shows its motion only by the way that it has come
            distance = math.hypot(state.mean[0] - eye[0], state.mean[1] - eye[1])
            is_steady = math.hypot(state.mean[2], state.mean[3]) * _WAY_FADES_S < 2 * way
            has_come_far = goes_on and is_steady and way > max(1.5 * _LEAST_WAY_M, 0.5 * _length(state.size))
            state.is_moving = state.class_id >= 0 and has_come_far and distance > _FAR_M and way < _COARSE * distance


@compiled
def _probe_missing(states: Records, camera: int, time: float) -> tuple[Indices, Points]:
    """The measured objects that a camera has just missed, and some places inside each."""
    rows = np.empty(len(states), np.int32)
    probes = np.empty((len(_PROBES) * len(states), 3), np.float32)
    count = 0
    for row in range(len(states)):
        state = states[row]
        is_missed = state.camera == camera and state.last_seen < time <= state.listed_until
        if not is_missed or state.is_vacated or not _is_measured(state):
            continue
        x, y = _expected(state, time)
        cos = math.cos(state.heading)
        sin = math.sin(state.heading)
        for probe in range(len(_PROBES)):
            along = _PROBES[probe, 0] * state.size[0]
            across = _PROBES[probe, 1] * state.size[1]
            probes[count * len(_PROBES) + probe, 0] = x + along * cos - across * sin
            probes[count * len(_PROBES) + probe, 1] = y + along * sin + across * cos
            probes[count * len(_PROBES) + probe, 2] = state.z + _PROBES[probe, 2] * state.size[2]
        rows[count] = row
        count += 1
    return rows[:count], probes[: count * len(_PROBES)]


@compiled
def _vacate(states: Records, rows: Indices, clearance: NDArray[np.float32]) -> None:
    for number in range(len(rows)):
        free = 0
        for probe in range(len(_PROBES)):
            free += clearance[number * len(_PROBES) + probe] > _COVER_M
        states[rows[number]].is_vacated = 2 * free > len(_PROBES)


@compiled
def _report(
    states: Records, time: float, frame_times: Floats, is_listed: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], Indices, Floats, Floats]:
    ids = np.empty(len(states), np.int64)
    class_ids = np.empty(len(states), np.int32)
    table = np.zeros((len(states), 22))
    footprints = np.empty((len(states), 10))
    listed = 0
    drawn = 0
    for state in states:
        if state.listed_until < time:
            continue
        line = table[listed]
        _describe(state, time, line)
        line[12] = time - state.last_seen if state.last_seen < frame_times[state.camera] else 0.0
        has_box = state.named_until >= time
        if (has_box or state.is_moving) and not state.is_vacated:
            for axis in range(3):
                footprints[drawn, axis] = line[1 + axis]
                footprints[drawn, 3 + axis] = line[7 + axis]
            footprints[drawn, 6] = line[10]
            footprints[drawn, 7] = line[4]
            footprints[drawn, 8] = line[5]
            footprints[drawn, 9] = has_box
            drawn += 1
        is_named = has_box and state.is_confirmed and state.class_id >= 0
        class_ids[listed] = state.class_id if is_named else -1
        if state.id >= 0 and is_listed[state.camera, class_ids[listed]]:
            ids[listed] = state.id
            listed += 1
    return ids[:listed], class_ids[:listed], table[:listed], footprints[:drawn]


@compiled_helper
def _describe(state: Any, time: float, line: Floats) -> None:
    """Score, position, velocity, size, heading, speed_std, a free place, and the covariance."""
    seconds = max(time - state.time, 0.0)
    p = state.covariance
    vx = state.mean[2] if state.is_moving else 0.0
    vy = state.mean[3] if state.is_moving else 0.0
    line[0] = state.score
    line[1] = state.mean[0] + seconds * vx
    line[2] = state.mean[1] + seconds * vy
    line[3] = state.z
    line[4] = vx
    line[5] = vy
    for axis in range(3):
        line[7 + axis] = state.size[axis]
    heading = state.heading
    if math.hypot(vx, vy) > _HEADING_SPEED:
        course = math.atan2(vy, vx)
        is_round = _length(state.size) < 1.5 * min(state.size[0], state.size[1]) and _length(state.size) < 1
        quarters = math.floor((course - heading) / (math.pi / 2) + 0.5)
        heading = course if is_round or not _is_measured(state) else heading + quarters * math.pi / 2
        if quarters % 2 and _is_measured(state):
            line[7] = state.size[1]
            line[8] = state.size[0]
    line[10] = (heading + math.pi) % (2 * math.pi) - math.pi
    hidden = (state.mean[2] - vx) ** 2 + (state.mean[3] - vy) ** 2
    line[11] = math.sqrt(max(p[2, 2], p[3, 3]) + _acceleration(state) * seconds + hidden)
    # Much of a sighting's error is the same in the next frame, so the filter alone would claim too much.
    for i in range(3):
        for j in range(3):
            line[13 + 3 * i + j] = state.noise[i, j] * (2 if i == j == 2 else 1)
            if i < 2 and j < 2:
                line[13 + 3 * i + j] += p[i, j] + seconds * (p[i, 2 + j] + p[2 + i, j]) + seconds**2 * p[2 + i, 2 + j]
