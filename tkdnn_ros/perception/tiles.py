"""Merges the results of a frame's tiles: boxes so that each object comes out whole and once, and maps side by side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import NO_CLASS, Detections
from tkdnn_ros.images.masks import Masks, Patch
from tkdnn_ros.perception.matching import corners, folded, overlaps, pairwise_shared_area, shared_area

_EDGE_SHARE = 0.015
"""A box that comes this near to a tile's inner edge, as a share of the tile's side, may be cut by it."""
_INSIDE = 0.7
_SAME_IN_OVERLAP = 0.5
_TOUCHING = 0.2
_OUTWARDS = np.array([-1, -1, 1, 1], np.float32)

Boxes = NDArray[np.float32]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]

_UNKNOWN = {"class_map": NO_CLASS, "confidence": 0, "depth": np.nan}


def merge_tiles(
    parts: Sequence[Detections], regions: Boxes, nms_iou: float, is_agnostic: bool, thresholds: NDArray[np.float32]
) -> Detections:
    """One frame's boxes, by falling score. The first part is the whole view's, and `regions` has each part's xyxy.

    A box that a tile's edge cuts gives way to a whole one around it, or else is joined with the other pieces.
    A box under its class's threshold, which only the tracker wants, never changes one that is reported.
    """
    view = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    boxes = Detections.joined(parts)
    order = np.argsort(-boxes.score, kind="stable")
    boxes = boxes[order]
    view = view[order]
    xyxy = boxes.xyxy
    region = regions[view]
    margin = (np.tile(region[:, 2:] - region[:, :2], 2) * _EDGE_SHARE + 1).astype(np.float32)
    # An oriented box is not clipped to its tile, and can reach past the edge.
    is_cut = (((xyxy - region) * _OUTWARDS > -margin) & (region != regions[0])).any(axis=1)
    # Each view has had its own NMS.
    rivals = ((boxes.class_id[:, None] == boxes.class_id) | is_agnostic) & (view[:, None] != view)
    is_weak = boxes.score < thresholds[boxes.class_id]
    alike = rivals & (is_weak[:, None] == is_weak)
    if boxes.xywhr is not None:  # the bounds of slanted neighbours overlap, though they themselves do not
        areas = boxes.xywhr[:, 2:4].prod(axis=1)
        rivals &= pairwise_shared_area(boxes.xywhr, boxes.xywhr) > _TOUCHING * np.minimum(areas[:, None], areas)
    is_kept = np.ones(len(boxes), bool)
    cut = np.flatnonzero(is_cut)
    whole = np.flatnonzero(~is_cut)
    inside = _area(_common(xyxy[cut, None], xyxy[whole])) > _INSIDE * _area(xyxy[cut, None])
    inside &= is_weak[whole] <= is_weak[cut, None]
    is_kept[cut] = ~(inside & rivals[np.ix_(cut, whole)]).any(axis=1)
    for rows in _objects_in_pieces(boxes, np.flatnonzero(is_cut & is_kept), region, margin, alike):
        boxes = _grown(boxes, rows)
        is_kept[rows[1:]] = False
    beats = np.triu(rivals & (overlaps(boxes, boxes) > nms_iou))
    for row in np.flatnonzero(beats.any(axis=1)):
        if is_kept[row]:
            is_kept &= ~beats[row]
    return boxes[is_kept]


def _objects_in_pieces(boxes: Detections, pieces: Rows, region: Boxes, margin: Boxes, rivals: Flags) -> list[Rows]:
    """The rows of each object that is in several pieces. Pieces belong together if they agree where both tiles see."""
    if len(pieces) < 2:
        return []
    # The margin gives tiles that only touch something in common.
    outwards = margin[pieces] * _OUTWARDS
    grown = boxes.xyxy[pieces] + 2 * outwards
    seen = region[pieces] + outwards
    by_both = _common(seen[:, None], seen)
    if boxes.xywhr is None:
        parts = _common(grown[:, None], by_both)
        areas = _area(parts)
        shared = _area(_common(parts, grown))
    else:
        xywhr = boxes.xywhr[pieces]
        sides = (by_both[..., 2:] - by_both[..., :2]).clip(0)
        strips = np.dstack([by_both[..., :2] + sides / 2, sides, np.zeros_like(sides[..., 0])])
        areas = shared_area(xywhr[:, None], strips)
        shared = pairwise_shared_area(xywhr, xywhr)
    agree = (shared > _SAME_IN_OVERLAP * (areas + areas.T - shared)) & rivals[np.ix_(pieces, pieces)]
    group = np.arange(len(pieces))
    for one, other in np.argwhere(np.triu(agree)):
        group[group == group[other]] = group[one]
    return [pieces[group == number] for number in np.flatnonzero(np.bincount(group) > 1)]


def _grown(boxes: Detections, rows: Rows) -> Detections:
    """Grows the first of these rows over the others. It changes the arrays of `boxes`."""
    best = rows[0]
    boxes.xyxy[best] = (*boxes.xyxy[rows, :2].min(axis=0), *boxes.xyxy[rows, 2:].max(axis=0))
    if (points := boxes.keypoints) is not None:
        points[best] = points[rows[points[rows, :, 2].argmax(axis=0)], np.arange(points.shape[1])]
    if boxes.xywhr is not None:
        centre, sides, degrees = cv2.minAreaRect(corners(boxes.xywhr[rows]).reshape(-1, 2))
        boxes.xywhr[best] = (*centre, *sides, *folded(np.radians([degrees])))
    if boxes.mask is None:
        return boxes
    patches = list(boxes.mask.patches)
    patches[best] = Patch.union([patches[row] for row in rows])
    return replace(boxes, mask=Masks(patches, *boxes.mask.shape[1:]))


def _common(first: Boxes, second: Boxes) -> Boxes:
    corners = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate(corners, axis=-1)


def _area(xyxy: Boxes) -> Boxes:
    sides = np.maximum(xyxy[..., 2:] - xyxy[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def merge_maps(
    parts: Sequence[Detections], regions: NDArray[Any], width: int, height: int, ignored: NDArray[np.bool_] | None
) -> Detections:
    """The frame's maps, from those of the `regions` (xyxy) of a grid. Each pixel is taken from the nearest region.

    What no region covers, or what is `ignored`, has no class and no depth.
    """
    regions = regions.astype(int)
    # A tile gives up half of what it shares with the one before it, whose view of that is better.
    starts = regions[:, :2].copy()
    for axis in (0, 1):
        for row, start in enumerate(regions[:, axis]):
            before = regions[regions[:, axis] < start, axis + 2]
            starts[row, axis] = (start + before.max(initial=start)) // 2
    maps: dict[str, Any] = {}
    for name, unknown in _UNKNOWN.items():
        if (first := getattr(parts[0], name)) is None:
            continue
        maps[name] = whole = np.full((height, width), unknown, first.dtype)
        for row in np.lexsort(starts.T):
            (left, top, right, bottom) = regions[row]
            (x, y) = starts[row]
            whole[y:bottom, x:right] = getattr(parts[row], name)[y - top :, x - left :]
        if ignored is not None:
            whole[ignored] = unknown
    return replace(parts[0], non_finite=sum(part.non_finite for part in parts), **maps)
