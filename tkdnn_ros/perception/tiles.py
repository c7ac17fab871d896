"""Merges the boxes of a frame's tiles, so that each object comes out whole, and once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.perception.matching import pairwise_iou

_EDGE_SHARE = 0.015
"""A box that comes this near to a tile's inner edge, as a share of the tile's side, may be cut by it."""
_INSIDE = 0.7
_SAME_IN_OVERLAP = 0.5

Boxes = NDArray[np.float32]
Flags = NDArray[np.bool_]


def merge_tiles(
    parts: Sequence[Detections], regions: Boxes, nms_iou: float, is_agnostic: bool, thresholds: NDArray[np.float32]
) -> Detections:
    """One frame's boxes, by falling score. The first part is the whole view's, and `regions` has each part's xyxy.

    A box that a tile's edge cuts gives way to a whole one around it, or else is joined with the other pieces.
    A box under its class's threshold, which only the tracker wants, never changes one that is reported.
    """
    view = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    xyxy, score, class_id = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("xyxy", "score", "class_id")
    )
    order, non_finite = np.argsort(-score, kind="stable"), sum(part.non_finite for part in parts)
    boxes = replace(parts[0], xyxy=xyxy, score=score, class_id=class_id, non_finite=non_finite)[order]
    view, xyxy = view[order], boxes.xyxy
    region = regions[view]
    margin = (np.tile(region[:, 2:] - region[:, :2], 2) * _EDGE_SHARE + 1).astype(np.float32)
    is_cut = ((np.abs(xyxy - region) < margin) & (region != regions[0])).any(axis=1)
    # Each view has had its own NMS.
    rivals = ((boxes.class_id[:, None] == boxes.class_id) | is_agnostic) & (view[:, None] != view)
    is_kept = np.ones(len(boxes), bool)
    cut, whole = np.flatnonzero(is_cut), np.flatnonzero(~is_cut)
    inside = _area(_common(xyxy[cut, None], xyxy[whole])) > _INSIDE * _area(xyxy[cut, None])
    is_weak = boxes.score < thresholds[boxes.class_id]
    inside &= is_weak[whole] <= is_weak[cut, None]
    is_kept[cut] = ~(inside & rivals[np.ix_(cut, whole)]).any(axis=1)
    _join_pieces(
        xyxy, np.flatnonzero(is_cut & is_kept), region, margin, rivals & (is_weak[:, None] == is_weak), is_kept
    )
    beats = np.triu(rivals & (pairwise_iou(xyxy, xyxy) > nms_iou))
    for row in np.flatnonzero(beats.any(axis=1)):
        if is_kept[row]:
            is_kept &= ~beats[row]
    return boxes[is_kept]


def _join_pieces(
    xyxy: Boxes, pieces: NDArray[np.intp], region: Boxes, margin: Boxes, rivals: Flags, is_kept: Flags
) -> None:
    """Grows each object's best piece over the others. Pieces belong together if they agree where both tiles see."""
    # The margin gives tiles that only touch something in common.
    outwards = margin[pieces] * np.array([-1, -1, 1, 1], np.float32)
    grown, seen = xyxy[pieces] + 2 * outwards, region[pieces] + outwards
    by_both = _common(seen[:, None], seen)
    first, second = _common(grown[:, None], by_both), _common(grown, by_both)
    shared = _area(_common(first, second))
    agree = (shared > _SAME_IN_OVERLAP * (_area(first) + _area(second) - shared)) & rivals[np.ix_(pieces, pieces)]
    group = np.arange(len(pieces))
    for one, other in np.argwhere(np.triu(agree)):
        best, rest = sorted((group[one], group[other]))
        if best != rest:
            group[group == rest] = best
            both = xyxy[pieces[[best, rest]]]
            xyxy[pieces[best]] = (*both[:, :2].min(axis=0), *both[:, 2:].max(axis=0))
            is_kept[pieces[rest]] = False


def _common(first: Boxes, second: Boxes) -> Boxes:
    corners = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate(corners, axis=-1)


def _area(xyxy: Boxes) -> Boxes:
    return (xyxy[..., 2:] - xyxy[..., :2]).clip(0).prod(axis=-1)
