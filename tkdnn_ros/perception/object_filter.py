"""Joins the bodies that several cameras see into one list of objects, and reports it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper, norm
from tkdnn_ros.perception.frame_view import Coverage
from tkdnn_ros.perception.motion import Snapshot, evidence_of_motion
from tkdnn_ros.perception.object_matching import (
    drop_pieces,
    give_ids,
    is_explained,
    is_seen_elsewhere,
    is_usable,
    match,
    merge_twins,
    rows_nearby,
    rows_of_tracks,
    tie,
)
from tkdnn_ros.perception.object_state import (
    COVER_M,
    RECENT_S,
    STATE,
    FrameTiming,
    ObjectTable,
    acceleration,
    correct,
    expected_place,
    is_measured,
    judge_motion_by_scans,
    judge_motion_by_speed,
    length_of,
    near_side,
    note_measurement,
    seat,
    seems_to_move,
    start,
    time_of,
    unsettle,
)
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Floats, Indices, Objects, Records
from tkdnn_ros.perception.range_image import RangeImage, clearance

MAX_OBJECTS = 1000

_MOST_MISSES = 2
_TOO_NEAR_M = 1.0
_RELEASE_M = 1.5
_LONGEST_STRAY_S = 1.0
_PROBES = np.array(
    [(0, 0, 0), (0, 0, -0.25), (0, 0, 0.2), (0.3, 0, -0.1), (-0.3, 0, -0.1), (0, 0.3, -0.1), (0, -0.3, -0.1)]
)
_HEADING_SPEED = 0.5  # below it, the direction of the velocity is mostly noise


class Assignment(NamedTuple):
    """What became of one frame's bodies. It holds until the next frame."""

    rows: Indices
    """That of the object at each body's place, or -1."""
    object_ids: NDArray[np.int64]
    """The id of each body's object, wherever that is, or -1."""
    serials: NDArray[np.int64]
    """The serial number of each measured body's object, or -1."""
    suspects: Indices
    """The measured bodies whose objects seem to move."""
    needs_ids: bool
    """Whether `ObjectFilter.number_objects` has anything to do."""


class ObjectFilter:
    """The objects of all cameras, which need not be synchronised, and whose frames may come out of order.

    A box's track ties it to its object. Any other body joins the object that is at its place, or else starts one.
    An object takes the id of its first track. One that has none, or whose track has had an object, takes from `ids`.
    Where appearance gives the tracks their ids, an object follows its track's id instead.

    A frame takes its `table` through `priors_of`, `update_objects`, and `check_scan` or `hold_too_near`.
    """

    def __init__(self, cameras: int, ids: Iterator[int]) -> None:
        self._ids = ids
        self.table = ObjectTable(
            states=np.zeros(MAX_OBJECTS, STATE),
            tracks=np.full((MAX_OBJECTS, cameras), -1, np.int64),
            seen_at=np.full((MAX_OBJECTS, cameras), -np.inf),
            used=np.zeros(1, np.int64),
            started=np.zeros(1, np.int64),
            newest_tracks=np.full(cameras, -1, np.int64),
            frame_times=np.full(cameras, -np.inf),
        )

    @property
    def _states(self) -> Records:
        return self.table.states[: self.table.used[0]]

    def clear(self) -> None:
        """Forgets all objects."""
        self.table.used[0] = 0

    def number_objects(self, assignment: Assignment) -> None:
        """Gives an id to each object that `update_objects` has found to need one that is not a track's."""
        states = self._states
        for row in np.flatnonzero(states["needs_id"]):
            states["id"][row] = assignment.object_ids[assignment.rows == row] = next(self._ids)
        states["needs_id"] = False

    def rename_classes(self, new_ids: NDArray[np.int32]) -> None:
        """Gives each object its class's id in another model, where `UNKNOWN_CLASS` is one that the model lacks."""
        class_ids = self._states["class_id"]
        class_ids[:] = np.append(new_ids, UNKNOWN_CLASS)[class_ids]
        self.table.tracks[:] = -1

    def move(self, motion: Floats) -> None:
        """Moves all objects by a 4 x 4 matrix, as when the robot's pose has jumped."""
        states = self._states
        places = np.column_stack([states["mean"][:, :2], states["z"]]) @ motion[:3, :3].T + motion[:3, 3]
        states["mean"] = np.column_stack([places[:, :2], states["mean"][:, 2:] @ motion[:2, :2].T])
        states["z"] = places[:, 2]
        states["heading"] += math.atan2(motion[1, 0], motion[0, 0])

    def loosen(self, robot: Floats, metres: float, radians: float) -> None:
        """Lets each object's next body move it, at no speed, by as much as the robot's pose has slipped."""
        states = self._states
        variance = (3 * (metres + radians * np.linalg.norm(states["mean"][:, :2] - robot, axis=1))) ** 2
        states["covariance"][:, 0, 0] += variance
        states["covariance"][:, 1, 1] += variance

    def objects(self, time: float, labels: tuple[str, ...], is_listed: NDArray[np.bool_]) -> tuple[Objects, Floats]:
        """The listed objects as of a time, oldest first, and a footprint for each one that has a box, listed or not.

        `is_listed` says for each camera which classes are wanted, and last whether no class is. A footprint is a row of
        position, size, heading, vx, vy and 1 if it has a box.
        """
        ids, class_ids, table, footprints = _report(self._states, time, self.table.frame_times, is_listed)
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


@compiled_helper
def priors_of(table: ObjectTable, camera: int, track_ids: NDArray[np.int64], time: float, eye: Floats) -> Floats:
    """What a sensor has measured of each track's object, or NaN.

    A row is its heading, how far from `eye` it should begin at a time, and the standard deviation of that.
    """
    states = table.states
    priors = np.full((len(track_ids), 3), np.nan)
    for index, row in enumerate(rows_of_tracks(table, camera, track_ids)):
        if row >= 0 and is_measured(states[row]):
            priors[index, 0] = states[row].heading
            priors[index, 1], priors[index, 2] = near_side(states[row], time, eye)
    return priors


@compiled
def update_objects(
    table: ObjectTable, bodies: Records, frame: FrameTiming, robot_speed: float, is_reidentified: NDArray[np.bool_]
) -> Assignment:
    """Takes one frame's bodies, and tells each whether its object moves.

    `is_reidentified` says for each class whether appearance gives its tracks their ids.
    """
    _forget(table, frame.time, min(len(bodies), MAX_OBJECTS // 2))
    table.frame_times[frame.camera] = frame.time
    is_identified = np.empty(len(bodies), np.bool_)
    for index, body in enumerate(bodies):
        is_identified[index] = body.class_id >= 0 and is_reidentified[body.class_id]
    nearby = rows_nearby(table, bodies, frame)
    rows, elsewhere = match(table, bodies, nearby, frame, is_identified)
    _absorb(table, bodies, rows, elsewhere, frame, is_identified)
    states = table.states[: table.used[0]]
    drop_pieces(states, nearby, bodies, rows, frame)
    merge_twins(table, nearby, rows, frame)
    give_ids(table, bodies, rows, frame, is_identified)
    serials, suspects = _judge_motion(states, bodies, rows, robot_speed)
    object_ids = np.empty(len(bodies), np.int64)
    for index in range(len(bodies)):
        row = max(rows[index], elsewhere[index])
        object_ids[index] = states[row].id if row >= 0 else -1
    needs_ids = False
    for state in states:
        needs_ids |= state.needs_id
    return Assignment(rows, object_ids, serials, suspects, needs_ids)


@compiled_helper
def _forget(table: ObjectTable, time: float, room: int) -> None:
    """Drops the objects whose time is up, and makes room for some more."""
    states = table.states
    tracks = table.tracks
    seen_at = table.seen_at
    count = table.used[0]
    surplus = count + room - len(states)
    kept = 0
    for row in range(count):
        state = states[row]
        if state.held_by >= 0:
            _keep_in_place(state, time)
        if state.kept_until < time or (surplus > row - kept and state.last_seen < time - RECENT_S):
            continue
        if state.named_until < time <= state.listed_until:  # the sensor still shows it, but no box does
            state.class_id = -1
            state.is_confirmed = False
        if kept < row:
            states[kept] = state
            for camera in range(tracks.shape[1]):
                tracks[kept, camera] = tracks[row, camera]
                seen_at[kept, camera] = seen_at[row, camera]
        kept += 1
    table.used[0] = kept


@compiled_helper
def _keep_in_place(state: Any, time: float) -> None:
    """Lets an object live on where it was last seen. It grows no vaguer, or any box of its class would carry it off."""
    state.named_until = max(state.named_until, time + RECENT_S)
    state.listed_until = max(state.listed_until, time + RECENT_S)
    state.kept_until = max(state.kept_until, time + RECENT_S)
    state.is_moving &= time - state.last_seen < RECENT_S
    state.time = max(state.time, time - _LONGEST_STRAY_S)


@compiled_helper
def _absorb(
    table: ObjectTable,
    bodies: Records,
    rows: Indices,
    elsewhere: Indices,
    frame: FrameTiming,
    is_identified: NDArray[np.bool_],
) -> None:
    """Corrects each object by its body, and starts one for each body that has none."""
    states = table.states
    tracks = table.tracks
    seen_at = table.seen_at
    camera = frame.camera
    time = frame.time
    for index, body in enumerate(bodies):
        if not is_usable(body):
            continue
        row = rows[index]
        at = time_of(body, frame)
        if elsewhere[index] >= 0:
            state = states[elsewhere[index]]
            state.misses += 1
            is_fresh = time - state.last_seen < 2 * RECENT_S
            if state.misses <= _MOST_MISSES and is_fresh:
                continue  # a moment's wrong range
            if not is_seen_elsewhere(seen_at, elsewhere[index], camera, time):  # the filter had it wrong
                row = elsewhere[index]
                unsettle(state, body, at)
                seat(state, body, at, state.listed_until < time or (is_identified[index] and not is_fresh))
            elsewhere[index] = -1
        elif row >= 0:
            state = states[row]
            if state.class_id < 0 <= body.class_id and length_of(body.size) > 2 * length_of(state.size):
                seat(state, body, at, False)
            elif body.class_id < 0 <= state.class_id and is_seen_elsewhere(seen_at, row, camera, time):
                rows[index] = -1  # the camera that has a box for it knows better
                continue
            else:
                correct(state, body, at)
        if row < 0 and (
            body.class_id >= 0 or (body.stands_free and not is_explained(states[: table.used[0]], body, time))
        ):
            row = _add(table, body, at)
        rows[index] = row
        if row >= 0:
            seen_at[row, camera] = time
            if body.track_id >= 0 and tracks[row, camera] != body.track_id:
                tie(table, row, body.track_id, frame, is_identified[index])
            note_measurement(states[row], body, frame)
    for index, body in enumerate(bodies):
        if body.same_as >= 0:
            rows[index] = rows[body.same_as]
            elsewhere[index] = elsewhere[body.same_as]
            if rows[index] >= 0 and body.track_id >= 0 and bodies[body.same_as].track_id < 0:
                note_measurement(states[rows[index]], body, frame)


@compiled_helper
def _add(table: ObjectTable, body: Any, time: float) -> int:
    """Starts an object, and returns its row, or -1 if the table is full."""
    row = table.used[0]
    if row == len(table.states):
        return -1
    start(table.states[row], body, time, table.started[0])
    for camera in range(table.tracks.shape[1]):
        table.tracks[row, camera] = -1
        table.seen_at[row, camera] = -np.inf
    table.used[0] += 1
    table.started[0] += 1
    return row


@compiled_helper
def _judge_motion(
    states: Records, bodies: Records, rows: Indices, robot_speed: float
) -> tuple[NDArray[np.int64], Indices]:
    """Says what moves, as far as that needs no scans. Returns the serials and the suspects of `Assignment`."""
    serials = np.full(len(bodies), -1, np.int64)
    suspects = np.empty(len(bodies), np.int32)
    count = 0
    for index, body in enumerate(bodies):
        if rows[index] < 0:
            continue
        state = states[rows[index]]
        if body.is_measured and body.same_as < 0:
            serials[index] = state.serial
            suspects[count] = index
            count += seems_to_move(state)
        elif not (body.is_measured or is_measured(state)):
            judge_motion_by_speed(state, body, robot_speed)
    _mark_moving(states, bodies, rows)
    return serials, suspects[:count]


@compiled_helper
def _mark_moving(states: Records, bodies: Records, rows: Indices) -> None:
    for index, row in enumerate(rows):
        bodies[index].is_moving = row >= 0 and states[row].is_moving


@compiled_helper
def check_scan(
    table: ObjectTable,
    now: Snapshot,
    assignment: Assignment,
    frame: FrameTiming,
    coverage: Coverage,
    earlier: tuple[Snapshot, Snapshot],
) -> None:
    """Judges by earlier scans whether the suspects move, and looks for the objects that the frame lacks.

    One that the scan sees through leaves the obstacles.
    """
    states = table.states[: table.used[0]]
    rows = assignment.rows
    time = frame.time
    evidence = evidence_of_motion(assignment.suspects, now, earlier, coverage)
    for number, index in enumerate(assignment.suspects):
        judge_motion_by_scans(states[rows[index]], evidence[number], coverage.eye)
    _mark_moving(states, now.bodies, rows)
    for state in states:
        is_missed = state.camera == frame.camera and state.last_seen < time <= state.listed_until
        if is_missed and not state.is_vacated and is_measured(state):
            state.is_vacated = _is_seen_through(state, time, now.ranges)


@compiled_helper
def hold_too_near(
    table: ObjectTable, camera: int, bodies: Records, frustums: Records, rows: Indices, eye: Floats
) -> None:
    """Takes the place of `check_scan` for a camera alone, which cannot see that a body is still there.

    A model loses a body that fills the view. So that is kept until it is boxed further off or leaving by the side,
    or until the camera has drawn back.
    """
    states = table.states[: table.used[0]]
    for state in states:
        if state.held_by == camera and _gap_m(state.mean, state.size, eye) > _RELEASE_M:
            state.held_by = -1
    for index, body in enumerate(bodies):
        if rows[index] < 0:
            continue
        state = states[rows[index]]
        is_cut = frustums[index].is_cut
        is_leaving = is_cut[1] != is_cut[3]
        if state.is_confirmed and is_cut[0] and not is_leaving and _gap_m(body.position, body.size, eye) < _TOO_NEAR_M:
            state.held_by = camera
        elif state.held_by == camera:
            state.held_by = -1


@compiled_helper
def _gap_m(position: Floats, size: Floats, eye: Floats) -> float:
    return norm(position[0] - eye[0], position[1] - eye[1]) - min(size[0], size[1]) / 2


@compiled_helper
def _is_seen_through(state: Any, time: float, ranges: RangeImage) -> bool:
    """Whether a scan has seen past most of some places inside an object."""
    x, y = expected_place(state, time)
    cos = math.cos(state.heading)
    sin = math.sin(state.heading)
    probes = np.empty((len(_PROBES), 3), np.float32)
    for probe in range(len(_PROBES)):
        along = _PROBES[probe, 0] * state.size[0]
        across = _PROBES[probe, 1] * state.size[1]
        probes[probe, 0] = x + along * cos - across * sin
        probes[probe, 1] = y + along * sin + across * cos
        probes[probe, 2] = state.z + _PROBES[probe, 2] * state.size[2]
    free = 0
    for past in clearance(ranges, probes, False):
        free += past > COVER_M
    return 2 * free > len(_PROBES)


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
    if norm(vx, vy) > _HEADING_SPEED:
        course = math.atan2(vy, vx)
        is_round = length_of(state.size) < 1.5 * min(state.size[0], state.size[1]) and length_of(state.size) < 1
        quarters = math.floor((course - heading) / (math.pi / 2) + 0.5)
        heading = course if is_round or not is_measured(state) else heading + quarters * math.pi / 2
        if quarters % 2 and is_measured(state):
            line[7] = state.size[1]
            line[8] = state.size[0]
    line[10] = (heading + math.pi) % (2 * math.pi) - math.pi
    hidden = (state.mean[2] - vx) ** 2 + (state.mean[3] - vy) ** 2
    line[11] = math.sqrt(max(p[2, 2], p[3, 3]) + acceleration(state) * seconds + hidden)
    # Much of a measurement's error is the same in the next frame, so the filter alone would claim too much.
    for i in range(3):
        for j in range(3):
            line[13 + 3 * i + j] = state.noise[i, j] * (2 if i == j == 2 else 1)
            if i < 2 and j < 2:
                line[13 + 3 * i + j] += p[i, j] + seconds * (p[i, 2 + j] + p[2 + i, j]) + seconds**2 * p[2 + i, 2 + j]
