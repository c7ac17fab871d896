"""How well one run's results agree with a reference's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.detections import Detections
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.tools.shared.likeness import class_counts, class_iou, depth_ratio, measure_for, object_likeness


@dataclass(frozen=True)
class Agreement:
    """The counts of boxes that a candidate shares with a reference, and how closely they match."""

    expected: int
    """The reference's boxes."""
    missed: int
    reported: int
    """The candidate's boxes."""
    extra: int
    iou: float
    """The mean over matched pairs, as is `score_drift`."""
    score_drift: float
    measure: str = ""
    """What `likeness` is, for a model that gives more than boxes: see `measure_for`."""
    likeness: float = 1.0
    is_of_maps: bool = False
    """Whether class maps or depth were compared. Then there are no boxes, and the score is the confidence."""

    @property
    def recall(self) -> float:
        """The share of the reference's boxes that have a partner."""
        return 1 - self.missed / max(self.expected, 1)

    @property
    def precision(self) -> float:
        """The share of the candidate's boxes that have a partner."""
        return 1 - self.extra / max(self.reported, 1)

    @property
    def loss(self) -> float:
        """The mean cost of a box: 1 without a partner, and 1 - IoU with one. The likeness counts if it is lower."""
        matched = 1 - (self.missed + self.extra) / max(self.expected + self.reported, 1)
        return 1 - min(self.iou, self.likeness) * matched

    def to_json(self) -> dict[str, float]:
        of_boxes = () if self.is_of_maps else ("expected", "reported", "recall", "precision", "iou")
        figures = {name: getattr(self, name) for name in (*of_boxes, "score_drift", "loss")}
        return figures | ({self.measure: self.likeness} if self.measure else {})


def widened(selection: Selection) -> Selection:
    """A looser selection to run both sides with, so that a box just under a limit still finds its partner."""
    return replace(selection, threshold=selection.threshold / 2, max_detections=MAX_DETECTIONS)


def measure_agreement(frames: Sequence[tuple[Detections, Detections]], selection: Selection) -> Agreement:
    """Compares each frame's reference and candidate results, which were found with `widened(selection)`.

    Only the boxes that `selection` itself would report are counted; the others serve as partners.
    """
    first_result = frames[0][0]
    if first_result.class_map is not None or first_result.depth is not None:
        return _of_maps(frames)
    expected = missed = reported = extra = 0
    overlaps = []
    drifts = []
    likenesses = []
    for reference, candidate in frames:
        wanted, given = (
            min(int((side.score >= selection.threshold).sum()), selection.max_detections)
            for side in (reference, candidate)
        )
        matches = match_boxes(reference, candidate)
        expected += wanted
        reported += given
        missed += sum(index < wanted for index in matches.missed)
        extra += sum(index < given for index in matches.extra)
        for first, second, iou in matches.pairs:
            if first < wanted or second < given:
                overlaps.append(iou)
                drifts.append(abs(float(reference.score[first] - candidate.score[second])))
                likenesses.append(object_likeness(reference, first, candidate, second))
    iou = float(np.mean(overlaps or [1]))
    drift = float(np.mean(drifts or [0]))
    likeness = float(np.mean(likenesses or [1]))
    return Agreement(expected, missed, reported, extra, iou, drift, measure_for(first_result), likeness)


def _of_maps(frames: Sequence[tuple[Detections, Detections]]) -> Agreement:
    counts = []
    ratios = []
    drifts = []
    for first, second in frames:
        if first.class_map is not None and second.class_map is not None:
            counts.append(class_counts(first.class_map, second.class_map))
        if first.confidence is not None and second.confidence is not None:
            drifts.append(np.abs(first.confidence.astype(np.int16) - second.confidence).mean() / 255)
        if first.depth is not None and second.depth is not None:
            ratios.append(depth_ratio(first.depth, second.depth))
    likeness = class_iou(np.sum(counts, axis=0)) if counts else float(np.mean(ratios))
    return Agreement(0, 0, 0, 0, 1.0, float(np.mean(drifts or [0])), measure_for(frames[0][0]), likeness, True)
