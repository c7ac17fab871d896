"""Pairs tracks with boxes by their motion: what each pair is worth, and the assignment with the greatest total."""

import math

import numpy as np

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.track_filter import (
    HEIGHT,
    HORIZON_S,
    NOISE,
    UNCONFIRMED,
    WIDTH,
    Floats,
    Indices,
    Record,
    Records,
    X,
    Y,
    area,
    box_variance,
    clip,
    first_from,
    iou,
)

# Worths and costs are in the manner of log likelihoods, and were fitted to `benchmarks/tracking.py`.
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
_CANDIDATES = 8
"""How many boxes each track may choose from, which keeps a crowd cheap."""
_VOTE_CANDIDATES = 3
_DUPLICATE_IOU = 0.55


@compiled_helper
def candidates(
    tracks: Records, boxes: Records, from_left: Indices, border: Floats, is_vote: bool
) -> tuple[Indices, Floats]:
    """Each track's nearest few boxes, or -1, and the worth of each pair."""
    width = _VOTE_CANDIDATES if is_vote else _CANDIDATES
    choices = np.full((len(tracks), width), -1)
    worths = np.zeros((len(tracks), width))
    distances = np.empty(width)
    visible = np.empty(4)
    for index in range(len(tracks)):
        track = tracks[index]
        is_in_view = clip(track["value"], border, visible)
        if track["misses"] and (is_vote or not is_in_view):
            continue
        _find_nearest(track, visible, boxes, from_left, is_vote, choices[index], distances)
        for slot in range(width):
            row = choices[index, slot]
            worths[index, slot] = _worth(track, visible, boxes[row]) if row >= 0 else 0.0
            if not worths[index, slot] > 0:
                choices[index, slot] = -1
    return choices, worths


@compiled_helper
def _find_nearest(
    track: Record,
    expected: Floats,
    boxes: Records,
    from_left: Indices,
    only_strong: bool,
    rows: Indices,
    distances: Floats,
) -> None:
    """Fills `rows` with the boxes in a track's reach that are most like it in place and height, the nearest first.

    The search goes outwards, and ends where x alone is too far. So it hardly grows with the density of a crowd.
    """
    reach_x = _reach(track, X)
    reach_y = _reach(track, Y)
    reach_height = _reach(track, HEIGHT)
    last = len(rows) - 1
    for slot in range(len(rows)):
        distances[slot] = math.inf
    middle = first_from(boxes, from_left, expected[X])
    for start, end, direction in ((middle, len(boxes), 1), (middle - 1, -1, -1)):
        for place in range(start, end, direction):
            box = boxes[from_left[place]]
            across = ((box["value"][X] - expected[X]) / reach_x) ** 2
            if not across < min(distances[last], 1.0):
                break
            down = ((box["value"][Y] - expected[Y]) / reach_y) ** 2
            distance = across + down + ((box["value"][HEIGHT] - expected[HEIGHT]) / reach_height) ** 2
            if (down > 1) | (distance >= distances[last]) | (only_strong & (not box["is_strong"])):  # one branch
                continue
            slot = last
            while slot and distances[slot - 1] > distance:
                distances[slot] = distances[slot - 1]
                rows[slot] = rows[slot - 1]
                slot -= 1
            distances[slot] = distance
            rows[slot] = from_left[place]


@compiled_helper
def _unit(value: Floats, axis: int) -> float:
    """The box size in which x or y is measured. It lies between that axis' own side and the mean of both."""
    return math.sqrt(value[axis + 2] * math.sqrt(area(value)))


@compiled_helper
def _reach(track: Record, axis: int) -> float:
    """By how many pixels a box may differ from its track, even a faint one."""
    unit = _unit(track["value"], axis) if axis < 2 else track["value"][axis]
    return _REACH * unit * math.sqrt(track["variance"][axis] + 3 * NOISE[axis] ** 2)


@compiled_helper
def _worth(track: Record, expected: Floats, box: Record) -> float:
    """How much speaks for a box being a track's object. A pair is possible if this is positive."""
    seen = box["value"]
    offsets = (
        (seen[X] - expected[X]) / _unit(track["value"], X),
        (seen[Y] - expected[Y]) / _unit(track["value"], Y),
        math.log(seen[WIDTH] / expected[WIDTH]),
        math.log(seen[HEIGHT] / expected[HEIGHT]),
    )
    misfit = 0.0
    vagueness = 1.0  # a track that could be anywhere is near every box, which says little
    for axis in range(4):
        spread = track["variance"][axis] + box_variance(box, axis)
        misfit += offsets[axis] ** 2 / spread
        vagueness *= spread / NOISE[axis] ** 2
    worth = _WORTH + _IOU_WORTH * iou(expected, seen)
    worth -= _MISFIT_COST * math.log(1 + misfit / _MISFIT_TAILS)  # Student's t, since objects swerve and boxes jump
    worth -= _VAGUENESS_COST * math.log(vagueness)
    worth -= _UNSEEN_COST_PER_S * min(track["unseen_s"], HORIZON_S)
    worth -= (_FAINT_COST + _COVER_COST * box["cover"]) * (1 - box["score"])
    if box["class_id"] != track["class_id"]:
        worth -= _OTHER_CLASS_COST
    priority = track["score"] * (_UNCONFIRMED_PRIORITY if track["id"] == UNCONFIRMED else 1.0)
    return float(worth * priority)


@compiled
def assign(choices: Indices, worths: Floats, box_count: int) -> Indices:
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


@compiled_helper
def claim(boxes: Records, row: int, neighbours: Indices) -> None:
    """Notes that a box continues a track. A second box on that object must not start a rival."""
    box = boxes[row]
    box["is_new"] = False
    for neighbour in neighbours:
        if neighbour < 0:
            continue
        other = boxes[neighbour]
        is_on_it = iou(box["value"], other["value"]) > _DUPLICATE_IOU * math.sqrt(other["score"])
        if is_on_it and other["class_id"] == box["class_id"]:
            other["is_new"] = False
