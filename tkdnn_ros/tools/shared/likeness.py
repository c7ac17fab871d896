"""How alike two results' masks, keypoints or maps are. Each measure runs from 0 to 1, as the IoU of boxes does."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import NO_CLASS, Detections
from tkdnn_ros.images.masks import Patch

_MEASURES = {"mask": "mask_iou", "keypoints": "keypoint_match", "class_map": "class_iou", "depth": "depth_ratio"}


def measure_for(result: Detections) -> str:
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


def class_counts(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.int64]:
    """For each class, the pixels that both maps give it, and then those that either does."""
    shared, ours, theirs = (
        np.bincount(each.ravel(), minlength=NO_CLASS + 1) for each in (first[first == second], first, second)
    )
    return np.stack([shared, ours + theirs - shared])


def class_iou(counts: NDArray[np.int64]) -> float:
    """The mean IoU of the classes, from `class_counts`.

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
