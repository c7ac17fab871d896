"""Whether the boxes that two runs share have the same masks and the same keypoints."""

from collections.abc import Iterator, Mapping

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.images.instances import instances_of
from tkdnn_ros.images.masks import Flags, Masks
from tkdnn_ros.tools.compare.tolerances import Tolerances

_NEIGHBOURS = np.ones((3, 3), np.uint8)


def changed_masks(ours: Masks, theirs: Masks, partners: Mapping[int, int], tolerances: Tolerances) -> Iterator[int]:
    """The reference's rows whose mask is not that of their partner. Each mask is only what no better one covers."""
    if ours.shape[1:] != theirs.shape[1:]:
        yield from partners
        return
    numbers_a, numbers_b = instances_of(ours), instances_of(theirs)
    backwards = {b: a for a, b in partners.items()}
    for a, b in partners.items():
        places = [patch.place for patch in (ours.patches[a], theirs.patches[b]) if patch.columns]
        if not places:
            continue
        window = tuple(
            slice(min(at.start for at in axis), max(at.stop for at in axis)) for axis in zip(*places, strict=True)
        )
        seen_a, seen_b = numbers_a[window], numbers_b[window]
        is_open = ~(_lies_on_top(seen_a, a, partners, b) | _lies_on_top(seen_b, b, backwards, a))
        if _differ((seen_a == a + 1) & is_open, (seen_b == b + 1) & is_open, tolerances.min_mask_iou):
            yield a


def changed_keypoints(
    reference: Detections, candidate: Detections, partners: Mapping[int, int], tolerances: Tolerances
) -> Iterator[int]:
    """The reference's rows in which any point has moved or has been re-scored."""
    assert reference.keypoints is not None and candidate.keypoints is not None
    for a, b in partners.items():
        ours, theirs = reference.keypoints[a], candidate.keypoints[b]
        reach = max(1.0, tolerances.keypoint_tolerance * (reference.xyxy[a, 2:] - reference.xyxy[a, :2]).max())
        if not (  # NaN too
            ours.shape == theirs.shape
            and (np.linalg.norm(ours[:, :2] - theirs[:, :2], axis=1) <= reach).all()
            and (abs(ours[:, 2] - theirs[:, 2]) <= tolerances.score_tolerance).all()
        ):
            yield a


def _lies_on_top(numbers: NDArray[np.uint16], row: int, partners: Mapping[int, int], partner: int) -> Flags:
    """The pixels of masks that cover this row's in this run alone, as when two near-equal scores swap places."""
    return np.isin(numbers, [other + 1 for other in range(row) if partners.get(other, partner) >= partner])


def _differ(first: Flags, second: Flags, min_iou: float) -> bool:
    """Outlines that stay within a pixel of each other are the same, however little a thin mask then overlaps."""
    if np.count_nonzero(first & second) >= min_iou * np.count_nonzero(first | second):
        return False
    near_first, near_second = (cv2.dilate(each.view(np.uint8), _NEIGHBOURS).view(bool) for each in (first, second))
    return bool((first & ~near_second).any() or (second & ~near_first).any())
