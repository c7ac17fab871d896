"""How boxes overlap, and the one-to-one matching of two sets that `verify`, `calibrate` and `compare` go by.

An oriented box is centre x and y, width, height, and radians from +x towards +y.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.models.labels import coco_spelling

Floats = NDArray[np.float32]

LEAST_SHARE = 1e-5
"""Boxes that have less than this share of the first in common are apart: that much is left over by rounding."""

_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)


def corners(xywhr: Floats) -> Floats:
    """The four corners of each box, clockwise on the screen, as (..., 4, 2)."""
    along, across = np.moveaxis(_SIGNS * xywhr[..., None, 2:4] / 2, -1, 0)
    cos = np.cos(xywhr[..., 4:])
    sin = np.sin(xywhr[..., 4:])
    return xywhr[..., None, :2] + np.stack([along * cos - across * sin, along * sin + across * cos], axis=-1)


def bounds(xywhr: Floats) -> Floats:
    """The upright box around each, as xyxy."""
    centres = xywhr[..., :2]
    halves = xywhr[..., 2:4] / 2
    radians = xywhr[..., 4:].astype(np.float64)
    # In FP64 and then rounded, so that a GPU gets the same.
    cos = np.cos(radians).astype(np.float32)
    sin = np.sin(radians).astype(np.float32)
    reach = np.abs(halves * cos) + np.abs(halves[..., ::-1] * sin)
    return np.concatenate([centres - reach, centres + reach], axis=-1)


def folded(radians: Floats) -> Floats:
    """Angles from -pi/2 up to pi/2 that give the same boxes."""
    return ((radians.astype(np.float64) + np.pi / 2) % np.pi - np.pi / 2).astype(np.float32)


def shared_area(first: Floats, second: Floats) -> Floats:
    """The exact area that boxes have in common, pair by pair. `kernels/oriented.cuh` is its twin.

    Seen from the first box, pressing the second's outline into that box leaves the outline of the shared part.
    Its area is the integral of x dy around it, which needs no list of vertices.
    """
    first, second = np.broadcast_arrays(first, second)
    dx = second[..., 0] - first[..., 0]
    dy = second[..., 1] - first[..., 1]
    cos = np.cos(first[..., 4])
    sin = np.sin(first[..., 4])
    seen = (dx * cos + dy * sin, dy * cos - dx * sin, second[..., 2], second[..., 3], second[..., 4] - first[..., 4])
    x0, y0 = np.moveaxis(corners(np.stack(seen, axis=-1)), -1, 0)
    x1 = np.roll(x0, -1, axis=-1)
    y1 = np.roll(y0, -1, axis=-1)
    reach_x = first[..., 2:3] / 2
    reach_y = first[..., 3:4] / 2
    with np.errstate(all="ignore"):  # np.where drops each quotient by zero
        y_in = y0.clip(-reach_y, reach_y)
        y_out = y1.clip(-reach_y, reach_y)
        x_in, x_out = (x0 + (x1 - x0) * ((y - y0) / (y1 - y0)) for y in (y_in, y_out))
        start = x_in.clip(-reach_x, reach_x)
        end = x_out.clip(-reach_x, reach_x)
        weighted = (start - x_in) * start + (end - start) * (start + end) / 2 + (x_out - end) * end
        mean_x = np.where(start == end, start, weighted / (x_out - x_in))
        shared = np.where(y_in == y_out, 0, mean_x * (y_out - y_in)).sum(axis=-1)
        return np.where(shared > LEAST_SHARE * first[..., 2] * first[..., 3], shared, 0).astype(np.float32)


def oriented_iou(first: Floats, second: Floats) -> Floats:
    """The exact IoU of boxes, pair by pair. It is NaN for two that have no area."""
    shared = shared_area(first, second)
    with np.errstate(all="ignore"):
        union = first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - shared
        return (shared / union).astype(np.float32)


def pairwise_shared_area(first: Floats, second: Floats) -> Floats:
    """`shared_area` of each box in `first` with each in `second`. Most pairs are far apart, and are spared it."""
    ours = bounds(first)[:, None]
    theirs = bounds(second)
    rows, columns = np.nonzero(((ours[..., :2] < theirs[:, 2:]) & (theirs[:, :2] < ours[..., 2:])).all(axis=-1))
    shared = np.zeros((len(first), len(second)), np.float32)
    shared[rows, columns] = shared_area(first[rows], second[columns])
    return shared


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
