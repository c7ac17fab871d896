"""One-to-one matching of two sets of boxes: the measure behind `verify`, `calibrate` and `compare`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.oriented import corners, pairwise_shared_area


@dataclass(frozen=True)
class Matches:
    pairs: list[tuple[int, int, float]]
    """Index in the reference, index in the candidate, IoU."""
    missed: list[int]
    """Reference boxes with no partner."""
    extra: list[int]
    """Candidate boxes with no partner."""


def box_corners(detections: Detections) -> NDArray[np.float32]:
    """The corners of each box, oriented or upright, clockwise on the screen, as (boxes, 4, 2)."""
    if detections.xywhr is not None:
        return corners(detections.xywhr)
    return detections.xyxy[:, [(0, 1), (2, 1), (2, 3), (0, 3)]]


def pairwise_iou(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float64]:
    """IoU of each xyxy box in `first` with each in `second`."""
    # Clipping can flatten a box to a line; the margin lets two such boxes still match.
    margin = np.array([-1e-3, -1e-3, 1e-3, 1e-3])
    a = (first + margin)[:, None]
    b = (second + margin)[None]
    width = (np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])).clip(0)
    height = (np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])).clip(0)
    overlap = width * height
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return overlap / (areas - overlap)


def overlaps(first: Detections, second: Detections) -> NDArray[np.float64]:
    """IoU of each box in `first` with each in `second`, as oriented boxes if both have them."""
    if first.xywhr is None or second.xywhr is None:
        return pairwise_iou(first.xyxy, second.xyxy)
    margin = np.array([0, 0, 2e-3, 2e-3, 0], np.float32)  # as in `pairwise_iou`
    ours = first.xywhr + margin
    theirs = second.xywhr + margin
    shared = pairwise_shared_area(ours, theirs).astype(np.float64)
    return shared / (ours[:, 2:4].prod(axis=1)[:, None] + theirs[:, 2:4].prod(axis=1) - shared)


def match_boxes(reference: Detections, candidate: Detections, min_iou: float = 0.5) -> Matches:
    """Pairs boxes of one class, best overlap first. Classes are compared by name, as COCO spells it."""
    names_a = np.array([coco_spelling(name) for name in reference.class_name], dtype=object)
    names_b = np.array([coco_spelling(name) for name in candidate.class_name], dtype=object)
    iou = overlaps(reference, candidate)
    rows, columns = np.nonzero(iou >= min_iou)
    is_same_class = names_a[rows] == names_b[columns]
    rows = rows[is_same_class]
    columns = columns[is_same_class]
    missed = set(range(len(reference)))
    extra = set(range(len(candidate)))
    pairs = []
    for best in np.argsort(-iou[rows, columns], kind="stable"):
        row = int(rows[best])
        column = int(columns[best])
        if row in missed and column in extra:
            missed.remove(row)
            extra.remove(column)
            pairs.append((row, column, float(iou[row, column])))
    return Matches(sorted(pairs), sorted(missed), sorted(extra))
