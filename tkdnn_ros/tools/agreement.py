"""How well one run's results agree with a reference's.

Each measure of masks, keypoints, maps or vectors runs from 0 to 1, as the IoU of boxes does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.detections import NO_CLASS, Detections
from tkdnn_ros.images.masks import Patch
from tkdnn_ros.models.head import Head, read_vectors
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.matching import match_boxes

_MEASURES = {"mask": "mask_iou", "keypoints": "keypoint_match", "class_map": "class_iou", "depth": "depth_ratio"}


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
    """What `likeness` is, for a model that gives more than boxes: see `_measure_for`."""
    likeness: float = 1.0
    subject: str = "boxes"
    """What was compared: `boxes`, a `map` of classes or depth, whose score is the confidence, or `vectors`."""

    @property
    def is_of_boxes(self) -> bool:
        return self.subject == "boxes"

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
        of_boxes = ("expected", "reported", "recall", "precision", "iou") if self.is_of_boxes else ()
        figures = {name: getattr(self, name) for name in (*of_boxes, "score_drift", "loss")}
        return figures | ({self.measure: self.likeness} if self.measure else {})


def widened(nms_config: NmsConfig) -> NmsConfig:
    """A looser selection to run both sides with, so that a box just under a limit still finds its partner."""
    return replace(nms_config, threshold=nms_config.threshold / 2, max_detections=MAX_DETECTIONS)


def measure_agreement(frames: Sequence[tuple[Detections, Detections]], nms_config: NmsConfig) -> Agreement:
    """Compares each frame's reference and candidate results, which were found with `widened(selection)`.

    Only the boxes that `nms_config` itself would report are counted; the others serve as partners.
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
            min(int((side.score >= nms_config.threshold).sum()), nms_config.max_detections)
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
    return Agreement(expected, missed, reported, extra, iou, drift, _measure_for(first_result), likeness)


def _of_maps(frames: Sequence[tuple[Detections, Detections]]) -> Agreement:
    counts = []
    ratios = []
    drifts: list[float] = []
    for first, second in frames:
        if first.class_map is not None and second.class_map is not None:
            counts.append(_class_counts(first.class_map, second.class_map))
        if first.confidence is not None and second.confidence is not None:
            drifts.append(np.abs(first.confidence.astype(np.int16) - second.confidence).mean() / 255)
        if first.depth is not None and second.depth is not None:
            ratios.append(depth_ratio(first.depth, second.depth))
    likeness = class_iou(np.sum(counts, axis=0)) if counts else float(np.mean(ratios))
    return Agreement(0, 0, 0, 0, 1.0, float(np.mean(drifts or [0])), _measure_for(frames[0][0]), likeness, "map")


def vector_agreement(pairs: Sequence[tuple[Tensors, Tensors]], head: Head) -> Agreement:
    """Compares each crop's reference and candidate outputs, of a model that embeds or classifies.

    The likeness is 1 less half their distance: the straight one between embeddings, or the summed one of probabilities.
    """
    expected = np.concatenate([read_vectors(reference, head) for reference, _ in pairs])
    found = np.concatenate([read_vectors(candidate, head) for _, candidate in pairs])
    is_embedding = head.task == "embed"
    distances = np.linalg.norm(found - expected, ord=2 if is_embedding else 1, axis=1)
    likeness = 1 - float(np.minimum(distances / 2, 1).mean())
    return Agreement(0, 0, 0, 0, 1.0, 0.0, "embedding_match" if is_embedding else "class_match", likeness, "vectors")


def _measure_for(result: Detections) -> str:
    """The name of the measure for what the result has beside boxes, or nothing."""
    return next((name for column, name in _MEASURES.items() if getattr(result, column) is not None), "")


def spoken(measure: str) -> str:
    """A measure's name as tables and messages spell it."""
    return measure.replace("_", " ").replace("iou", "IoU")


def object_likeness(first: Detections, row: int, second: Detections, partner: int) -> float:
    """The IoU of two objects' masks, or how well their keypoints match. It is 1 where they have neither."""
    if first.mask is not None and second.mask is not None:
        return _mask_iou(first.mask.patches[row], second.mask.patches[partner])
    if first.keypoints is not None and second.keypoints is not None:
        return _keypoint_match(first.keypoints[row], second.keypoints[partner], first.xyxy[row])
    return 1.0


def _class_counts(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.int64]:
    """For each class, the pixels that both maps give it, and then those that either does."""
    shared, ours, theirs = (
        np.bincount(each.ravel(), minlength=NO_CLASS + 1) for each in (first[first == second], first, second)
    )
    return np.stack([shared, ours + theirs - shared])


def class_iou(counts: NDArray[np.int64]) -> float:
    """The mean IoU of the classes, from `_class_counts`.

    Each weighs the root of its area, so that neither the background nor a few stray pixels decide.
    """
    shared, either = counts[:, counts[1] > 0]
    return float(np.average(shared / either, weights=np.sqrt(either)))


def depth_ratio(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """The mean of the nearer depth over the farther. A pixel that only one map has a depth for counts as 0."""
    ratios = np.nan_to_num(np.minimum(first, second) / np.maximum(first, second))
    return float(np.where(np.isnan(first) & np.isnan(second), 1, ratios).mean(dtype=np.float64))


def _mask_iou(first: Patch, second: Patch) -> float:
    either = np.count_nonzero(Patch.union([first, second]).pixels())
    return (np.count_nonzero(first.pixels()) + np.count_nonzero(second.pixels())) / either - 1 if either else 1.0


def _keypoint_match(first: NDArray[np.float32], second: NDArray[np.float32], xyxy: NDArray[np.float32]) -> float:
    """A point costs its shift over half the box's side, or its score's change. Unseen points may lie anywhere."""
    reach = max(np.sqrt((xyxy[2:] - xyxy[:2]).prod()) / 2, 1)
    seen = np.maximum(first[:, 2], second[:, 2])
    shifts = np.minimum(np.linalg.norm(first[:, :2] - second[:, :2], axis=1) / reach, 1)
    return 1 - float(np.maximum(seen * shifts, np.abs(first[:, 2] - second[:, 2])).sum() / max(seen.sum(), 1))
