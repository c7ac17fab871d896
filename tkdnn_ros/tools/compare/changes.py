"""What became of each box of one frame."""

from dataclasses import dataclass, replace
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


class Fate(Enum):
    SAME = "same"
    BORDERLINE = "borderline"
    """In one bag only, with a score at the threshold or at the end of a full frame."""
    MISSED = "missed"
    EXTRA = "extra"
    MOVED = "moved"
    RESCORED = "rescored"


CHANGES = (Fate.MISSED, Fate.EXTRA, Fate.MOVED, Fate.RESCORED)


@dataclass(frozen=True)
class Rules:
    """How a detector chose which boxes to report."""

    threshold: float
    nms_iou: float
    max_detections: int

    @classmethod
    def least_excusing(cls, first: "Rules", second: "Rules") -> "Rules":
        """The rules that excuse a box only where those of both runs would."""
        return cls(
            min(first.threshold, second.threshold),
            max(first.nms_iou, second.nms_iou),
            max(first.max_detections, second.max_detections),
        )


@dataclass(frozen=True)
class Outcome:
    fate: Fate
    class_name: str
    reference: int | None
    """The box's index on each side that has it."""
    candidate: int | None


def outcomes(
    reference: Detections, candidate: Detections, rules: tuple[Rules, Rules], tolerances: Tolerances
) -> list[Outcome]:
    """One for each pair of boxes, and one for each box without a partner."""
    if reference.xywhr is not None or candidate.xywhr is not None:
        reference, candidate = _oriented(reference), _oriented(candidate)
    matches = match_boxes(reference, candidate, min(0.5, tolerances.min_iou))
    names_a, names_b = ([coco_spelling(name) for name in side.class_name] for side in (reference, candidate))
    shared = Rules.least_excusing(*rules)
    found = []
    for a, b, iou in matches.pairs:
        fate = Fate.SAME
        if not abs(reference.score[a] - candidate.score[b]) <= tolerances.score_tolerance:  # NaN too
            # Or these are two boxes: NMS dropped the better one on the other side, and so spared a weaker neighbour.
            is_first_better = reference.score[a] > candidate.score[b]
            better = (reference, a, candidate) if is_first_better else (candidate, b, reference)
            fate = Fate.MOVED if _has_rival(*better, shared, tolerances.score_tolerance) else Fate.RESCORED
        elif iou < tolerances.min_iou and _shift(reference[a], candidate[b]) > _PIXEL:
            fate = Fate.MOVED
        found.append(Outcome(fate, names_a[a], a, b))
    for a in matches.missed:
        excuse = _excuse(reference, a, candidate, shared, tolerances.score_tolerance)
        found.append(Outcome(excuse or Fate.MISSED, names_a[a], a, None))
    for b in matches.extra:
        excuse = _excuse(candidate, b, reference, shared, tolerances.score_tolerance)
        found.append(Outcome(excuse or Fate.EXTRA, names_b[b], None, b))
    return found


def _oriented(boxes: Detections) -> Detections:
    """Upright boxes as oriented ones, since a bag cannot tell an angle of 0 from none."""
    if boxes.xywhr is not None:
        return boxes
    starts, ends = boxes.xyxy[:, :2], boxes.xyxy[:, 2:]
    return replace(boxes, xywhr=np.hstack([(starts + ends) / 2, ends - starts, np.zeros_like(starts[:, :1])]))


def _shift(first: Detections, second: Detections) -> float:
    """How far any corner of one box has moved along x or y. An oriented box may start at any of its corners."""
    ours, theirs = box_corners(first)[0], box_corners(second)[0]
    return min(float(np.abs(np.roll(ours, turn, axis=0) - theirs).max()) for turn in range(4))


def _excuse(own: Detections, index: int, other: Detections, rules: Rules, tolerance: float) -> Fate | None:
    """Why rounding alone could have kept a box out of the other run's results, if it could."""
    score = own.score[index]
    is_full = min(len(own), len(other)) >= rules.max_detections
    if score <= rules.threshold + tolerance or (is_full and score < _SURE and score <= other.score.min() + tolerance):
        return Fate.BORDERLINE
    return Fate.MOVED if _has_rival(own, index, other, rules, tolerance) else None


def _has_rival(own: Detections, index: int, other: Detections, rules: Rules, tolerance: float) -> bool:
    """Whether the other run has a box for which NMS could have dropped this one: of two near-equal, it keeps either."""
    name = coco_spelling(own.class_name[index])
    rivals = np.array([coco_spelling(each) == name for each in other.class_name], bool)
    rivals &= other.score >= own.score[index] - tolerance
    overlap = overlaps(own[index], other[rivals])
    return bool((overlap >= max(rules.nms_iou - _NMS_MARGIN, _NMS_MARGIN)).any())
