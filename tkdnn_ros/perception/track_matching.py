"""Decides which box continues which track. Only neighbours are compared, so that a crowd stays cheap."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from tkdnn_ros.perception.track_motion import VALUE, VALUE_VARIANCE, Floats, detector_variance

Indices = NDArray[np.intp]

_GATE = 15.0
"""The squared Mahalanobis distance up to which a box that does not overlap a track may still be its object."""
_GATE_WORTH = 0.45
"""What lying at the gate's centre is worth. It is in units of IoU, as are the costs below."""
_VAGUENESS_COST = 0.04
_UNSEEN_COST_PER_S = 0.12
_MOST_DOUBT = 1.1
"""Low scores cost no more than this, so that a faint box which stays in place is still followed."""
_OTHER_CLASS_COST = 1.0
_UNCONFIRMED_PRIORITY = 0.3
_DUPLICATE_IOU = 0.6


class Sightings(NamedTuple):
    """One frame's boxes, from left to right."""

    boxes: Floats
    variance: Floats
    class_id: NDArray[np.int32]
    trust: Floats
    """Each score as a share of the frame's best, since some detectors are modest throughout."""
    is_strong: NDArray[np.bool_]


def common_shift(state: Floats, records: NDArray[Any], seen: Sightings) -> Floats:
    """How far the whole picture has moved: the median step from each track of the last frame to its nearest box."""
    track, box, distance = _neighbours(state, seen)
    votes = (distance < _GATE) & (records["unseen_s"][track] == 0) & seen.is_strong[box]
    votes = np.flatnonzero(votes & (records["class_id"][track] == seen.class_id[box]))
    votes = votes[np.argsort(distance[votes], kind="stable")]
    voters, nearest = np.unique(track[votes], return_index=True)
    steps = np.zeros((2, len(voters) + 1))  # one more vote, for standing still
    steps[:, 1:] = seen.boxes[:2].take(box[votes[nearest]], 1) - state[VALUE, :2].take(voters, 1)
    steps.sort()
    return (steps[:, len(voters) // 2, None] + steps[:, (len(voters) + 1) // 2, None]) / 2


def match(state: Floats, records: NDArray[Any], seen: Sightings) -> tuple[Indices, Indices, Indices]:
    """The tracks that are continued, the box of each, and the boxes that show something new."""
    track, box, distance = _neighbours(state, seen)
    iou = _iou(state[VALUE].take(track, 1), seen.boxes.take(box, 1))
    is_confirmed, track_trust = records["id"][track] >= 0, records["trust"][track]
    is_other_class = records["class_id"][track] != seen.class_id[box]
    # A track that could be anywhere is near every box, which says little.
    vagueness = np.log1p(state[VALUE_VARIANCE, 0] / detector_variance(state[VALUE], 1.0)[0])
    worth = iou + _GATE_WORTH * (1 - distance / _GATE) - _OTHER_CLASS_COST * is_other_class
    worth -= (_VAGUENESS_COST * vagueness + _UNSEEN_COST_PER_S * records["unseen_s"])[track]
    worth -= np.minimum(2 - track_trust - seen.trust[box], _MOST_DOUBT)
    worth *= track_trust * np.where(is_confirmed, 1.0, _UNCONFIRMED_PRIORITY * seen.is_strong[box])
    possible = worth > 0
    tracks, boxes = _assign(track[possible], box[possible], worth[possible])

    is_continued = np.zeros(len(records), bool)
    is_continued[tracks] = True
    is_new = seen.is_strong.copy()
    is_new[boxes] = False
    # A second box on a followed object would start a rival track, and the two would take turns.
    is_new[box[is_continued[track] & ~is_other_class & (iou > _DUPLICATE_IOU * seen.trust[box])]] = False
    return tracks, boxes, np.flatnonzero(is_new)


def _neighbours(state: Floats, seen: Sightings) -> tuple[Indices, Indices, Floats]:
    """Each pair of a track and a box within its reach, with their squared Mahalanobis distance."""
    value, variance = state[VALUE], state[VALUE_VARIANCE]
    reach = np.sqrt(_GATE * (variance + detector_variance(value, 0.3)))  # allows for a faint box
    first = seen.boxes[0].searchsorted(value[0] - reach[0])
    counts = seen.boxes[0].searchsorted(value[0] + reach[0], "right") - first
    track = np.arange(len(counts)).repeat(counts)
    box = np.arange(len(track)) + (first + counts - counts.cumsum()).repeat(counts)
    is_near = np.abs(seen.boxes[1][box] - value[1].repeat(counts)) <= reach[1].repeat(counts)
    track, box = track[is_near], box[is_near]
    squares = (seen.boxes.take(box, 1) - value.take(track, 1)) ** 2
    return track, box, (squares / (variance.take(track, 1) + seen.variance.take(box, 1))).sum(0)


def _iou(first: Floats, second: Floats) -> Floats:
    sides = np.minimum((first[2:] + second[2:]) / 2 - np.abs(first[:2] - second[:2]), np.minimum(first[2:], second[2:]))
    overlap = np.maximum(sides[0], 0) * np.maximum(sides[1], 0)
    return overlap / (first[2] * first[3] + second[2] * second[3] - overlap)


def _assign(track: Indices, box: Indices, worth: Floats) -> tuple[Indices, Indices]:
    """The one-to-one choice among these pairs that is worth most."""
    costs = np.zeros((track.max(initial=-1) + 1, box.max(initial=-1) + 1))
    costs[track, box] = -worth
    tracks, boxes = linear_sum_assignment(costs)
    is_pair = costs[tracks, boxes] < 0
    return tracks[is_pair], boxes[is_pair]
