"""What is known of one object: a Kalman filter of its place and velocity, its shape, and whether it moves.

Times are seconds from any start. A body without a box has a negative class, and so has an object that no box names.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper, norm
from tkdnn_ros.perception.motion import LEAST_EVIDENCE
from tkdnn_ros.perception.objects import Floats, Records

STATE = np.dtype(
    [
        ("serial", "i8"),  # rises from one to the next, and is never published
        ("id", "i8"),  # -1 until it is listed
        ("class_id", "i4"),  # of its boxes, for as long as they come
        ("measurements", "i4"),
        ("misses", "i4"),  # how often in a row its track was elsewhere
        ("camera", "i4"),  # that saw it last
        ("held_by", "i4"),  # the camera to which it has come too near to be boxed, or -1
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
        ("noise", "f8", (3, 3)),  # the covariance of its last measurement
        ("way", "f8", 2),  # that it has come lately
        ("from_end", "f8", 2),  # to its centre from the end that is in view, while the border cuts it; or NaN
        ("z", "f8"),
        ("size", "f8", 3),
        ("heading", "f8"),
        ("is_confirmed", "?"),  # a confirmed track has named it
        ("is_moving", "?"),
        ("is_vacated", "?"),  # its sensor has seen through the place where it should be
        ("stands_free", "?"),  # at its last measurement
        ("needs_id", "?"),
    ],
    align=True,
)

GATE = 13.8  # 99.9% of squared Mahalanobis distances in two dimensions
FIRST_SPEED = 2.5  # for each metre of a new object's length: the standard deviation of its velocity
WALKING_SPEED = 1.5  # at which an object that is not seen may have set off
RECENT_S = 0.3
MEASURED_S = 1.0
COVER_M = 0.2
LEAST_MEASUREMENTS = 3  # before an object gets a velocity, and before one without a box is listed

_VIEW_SPREAD = 0.12  # of a body's length: how far apart the centres lie that two views of it give
_ACCELERATION = 0.15  # for each metre of its length: how much its velocity's variance grows in a second
_LEAST_ACCELERATION = 0.3
_RUNNING_SPEED = 5.0
_SWAY_M = 0.045  # by which limbs and thin parts move a measured centre to and fro
_END_NOISE_M = 0.2
_PIECE_NOISE_M = 0.1
_HIDDEN_DISTRUST = 100.0  # for the place of a box whose body is hidden from the sensor
_UNKNOWN_SHRINKING = 0.05
_SURE_SCORE = 0.5
_SMOOTHING = 0.3
_SAME_HEADING = math.radians(20)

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


class Lifetimes(NamedTuple):
    """For how many seconds one camera's measurements count."""

    unconfirmed_s: float
    listed_s: float
    track_s: float


class FrameTiming(NamedTuple):
    """Whose frame brings some bodies, and when."""

    camera: int
    time: float
    scan_time: float
    """That of the bodies which a sensor has measured."""
    lifetimes: Lifetimes


class ObjectTable(NamedTuple):
    """All objects, oldest first."""

    states: Records
    tracks: NDArray[np.int64]
    """For each object and camera: the track that is tied to it, or -1."""
    seen_at: Floats
    """For each object and camera: when that last showed it."""
    used: NDArray[np.int64]
    """One number: how many rows hold an object."""
    started: NDArray[np.int64]
    """One number: how many objects there have been."""
    newest_tracks: NDArray[np.int64]
    frame_times: Floats
    """For each camera: its highest track id so far, and the time of its last frame."""


@compiled_helper
def time_of(body: Any, frame: FrameTiming) -> float:
    """When a body was at its place."""
    return frame.scan_time if body.is_measured else frame.time


@compiled_helper
def is_measured(state: Any) -> bool:
    """Whether a sensor has shown it lately, so that one camera alone can add little."""
    return state.last_seen - state.measured_at < MEASURED_S


@compiled_helper
def length_of(size: Floats) -> float:
    """The longer side of a footprint."""
    return max(size[0], size[1])


@compiled_helper
def expected_place(state: Any, time: float) -> tuple[float, float]:
    """Where an object is at a time. One that has not been shown to move stays put once it is out of sight."""
    seconds = time - state.time
    if not state.is_moving and seconds > RECENT_S:
        seconds = 0.0
    return state.mean[0] + seconds * state.mean[2], state.mean[1] + seconds * state.mean[3]


@compiled_helper
def misfit(state: Any, body: Any, time: float) -> tuple[float, float]:
    """The squared Mahalanobis distance of a body from an object, and the log of the determinant that it is under."""
    seconds = time - state.time
    x, y = expected_place(state, time)
    behind = 0.0
    if body.is_measured and not body.is_partial:  # their near sides are compared
        behind = _reach(state.size, state.heading, body.sight) - _reach(body.size, body.heading, body.sight)
    dx = body.position[0] + behind * math.cos(body.sight) - x
    dy = body.position[1] + behind * math.sin(body.sight) - y
    xx, xy, yy = _spread(state, seconds, max(length_of(state.size), length_of(body.size)))
    xx += body.covariance[0, 0]
    xy += body.covariance[0, 1]
    yy += body.covariance[1, 1]
    determinant = xx * yy - xy * xy
    return (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant, math.log(determinant)


@compiled_helper
def near_side(state: Any, time: float, eye: Floats) -> tuple[float, float]:
    """How far from a sensor an object should begin at a time, and the standard deviation of that."""
    x, y = expected_place(state, time)
    dx = x - eye[0]
    dy = y - eye[1]
    squared = dx * dx + dy * dy
    cos = math.cos(state.heading)
    sin = math.sin(state.heading)
    reach = (abs(dx * cos + dy * sin) * state.size[0] + abs(dy * cos - dx * sin) * state.size[1]) / 2
    xx, xy, yy = _spread(state, time - state.time, length_of(state.size))
    variance = (xx * dx * dx + 2 * xy * dx * dy + yy * dy * dy) / squared + _SWAY_M**2
    variance += (WALKING_SPEED * (state.time - state.measured_at)) ** 2  # boxes alone say little of its range
    return (squared - reach) / math.sqrt(squared), math.sqrt(variance)


@compiled_helper
def _spread(state: Any, seconds: float, length: float) -> tuple[float, float, float]:
    """The xx, xy and yy of the covariance of the place where a view of an object will show it after some seconds."""
    p = state.covariance
    added = (_VIEW_SPREAD * max(length, 0.4)) ** 2 + acceleration(state) * abs(seconds) ** 3 / 3
    xx = p[0, 0] + 2 * seconds * p[0, 2] + seconds**2 * p[2, 2]
    yy = p[1, 1] + 2 * seconds * p[1, 3] + seconds**2 * p[3, 3]
    xy = p[0, 1] + seconds * (p[0, 3] + p[2, 1]) + seconds**2 * p[2, 3]
    return xx + added, xy, yy + added


@compiled_helper
def acceleration(state: Any) -> float:
    """How much the variance of an object's velocity grows in a second."""
    # One camera's errors last for seconds, so its objects are held to a smoother course.
    return max(_ACCELERATION * length_of(state.size), _LEAST_ACCELERATION * (1.0 if is_measured(state) else 0.5))


@compiled_helper
def start(state: Any, body: Any, time: float, serial: int) -> None:
    """Makes a state a new object at a body's place."""
    state.serial = serial
    state.id = -1
    state.class_id = -1
    state.held_by = -1
    state.measurements = 0
    state.first_seen = time
    state.last_seen = state.measured_at = state.named_until = state.listed_until = state.kept_until = -np.inf
    state.is_confirmed = state.needs_id = False
    seat(state, body, time, True)


@compiled_helper
def seat(state: Any, body: Any, time: float, forgets_velocity: bool) -> None:
    """Puts an object where its body is. Such a jump says nothing of its velocity."""
    for i in range(2):
        state.mean[i] = body.position[i]
        for j in range(2):
            state.covariance[i, j] = body.covariance[i, j]
            state.covariance[i, 2 + j] = state.covariance[2 + i, j] = 0
            if forgets_velocity:
                state.mean[2 + i] = state.way[i] = 0
                state.covariance[2 + i, 2 + j] = (FIRST_SPEED * max(length_of(body.size), 1.0)) ** 2 * (i == j)
    if forgets_velocity:
        state.is_moving = False
        state.suspected_since = np.inf
        state.measurements = 0
    state.time = time
    state.z = body.position[2]
    state.heading = body.heading
    for axis in range(3):
        state.size[axis] = body.size[axis]


@compiled_helper
def unsettle(state: Any, body: Any, time: float) -> None:
    """Lets an object learn its velocity anew if it could have run to a body that it has not kept up with."""
    x, y = expected_place(state, time)
    speed = norm(body.position[0] - x, body.position[1] - y) / abs(time - state.time)
    for i in range(2, 4 if body.is_measured and speed < _RUNNING_SPEED else 0):
        state.covariance[i, i] += speed**2


@compiled_helper
def correct(state: Any, body: Any, time: float) -> None:
    """The Kalman filter's step. A body from before the filter's time is compared with where the object was then."""
    if time == state.measured_at and body.is_measured:
        return  # a slow sensor's scan serves several frames
    if time > state.time:
        _predict(state, time)
    # Where the border cuts a long body, its centre is a guess, and only its other end tells how it moves.
    is_long = body.is_measured and length_of(body.size) > 2
    has_end = is_long and body.is_partial and not math.isnan(state.from_end[0])
    is_reshaped = _has_turned(state, body) or body.is_partial == math.isnan(state.from_end[0])
    shows_new_side = body.class_id < 0 and body.size[0] * body.size[1] > 2 * state.size[0] * state.size[1] + COVER_M**2
    # A better range is no motion, and without a sensor, a box that is cut seems to move with the robot.
    learns_velocity = body.is_measured == is_measured(state) and (body.is_measured or not body.is_partial)
    learns_velocity &= not shows_new_side and (has_end or not (is_long and is_reshaped))
    if body.class_id < 0 and abs(length_of(body.size) - length_of(state.size)) > 0.4 * length_of(state.size) + COVER_M:
        state.way[0] = state.way[1] = 0  # a piece of a hedge or a kerb changes its shape as it seems to slide
        state.is_moving = False
    x, y = _reshape(state, body)
    for i in range(2 if has_end else 0):
        state.mean[i] += body.position[i] - body.samples[0, i] - state.from_end[i]
    lag = state.time - time
    dx = x - (state.mean[0] - lag * state.mean[2])
    dy = y - (state.mean[1] - lag * state.mean[3])
    trusted = 1.0
    added = _SWAY_M**2
    if has_end:
        trusted = 0.0
        added = _END_NOISE_M**2
    elif body.is_partial and is_measured(state) and not body.is_measured:
        trusted = _HIDDEN_DISTRUST
    elif body.class_id < 0 and not body.stands_free:  # it may be a piece, such as a sliver at the image's border
        added = (max(length_of(state.size) - length_of(body.size), 0.0) + _PIECE_NOISE_M) ** 2
        dx, dy = _past_the_sides(state, body, dx, dy)
    noise = body.covariance
    _learn(
        state,
        dx,
        dy,
        (trusted * noise[0, 0] + added, trusted * noise[0, 1], trusted * noise[1, 1] + added),
        lag,
        learns_velocity,
    )
    state.is_moving &= is_measured(state) or not body.is_measured or _significance(state) > GATE


@compiled_helper
def _predict(state: Any, time: float) -> None:
    seconds = time - state.time
    state.mean[0], state.mean[1] = expected_place(state, time)
    state.time = time
    fading = math.exp(-seconds / _WAY_FADES_S)
    travelled_s = seconds if seconds < RECENT_S and state.measurements >= LEAST_MEASUREMENTS else 0.0
    if state.measurements == LEAST_MEASUREMENTS:  # its first velocity also tells the way until now
        travelled_s *= LEAST_MEASUREMENTS
    p = state.covariance
    for i in range(2):
        state.way[i] = state.way[i] * fading + state.mean[2 + i] * travelled_s
        for j in range(4):
            p[i, j] += seconds * p[2 + i, j]
    for i in range(4):
        for j in range(2):
            p[i, j] += seconds * p[i, 2 + j]
    growth = acceleration(state) * seconds
    for i in range(2):
        p[i, i] += growth * seconds**2 / 3
        p[i, 2 + i] += growth * seconds / 2
        p[2 + i, i] += growth * seconds / 2
        p[2 + i, 2 + i] += growth


@compiled_helper
def _reshape(state: Any, body: Any) -> tuple[float, float]:
    """Corrects an object's shape, and returns the centre that a body gives it.

    A footprint that grows or shrinks behind a measured near side has not moved.
    """
    if body.is_partial or not body.is_measured:
        _correct_shape(state, body)
        return body.position[0], body.position[1]
    before = _reach(state.size, state.heading, body.sight)
    _correct_shape(state, body)
    after = _reach(state.size, state.heading, body.sight)
    behind = after - _reach(body.size, body.heading, body.sight)
    cos = math.cos(body.sight)
    sin = math.sin(body.sight)
    state.mean[0] += (after - before) * cos
    state.mean[1] += (after - before) * sin
    return body.position[0] + behind * cos, body.position[1] + behind * sin


@compiled_helper
def _past_the_sides(state: Any, piece: Any, dx: float, dy: float) -> tuple[float, float]:
    """What is left of a piece's offset from its object, as it may lie anywhere between that one's two sides."""
    across = piece.sight + math.pi / 2
    slack = max(_reach(state.size, state.heading, across) - _reach(piece.size, piece.heading, across), 0.0)
    aside = min(max(dx * math.cos(across) + dy * math.sin(across), -slack), slack)
    return dx - aside * math.cos(across), dy - aside * math.sin(across)


@compiled_helper
def _learn(
    state: Any, dx: float, dy: float, noise: tuple[float, float, float], lag: float, learns_velocity: bool
) -> None:
    """Takes in the error of an object's place `lag` seconds ago, which has the xx, xy and yy of a covariance."""
    p = state.covariance
    with_x = (p[0, 0] - lag * p[0, 2], p[1, 0] - lag * p[1, 2], p[2, 0] - lag * p[2, 2], p[3, 0] - lag * p[3, 2])
    with_y = (p[0, 1] - lag * p[0, 3], p[1, 1] - lag * p[1, 3], p[2, 1] - lag * p[2, 3], p[3, 1] - lag * p[3, 3])
    xx = with_x[0] - lag * with_x[2] + noise[0]
    xy = with_y[0] - lag * with_y[2] + noise[1]
    yy = with_y[1] - lag * with_y[3] + noise[2]
    determinant = xx * yy - xy * xy
    for i in range(4):
        gain_x = (with_x[i] * yy - with_y[i] * xy) / determinant
        gain_y = (with_y[i] * xx - with_x[i] * xy) / determinant
        if i < 2 or learns_velocity:
            state.mean[i] += gain_x * dx + gain_y * dy
        for j in range(4):
            if i < 2 or j < 2 or learns_velocity:
                p[i, j] -= gain_x * with_x[j] + gain_y * with_y[j]


@compiled_helper
def _reach(size: Floats, heading: float, direction: float) -> float:
    """How far a footprint with round corners reaches from its centre in a direction."""
    along = math.cos(heading - direction) ** 2
    return math.sqrt(size[0] ** 2 * along + size[1] ** 2 * (1 - along)) / 2


@compiled_helper
def _turn(state: Any, body: Any) -> float:
    return (body.heading - state.heading + math.pi / 2) % math.pi - math.pi / 2


@compiled_helper
def _has_turned(state: Any, body: Any) -> bool:
    return abs(_turn(state, body)) > _SAME_HEADING


@compiled_helper
def _correct_shape(state: Any, body: Any) -> None:
    if (is_measured(state) and not body.is_measured) or body.class_id < 0 <= state.class_id:
        return
    turn = _turn(state, body)
    is_new = body.is_measured and (_has_turned(state, body) or not is_measured(state))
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
def note_measurement(state: Any, body: Any, frame: FrameTiming) -> None:
    """Counts a body for its object, which takes its class and lives on."""
    time = frame.time
    unconfirmed_s, listed_s, track_s = frame.lifetimes
    state.measurements += 1
    # A box that came for a moment only is often of nothing, and so is one that fades before it has been seen for long.
    age_s = time - state.first_seen
    if body.score < _SURE_SCORE or age_s < RECENT_S:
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
        state.camera = frame.camera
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


@compiled_helper
def _significance(state: Any) -> float:
    """The squared Mahalanobis length of an object's velocity."""
    p = state.covariance
    vx = state.mean[2]
    vy = state.mean[3]
    return (p[3, 3] * vx * vx - 2 * p[2, 3] * vx * vy + p[2, 2] * vy * vy) / (p[2, 2] * p[3, 3] - p[2, 3] ** 2)


@compiled_helper
def judge_motion_by_speed(state: Any, body: Any, robot_speed: float) -> None:
    """Says whether an object moves that one camera alone shows."""
    least = min(max(_DEAD_BAND_PER_M * length_of(state.size), _LEAST_DEAD_BAND), _MOST_DEAD_BAND)
    easing = 0.7 if state.is_moving else 1.0
    is_fast = norm(state.mean[2], state.mean[3]) > easing * (least + _DEAD_BAND_SHARE * robot_speed)
    is_sure = _significance(state) > easing**2 * _SIGNIFICANCE and (state.is_moving or not body.is_partial)
    state.is_moving = state.measurements >= LEAST_MEASUREMENTS and is_fast and is_sure


@compiled_helper
def seems_to_move(state: Any) -> bool:
    """Whether a measured object's velocity is worth a look at the scans. If not, it stands still."""
    if state.measurements >= LEAST_MEASUREMENTS and norm(state.mean[2], state.mean[3]) > _LEAST_SPEED:
        return True
    state.is_moving = False
    state.suspected_since = np.inf
    return False


@compiled_helper
def judge_motion_by_scans(state: Any, evidence: float, eye: Floats) -> None:
    """Takes the share of an object's readings that show motion, or NaN where no scan tells."""
    way = norm(state.way[0], state.way[1])
    goes_on = state.way[0] * state.mean[2] + state.way[1] * state.mean[3] > _LEAST_SPEED * way
    if evidence <= LEAST_EVIDENCE:
        state.suspected_since = np.inf
    elif evidence > LEAST_EVIDENCE:
        state.suspected_since = min(state.suspected_since, state.time)
    if state.is_moving:
        state.is_moving = not evidence <= LEAST_EVIDENCE / 2 or (goes_on and way > _LEAST_WAY_M)
    elif evidence > LEAST_EVIDENCE:
        # Thin parts come and go between scans, so weak evidence must last.
        is_sure = evidence > 3 * LEAST_EVIDENCE or state.time - state.suspected_since > _LASTING_S
        state.is_moving = is_sure and (
            state.class_id >= 0 or (state.stands_free and goes_on and way > _LEAST_WAY_M / 2)
        )
    else:  # far off, the scans are too coarse, and a slow body shows its motion only by the way that it has come
        distance = norm(state.mean[0] - eye[0], state.mean[1] - eye[1])
        is_steady = norm(state.mean[2], state.mean[3]) * _WAY_FADES_S < 2 * way
        has_come_far = goes_on and is_steady and way > max(1.5 * _LEAST_WAY_M, 0.5 * length_of(state.size))
        state.is_moving = state.class_id >= 0 and has_come_far and distance > _FAR_M and way < _COARSE * distance
