"""Matches the boxes that two runs gave for one frame, and the tracks that they followed, under whatever numbers."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np

from tkdnn_ros.detections import Detections
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.matching import box_corners, match_boxes, overlaps
from tkdnn_ros.tools.compare.tolerances import Tolerances

_NMS_MARGIN = 0.05
"""Overlaps jitter as scores do, so one this far under `nms_iou` may have been over it in the other run."""
_SURE = 0.7
"""A box with this score is never excused as the last one of a full frame."""
_PIXEL = 1.0
"""Edges that stay this close have not moved, however little a tiny box then overlaps its partner."""

LATE_DETECTIONS = 2
"""Rounding can confirm a track, or its motion, this many detections later in one run than in the other."""


class MatchStatus(Enum):
    """What became of a box."""

    SAME = "same"
    BORDERLINE = "borderline"
    """In one bag only, with a score at the threshold or at the end of a full frame."""
    MISSED = "missed"
    EXTRA = "extra"
    MOVED = "moved"
    RESCORED = "rescored"


CHANGES = {
    MatchStatus.MISSED: "missed",
    MatchStatus.EXTRA: "extra",
    MatchStatus.MOVED: "moved",
    MatchStatus.RESCORED: "re-scored",
}
"""The statuses that count against the candidate, each with its word."""


@dataclass(frozen=True)
class BoxFilter:
    """How a detector chose which boxes to report."""

    threshold: float
    nms_iou: float
    max_detections: int

    @classmethod
    def least_excusing(cls, first: "BoxFilter", second: "BoxFilter") -> "BoxFilter":
        """The filter that excuses a box only where those of both runs would."""
        return cls(
            min(first.threshold, second.threshold),
            max(first.nms_iou, second.nms_iou),
            max(first.max_detections, second.max_detections),
        )


@dataclass(frozen=True)
class BoxMatch:
    """A pair of boxes, or a box without a partner."""

    status: MatchStatus
    class_name: str
    reference: int | None
    """The box's index on each side that has it."""
    candidate: int | None


@dataclass
class BoxCounts:
    """The sum of matches, over the frames that both bags have."""

    reference: int = 0
    """How many boxes each side has."""
    candidate: int = 0
    matched: int = 0
    statuses: Counter[MatchStatus] = field(default_factory=Counter)

    def add(self, match: BoxMatch) -> None:
        self.reference += match.reference is not None
        self.candidate += match.candidate is not None
        self.matched += match.reference is not None and match.candidate is not None
        self.statuses[match.status] += 1


def compare_boxes(
    reference: Detections, candidate: Detections, filters: tuple[BoxFilter, BoxFilter], tolerances: Tolerances
) -> list[BoxMatch]:
    """A match for each pair of boxes, and one for each box without a partner. `filters` are the two runs'."""
    if reference.xywhr is not None or candidate.xywhr is not None:
        reference = _oriented(reference)
        candidate = _oriented(candidate)
    found = match_boxes(reference, candidate, min(0.5, tolerances.min_iou))
    reference_names = [coco_spelling(name) for name in reference.class_name]
    candidate_names = [coco_spelling(name) for name in candidate.class_name]
    shared = BoxFilter.least_excusing(*filters)
    matches = []
    for ours, theirs, iou in found.pairs:
        status = _status_of_pair(reference, ours, candidate, theirs, iou, shared, tolerances)
        matches.append(BoxMatch(status, reference_names[ours], ours, theirs))
    for ours in found.missed:
        excuse = _excuse(reference, ours, candidate, shared, tolerances.score_tolerance)
        matches.append(BoxMatch(excuse or MatchStatus.MISSED, reference_names[ours], ours, None))
    for theirs in found.extra:
        excuse = _excuse(candidate, theirs, reference, shared, tolerances.score_tolerance)
        matches.append(BoxMatch(excuse or MatchStatus.EXTRA, candidate_names[theirs], None, theirs))
    return matches


def _status_of_pair(
    reference: Detections,
    ours: int,
    candidate: Detections,
    theirs: int,
    iou: float,
    shared: BoxFilter,
    tolerances: Tolerances,
) -> MatchStatus:
    score_drop = reference.score[ours] - candidate.score[theirs]
    if abs(score_drop) <= tolerances.score_tolerance:  # never for NaN
        has_moved = iou < tolerances.min_iou and _shift(reference[ours], candidate[theirs]) > _PIXEL
        return MatchStatus.MOVED if has_moved else MatchStatus.SAME
    # These may be two boxes: NMS dropped the better one on the other side, and so spared a weaker neighbour.
    if score_drop > 0:
        has_rival = _has_rival(reference, ours, candidate, shared, tolerances.score_tolerance)
    else:
        has_rival = _has_rival(candidate, theirs, reference, shared, tolerances.score_tolerance)
    return MatchStatus.MOVED if has_rival else MatchStatus.RESCORED


def _oriented(boxes: Detections) -> Detections:
    """Upright boxes as oriented ones, since a bag cannot tell an angle of 0 from none."""
    if boxes.xywhr is not None:
        return boxes
    starts = boxes.xyxy[:, :2]
    ends = boxes.xyxy[:, 2:]
    return replace(boxes, xywhr=np.hstack([(starts + ends) / 2, ends - starts, np.zeros_like(starts[:, :1])]))


def _shift(first: Detections, second: Detections) -> float:
    """How far any corner of one box has moved along x or y. An oriented box may start at any of its corners."""
    ours = box_corners(first)[0]
    theirs = box_corners(second)[0]
    return min(float(np.abs(np.roll(ours, turn, axis=0) - theirs).max()) for turn in range(4))


def _excuse(own: Detections, index: int, other: Detections, shared: BoxFilter, tolerance: float) -> MatchStatus | None:
    """Why rounding alone could have kept a box out of the other run's results, if it could."""
    score = own.score[index]
    if score <= shared.threshold + tolerance:
        return MatchStatus.BORDERLINE
    is_full = min(len(own), len(other)) >= shared.max_detections
    if is_full and score < _SURE and score <= other.score.min() + tolerance:
        return MatchStatus.BORDERLINE
    return MatchStatus.MOVED if _has_rival(own, index, other, shared, tolerance) else None


def _has_rival(own: Detections, index: int, other: Detections, shared: BoxFilter, tolerance: float) -> bool:
    """Whether the other run has a box for which NMS could have dropped this one: of two near-equal, it keeps either."""
    name = coco_spelling(own.class_name[index])
    rivals = np.array([coco_spelling(each) == name for each in other.class_name], bool)
    rivals &= other.score >= own.score[index] - tolerance
    overlap = overlaps(own[index], other[rivals])
    return bool((overlap >= max(shared.nms_iou - _NMS_MARGIN, _NMS_MARGIN)).any())


@dataclass
class IdMatches:
    """The ids that two runs gave to the same boxes, or to the same objects."""

    _pairs: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, reference: str, candidate: str) -> None:
        """Counts one detection. An empty id is that of an unconfirmed track."""
        if reference or candidate:
            self._pairs[reference, candidate] += 1

    @property
    def compared(self) -> int:
        """How many detections have an id in either run."""
        return self._pairs.total()

    def changes(self) -> dict[tuple[str, str], int]:
        """The detections that no one-to-one renaming explains, by their two ids, the commonest first.

        Each track is renamed to the free one with which it shares most detections.
        """
        renamed: set[str] = set()
        taken: set[str] = set()
        changes: Counter[tuple[str, str]] = Counter()
        for (reference, candidate), count in self._pairs.most_common():
            if not (reference and candidate):
                changes[reference, candidate] = count - LATE_DETECTIONS
            elif reference in renamed or candidate in taken:
                changes[reference, candidate] = count
            else:
                renamed.add(reference)
                taken.add(candidate)
        return {ids: count for ids, count in changes.most_common() if count > 0}

    @property
    def changed(self) -> int:
        """How many detections a switch, a split or a merge has put on another track."""
        return sum(self.changes().values())
