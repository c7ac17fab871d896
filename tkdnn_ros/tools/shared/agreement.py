"""How well one run's boxes agree with a reference's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.detections import Detections
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.matching import match_boxes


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
        """The mean cost of a box: 1 without a partner, and 1 - IoU with one."""
        return 1 - self.iou * (1 - (self.missed + self.extra) / max(self.expected + self.reported, 1))

    def to_json(self) -> dict[str, float]:
        names = ("expected", "reported", "recall", "precision", "iou", "score_drift", "loss")
        return {name: getattr(self, name) for name in names}


def widened(selection: Selection) -> Selection:
    """A looser selection to run both sides with, so that a box just under a limit still finds its partner."""
    return replace(selection, threshold=selection.threshold / 2, max_detections=MAX_DETECTIONS)


def measure_agreement(frames: Iterable[tuple[Detections, Detections]], selection: Selection) -> Agreement:
    """Compares each frame's reference and candidate boxes, which were found with `widened(selection)`.

    Only the boxes that `selection` itself would report are counted; the others serve as partners.
    """
    expected = missed = reported = extra = 0
    overlaps, drifts = [], []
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
    return Agreement(expected, missed, reported, extra, float(np.mean(overlaps or [1])), float(np.mean(drifts or [0])))
