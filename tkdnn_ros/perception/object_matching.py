"""Says which object each body of a frame shows, which objects are one, and which id each has."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled_helper
from tkdnn_ros.perception.object_state import (
    COVER_M,
    FIRST_SPEED,
    GATE,
    LEAST_MEASUREMENTS,
    MEASURED_S,
    RECENT_S,
    WALKING_SPEED,
    FrameTiming,
    ObjectTable,
    expected_place,
    length_of,
    misfit,
    time_of,
)
from tkdnn_ros.perception.objects import Floats, Indices, Records

_MOST_DOUBT_M = 4.0
_OTHER_CLASS_COST = 4.0
_CLEARLY_BETTER = 4.0  # between two costs
_LEAST_UNKNOWN_S = 0.15  # for which an object without a box is seen before it is listed
_ABSURD = 1e8  # more than any position on Earth, and small enough for the arithmetic


@compiled_helper
def is_usable(body: Any) -> bool:
    """Whether a body has a place and a size that can be reckoned with, and is not that of another box again."""
    total = 0.0
    for axis in range(3):
        total += abs(body.position[axis]) + abs(body.size[axis]) + abs(body.covariance[axis, axis])
    return total < _ABSURD and body.same_as < 0


@compiled_helper
def is_seen_elsewhere(seen_at: Floats, row: int, camera: int, time: float) -> bool:
    """Whether another camera has just shown an object."""
    is_seen = False
    for other in range(seen_at.shape[1]):
        is_seen |= other != camera and seen_at[row, other] > time - RECENT_S
    return is_seen


@compiled_helper
def rows_of_tracks(table: ObjectTable, camera: int, track_ids: NDArray[np.int64]) -> Indices:
    """The row of the object to which each of a camera's tracks is tied, or -1."""
    tracks = table.tracks
    rows = np.full(len(track_ids), -1, np.int32)
    for row in range(table.used[0]):
        track_id = tracks[row, camera]
        for index in range(len(track_ids) if track_id >= 0 else 0):
            rows[index] = row if track_ids[index] == track_id else rows[index]
    return rows


@compiled_helper
def rows_nearby(table: ObjectTable, bodies: Records, frame: FrameTiming) -> Indices:
    """The listed objects that are in reach of the rectangle around a frame's bodies. No other needs a closer look."""
    left = bottom = np.inf
    right = top = -np.inf
    for body in bodies:
        if is_usable(body):
            reach = length_of(body.size) + _doubt_m(body.covariance[0, 0] + body.covariance[1, 1])
            left = min(left, body.position[0] - reach)
            right = max(right, body.position[0] + reach)
            bottom = min(bottom, body.position[1] - reach)
            top = max(top, body.position[1] + reach)
    rows = np.empty(table.used[0], np.int32)
    count = 0
    for row, state in enumerate(table.states[: len(rows)]):
        x, y = expected_place(state, frame.time)
        outside = max(left - x, x - right, bottom - y, y - top)
        reach = length_of(state.size) + _doubt_m(state.noise[0, 0] + state.noise[1, 1]) + _stray_m(state, frame.time)
        rows[count] = row
        count += state.listed_until >= frame.time and outside < reach
    return rows[:count]


@compiled_helper
def _doubt_m(variance: float) -> float:
    return min(2.5 * math.sqrt(variance), _MOST_DOUBT_M)


@compiled_helper
def _stray_m(state: Any, time: float) -> float:
    """How far an object may have got from its expected place, however vague its filter has grown."""
    speed = WALKING_SPEED if state.measurements >= LEAST_MEASUREMENTS else FIRST_SPEED * max(length_of(state.size), 1.0)
    return speed * abs(time - state.time)


@compiled_helper
def match(
    table: ObjectTable, bodies: Records, nearby: Indices, frame: FrameTiming, is_identified: NDArray[np.bool_]
) -> tuple[Indices, Indices]:
    """For each body, the row of the object at its place, or else that of its track's object elsewhere. -1 is none.

    Tracks come first, then other boxes, and last the bodies with none. `is_identified` says for each body whether
    appearance gives its track's id.
    """
    states = table.states
    track_ids = np.empty(len(bodies), np.int64)
    for index in range(len(bodies)):
        track_ids[index] = bodies[index].track_id
    tied = rows_of_tracks(table, frame.camera, track_ids)
    rows = np.full(len(bodies), -1, np.int32)
    is_taken = np.zeros(table.used[0], np.bool_)
    for index, body in enumerate(bodies):
        row = tied[index]
        if row < 0 or not is_usable(body):
            continue
        time = time_of(body, frame)
        distance, vagueness = misfit(states[row], body, time)
        if distance < GATE and not (
            is_identified[index] and _suits_another(states, nearby, body, time, distance + vagueness)
        ):
            rows[index] = row
            is_taken[row] = True
    elsewhere = np.full(len(bodies), -1, np.int32)
    for has_box in (True, False):
        _pair_up(table, bodies, nearby, frame, is_identified, tied, rows, is_taken, has_box)
        for index, row in enumerate(tied):
            if rows[index] < 0 <= row and not is_taken[row] and is_usable(bodies[index]):
                elsewhere[index] = row
                is_taken[row] = True
    return rows, elsewhere


@compiled_helper
def _suits_another(states: Records, nearby: Indices, body: Any, time: float, cost: float) -> bool:
    """Whether a body clearly shows another object than its track's, as when appearance has just corrected its id."""
    suits = False
    for row in nearby:
        state = states[row]
        suits |= state.class_id == body.class_id and _cost_of_joining(state, body, time) < cost - _CLEARLY_BETTER
    return suits


@compiled_helper
def _pair_up(
    table: ObjectTable,
    bodies: Records,
    nearby: Indices,
    frame: FrameTiming,
    is_identified: NDArray[np.bool_],
    tied: Indices,
    rows: Indices,
    is_taken: NDArray[np.bool_],
    has_box: bool,
) -> None:
    """Gives each object that is not taken the best of the open bodies that prefer it, until none is left."""
    states = table.states
    tracks = table.tracks
    is_open = np.empty(len(bodies), np.bool_)
    for index, body in enumerate(bodies):
        is_open[index] = rows[index] < 0 and (body.class_id >= 0) == has_box and is_usable(body)
    is_done = False
    while not is_done:
        is_done = True
        lowest = np.full(len(nearby), np.inf)
        suitor = np.full(len(nearby), -1, np.int32)
        for index, body in enumerate(bodies):
            if not is_open[index]:
                continue
            best = -1
            best_cost = np.inf
            for number, row in enumerate(nearby):
                state = states[row]
                # A track that is out of place may have the range of something nameless before it.
                if is_taken[row] or (tied[index] >= 0 and state.class_id < 0):
                    continue
                # A stranger may stand where a known person was lost.
                if is_identified[index] and body.track_id < 0 <= tracks[row, frame.camera]:
                    continue
                cost = _cost_of_joining(state, body, time_of(body, frame))
                if cost < best_cost:
                    best = number
                    best_cost = cost
            is_open[index] = best >= 0
            if best >= 0 and best_cost < lowest[best]:
                lowest[best] = best_cost
                suitor[best] = index
        for number, row in enumerate(nearby):
            if suitor[number] >= 0:
                rows[suitor[number]] = row
                is_open[suitor[number]] = False
                is_taken[row] = True
                is_done = False


@compiled_helper
def _cost_of_joining(state: Any, body: Any, time: float) -> float:
    """What speaks against a body's showing an object to which no track ties it. Infinity rules it out."""
    x, y = expected_place(state, time)
    apart = math.sqrt((body.position[0] - x) ** 2 + (body.position[1] - y) ** 2)
    ours = length_of(state.size)
    theirs = length_of(body.size)
    doubt = body.covariance[0, 0] + body.covariance[1, 1] + state.noise[0, 0] + state.noise[1, 1]
    if apart > max(ours, theirs) / 2 + _doubt_m(doubt) + _stray_m(state, time):
        return np.inf
    if body.class_id < 0 and max(ours, theirs) > 2 * min(ours, theirs) + 1:
        return np.inf
    if abs(body.position[2] - state.z) > (body.size[2] + state.size[2]) / 2 + 2.5 * math.sqrt(body.covariance[2, 2]):
        return np.inf
    distance, vagueness = misfit(state, body, time)
    if body.class_id == state.class_id:
        return distance + vagueness if distance < GATE else np.inf
    if state.class_id < 0:  # a box names what the sensor has shown, of which it may have seen one side only
        is_inside = _covers(body.position[0], body.position[1], body.size, body.heading, x, y)
        is_alike = ours < 1.5 * theirs + COVER_M and state.size[2] < 1.5 * body.size[2] + COVER_M
        return min(distance, GATE) + vagueness + _OTHER_CLASS_COST if is_inside and is_alike else np.inf
    if body.class_id < 0:
        is_alike = abs(ours - theirs) < max(ours, theirs) / 3 + COVER_M
    else:
        is_alike = max(body.size[2], state.size[2]) < 1.5 * min(body.size[2], state.size[2])
        is_alike &= apart < max(ours, theirs) / 2
    return distance + vagueness + _OTHER_CLASS_COST if is_alike and distance < GATE else np.inf


@compiled_helper
def _covers(x: float, y: float, size: Floats, heading: float, other_x: float, other_y: float) -> bool:
    """Whether a place lies on a footprint, or just beside it."""
    dx = other_x - x
    dy = other_y - y
    if abs(dx) + abs(dy) > size[0] + size[1] + 3 * COVER_M:
        return False
    along = dx * math.cos(heading) + dy * math.sin(heading)
    across = dy * math.cos(heading) - dx * math.sin(heading)
    return abs(along) < size[0] / 2 + COVER_M and abs(across) < size[1] / 2 + COVER_M


@compiled_helper
def is_explained(states: Records, body: Any, time: float) -> bool:
    """Whether a body without a box is a part of an object that has one, or of a much larger one."""
    # A scrap beside a body is a part that its footprint has missed, such as a knee.
    length = length_of(body.size)
    reach = max(1 - length / (3 * COVER_M), 0.0) * COVER_M
    is_part = False
    for state in states:
        has_box = state.class_id >= 0
        if state.listed_until >= time and (has_box or length_of(state.size) > 2 * length):
            x, y = expected_place(state, time)
            dx = x - body.position[0]
            dy = y - body.position[1]
            share = min(reach * has_box / (math.sqrt(dx * dx + dy * dy) + 1e-9), 1.0)
            is_part |= _covers(
                x, y, state.size, state.heading, body.position[0] + share * dx, body.position[1] + share * dy
            )
    return is_part


@compiled_helper
def drop_pieces(states: Records, nearby: Indices, bodies: Records, rows: Indices, frame: FrameTiming) -> None:
    """Ends each nameless object that a frame lacks, and that lies on one of its bodies. It was a piece of that."""
    for row in nearby:
        state = states[row]
        if state.class_id >= 0 or state.last_seen >= frame.time or state.camera != frame.camera:
            continue
        has_stood = not state.is_moving and frame.time - state.first_seen >= MEASURED_S
        for index, body in enumerate(bodies):
            # What has long stood still is rather hidden by a passer-by.
            if rows[index] < 0 or body.same_as >= 0 or (has_stood and states[rows[index]].is_moving):
                continue
            if _covers(body.position[0], body.position[1], body.size, body.heading, state.mean[0], state.mean[1]):
                state.listed_until = state.kept_until = -np.inf


@compiled_helper
def merge_twins(table: ObjectTable, nearby: Indices, rows: Indices, frame: FrameTiming) -> None:
    """Joins each object of this frame with one that only other cameras see at its place. The older stays."""
    states = table.states
    seen_at = table.seen_at
    long_ago = frame.time - 3 * RECENT_S
    for other in nearby:
        theirs = states[other]
        is_seen = theirs.last_seen >= frame.time - RECENT_S and theirs.listed_until >= frame.time
        if not is_seen or seen_at[other, frame.camera] >= long_ago:
            continue
        for row in rows:
            if row < 0 or not _is_twin(states[row], theirs):
                continue
            is_seen_as_two = False
            for camera in range(seen_at.shape[1]):
                is_seen_as_two |= min(seen_at[row, camera], seen_at[other, camera]) >= long_ago
            if not is_seen_as_two:
                ours = states[row]
                keeps_ours = ours.id >= 0 > theirs.id or (row < other and (ours.id >= 0 or theirs.id < 0))
                kept = row if keeps_ours else other
                _merge(table, kept, row + other - kept)
                for index in range(len(rows)):
                    rows[index] = kept if rows[index] == row else rows[index]
                break


@compiled_helper
def _is_twin(ours: Any, theirs: Any) -> bool:
    """Whether two objects are at one place, and about as tall."""
    x, y = expected_place(theirs, ours.time)
    doubt = ours.covariance[0, 0] + ours.covariance[1, 1] + theirs.covariance[0, 0] + theirs.covariance[1, 1]
    reach = max(length_of(ours.size), length_of(theirs.size)) / 3 + math.sqrt(doubt)
    is_near = (x - ours.mean[0]) ** 2 + (y - ours.mean[1]) ** 2 <= reach**2
    return is_near and max(ours.size[2], theirs.size[2]) < 1.5 * min(ours.size[2], theirs.size[2])


@compiled_helper
def _merge(table: ObjectTable, row: int, twin_row: int) -> None:
    tracks = table.tracks
    seen_at = table.seen_at
    for camera in range(tracks.shape[1]):
        if seen_at[twin_row, camera] > seen_at[row, camera]:
            seen_at[row, camera] = seen_at[twin_row, camera]
            tracks[row, camera] = tracks[twin_row, camera]
        tracks[twin_row, camera] = -1
    state = table.states[row]
    twin = table.states[twin_row]
    if twin.class_id >= 0 and not state.is_confirmed:
        state.class_id = twin.class_id
        state.is_confirmed = twin.is_confirmed
    state.named_until = max(state.named_until, twin.named_until)
    state.listed_until = max(state.listed_until, twin.listed_until)
    state.kept_until = max(state.kept_until, twin.kept_until)
    twin.listed_until = twin.kept_until = -np.inf


@compiled_helper
def tie(table: ObjectTable, row: int, track_id: int, frame: FrameTiming, is_identified: bool) -> None:
    """Ties a track to an object, in place of the one that it had in this camera."""
    tracks = table.tracks
    had_another = tracks[row, frame.camera] >= 0
    for other in range(table.used[0]):
        if tracks[other, frame.camera] == track_id:
            tracks[other, frame.camera] = -1
    tracks[row, frame.camera] = track_id
    if is_identified and had_another and not _is_vouched_for(table, row, frame.time):
        table.states[row].id = -1  # place alone hands no id from one person to the next


@compiled_helper
def give_ids(
    table: ObjectTable, bodies: Records, rows: Indices, frame: FrameTiming, is_identified: NDArray[np.bool_]
) -> None:
    """Lists the objects that have earned an id. One that cannot have its track's is marked with `needs_id`."""
    states = table.states
    newest_before = newest = table.newest_tracks[frame.camera]
    for index, body in enumerate(bodies):
        if rows[index] < 0:
            continue
        state = states[rows[index]]
        track_id = body.track_id
        newest = max(newest, track_id)
        if is_identified[index] and track_id >= 0:
            # The lower id is the older one.
            if state.id < 0 or (track_id < state.id and not _is_vouched_for(table, rows[index], frame.time)):
                _take_id(table, rows[index], track_id, frame.time)
        elif state.id < 0 and track_id > newest_before:  # an id is never used again
            state.id = track_id
        elif state.id < 0:
            is_steady = state.measurements >= LEAST_MEASUREMENTS and frame.time - state.first_seen > _LEAST_UNKNOWN_S
            state.needs_id |= track_id >= 0 or (state.class_id < 0 and is_steady)
    table.newest_tracks[frame.camera] = newest


@compiled_helper
def _is_vouched_for(table: ObjectTable, row: int, time: float) -> bool:
    """Whether a camera has just shown an object under a track that has the object's id."""
    is_vouched = False
    for camera in range(table.tracks.shape[1]):
        is_vouched |= table.tracks[row, camera] == table.states[row].id and table.seen_at[row, camera] > time - RECENT_S
    return is_vouched


@compiled_helper
def _take_id(table: ObjectTable, row: int, track_id: int, time: float) -> None:
    """Gives an object the id that appearance has given its track, unless a look-alike in another camera has that."""
    state = table.states[row]
    for other, holder in enumerate(table.states[: table.used[0]]):
        if holder.id != track_id:
            continue
        if _is_vouched_for(table, other, time):
            state.needs_id = state.id < 0
            return
        holder.id = -1  # it stays listed only if it is in view
        holder.needs_id = holder.last_seen >= max(table.frame_times[holder.camera], time - RECENT_S)
    state.id = track_id
    state.needs_id = False
