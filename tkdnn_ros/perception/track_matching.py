"""Decides which box continues which track. Only neighbours are compared, so that a crowd stays cheap."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from tkdnn_ros.perception import track_motion as motion
from tkdnn_ros.perception.track_motion import CLASS, EVIDENCE, NOTES, TRUST, UNSEEN_S, VALUE, VARIANCE, Floats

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
_DUPLICATE_IOU = 0.4
_STANDING_STILL = np.zeros((2, 1))
"""One more vote, so that a lone object does not pass for the camera."""


class Pairs:
    """Each track with each box within its reach. The boxes must be ordered from left to right."""

    def __init__(self, state: Floats, seen: Floats, is_strong: NDArray[np.bool_]) -> None:
        self._state, self._seen, self._is_strong = state, seen, is_strong
        self._search()

    def follow_camera(self, seconds: float) -> None:
        """Moves all tracks by the median step from each track of the last frame to its nearest box."""
        is_voter = (self._tracks[NOTES, UNSEEN_S] == 0) & self._is_strong[self._box] & self._is_same_class
        distance = self._distance()
        votes = (is_voter & (distance < _GATE)).nonzero()[0]
        votes = votes[np.lexsort((distance[votes], self._track[votes]))]
        voters = self._track[votes]
        is_nearest = voters.searchsorted(voters) == np.arange(len(voters))
        steps = np.concatenate([self._offset[:2].take(votes[is_nearest], 1), _STANDING_STILL], axis=1)
        steps.sort()
        count = steps.shape[1]
        pixels = (steps[:, count // 2, None] + steps[:, (count - 1) // 2, None]) / 2
        motion.shift(self._state, pixels, seconds)
        if np.count_nonzero(np.abs(4 * pixels) > self._reach):  # small tracks now have other neighbours
            self._search()
        else:
            self._offset[:2] -= pixels

    def match(self) -> tuple[Indices, Indices, Indices]:
        """The tracks that are continued, the box of each, and the boxes that show something new."""
        notes, trust, iou = self._tracks[NOTES], self._boxes[NOTES, TRUST], self._iou()
        # A track that could be anywhere is near every box, which says little.
        vagueness = np.log1p(self._state[VARIANCE, 0] / self._noise[0])[self._track]
        worth = iou + (_GATE - self._distance()) * (_GATE_WORTH / _GATE) - _VAGUENESS_COST * vagueness
        worth -= _UNSEEN_COST_PER_S * notes[UNSEEN_S] + np.minimum(2.0 - notes[TRUST] - trust, _MOST_DOUBT)
        worth[~self._is_same_class] -= _OTHER_CLASS_COST
        worth *= notes[TRUST] * np.where(notes[EVIDENCE] >= 1, 1.0, _UNCONFIRMED_PRIORITY * self._is_strong[self._box])
        possible = (worth > 0).nonzero()[0]
        costs = np.zeros((self._state.shape[2], len(self._is_strong)))
        costs[self._track[possible], self._box[possible]] = -worth[possible]
        tracks, boxes = linear_sum_assignment(costs)
        is_pair = costs[tracks, boxes] < 0
        tracks, boxes = tracks[is_pair], boxes[is_pair]

        is_continued, is_new = np.zeros(len(costs), bool), self._is_strong.copy()
        is_continued[tracks], is_new[boxes] = True, False
        # A second box on a followed object would start a rival track, and the two would take turns.
        is_new[self._box[is_continued[self._track] & self._is_same_class & (iou > _DUPLICATE_IOU * trust)]] = False
        return tracks, boxes, is_new.nonzero()[0]

    def _search(self) -> None:
        state, centres = self._state, self._seen[VALUE]
        self._noise = motion.DETECTOR_NOISE * motion.squared_size(state[VALUE])[:2]
        self._reach = reach = np.sqrt(_GATE * (state[VARIANCE, :2] + 3.0 * self._noise))  # allows for a faint box
        low, high = state[VALUE, :2] - reach, state[VALUE, :2] + reach
        end = centres[0].searchsorted(high[0])
        counts = end - centres[0].searchsorted(low[0])
        track = np.arange(len(counts)).repeat(counts)
        box = np.arange(len(track)) + (end - counts.cumsum())[track]
        y = centres[1][box]
        is_near = (low[1][track] < y) & (y < high[1][track])
        self._track, self._box = track[is_near], box[is_near]
        self._tracks, self._boxes = state[: NOTES + 1].take(self._track, 2), self._seen.take(self._box, 2)
        self._offset = self._boxes[VALUE] - self._tracks[VALUE]
        self._spread = self._boxes[VARIANCE] + self._tracks[VARIANCE]
        self._is_same_class = self._tracks[NOTES, CLASS] == self._boxes[NOTES, CLASS]

    def _distance(self) -> Floats:
        return np.add.reduce(self._offset * self._offset / self._spread)

    def _iou(self) -> Floats:
        first, second = self._tracks[VALUE, 2:], self._boxes[VALUE, 2:]
        sides = np.maximum(
            np.minimum((first + second) * 0.5 - np.abs(self._offset[:2]), np.minimum(first, second)), 0.0
        )
        overlap = sides[0] * sides[1]
        return overlap / (first[0] * first[1] + second[0] * second[1] - overlap)
