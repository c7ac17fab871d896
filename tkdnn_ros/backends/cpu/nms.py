"""Greedy per-class NMS and the way back to source pixels: the numpy twin of `kernels/nms.cuh`."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.cpu.decode import Candidates
from tkdnn_ros.backends.interface import NmsConfig
from tkdnn_ros.models.head import Head, Nms, Tensor
from tkdnn_ros.models.preprocess import Placement
from tkdnn_ros.perception.oriented import bounds, folded, oriented_iou


def best_boxes(
    candidates: Candidates, head: Head, nms_config: NmsConfig, angles: Tensor | None = None
) -> NDArray[np.intp]:
    """The indices of the candidates that survive, by falling score. Of equal scores, the earlier wins.

    With a column of `angles`, each box is turned about its centre.
    """
    waiting = np.argsort(-candidates.score, kind="stable")[: head.max_candidates]
    if head.nms is Nms.NONE and not nms_config.is_agnostic:
        return waiting[: nms_config.max_detections]
    kept: list[int] = []
    boxes = candidates.xyxy
    measure = partial(_overlap, head=head)
    if angles is not None:
        boxes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles])
        measure = partial(oriented_iou)
    while len(waiting) and len(kept) < nms_config.max_detections:
        best = waiting[0]
        waiting = waiting[1:]
        kept.append(best)
        rivals = np.flatnonzero((candidates.class_id[waiting] == candidates.class_id[best]) | nms_config.is_agnostic)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):  # NaN suppresses nothing
            overlap = measure(boxes[best], boxes[waiting[rivals]])
        waiting = np.delete(waiting, rivals[overlap > np.float32(nms_config.nms_iou)])
    return np.array(kept, np.intp)


def to_source(xyxy: Tensor, place: Placement, width: int, height: int) -> Tensor:
    """Maps boxes from the network's input to the pixels of an image of this size, and clips them to it."""
    offset = np.array([place.left, place.top] * 2, np.float32)
    scale = np.array([place.scale_x, place.scale_y] * 2, np.float32)
    with np.errstate(over="ignore"):
        return np.clip((xyxy - offset) * scale, 0, np.array([width, height] * 2, np.float32))


def oriented_to_source(
    xyxy: Tensor, angles: Tensor, place: Placement, width: int, height: int
) -> tuple[Tensor, Tensor]:
    """As `to_source`, for boxes that are turned about their centres: their clipped bounds, and their xywhr."""
    first = xyxy[:, :2]
    second = xyxy[:, 2:]
    origin, scale = np.array([(place.left, place.top), (place.scale_x, place.scale_y)], np.float32)
    sides = (second - first) * scale[:1]  # a letterbox has one scale
    xywhr = np.hstack([((first + second) / 2 - origin) * scale, sides, folded(angles)])
    return bounds(xywhr).clip(0, np.array([width, height] * 2, np.float32)), xywhr


def _overlap(box: Tensor, others: Tensor, head: Head) -> Tensor:
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
    iou = shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared)
    if head.nms in (Nms.IOU, Nms.NONE):
        return iou
    enclosing = np.maximum(box[2:], others[:, 2:]) - np.minimum(box[:2], others[:, :2])
    apart = ((box[:2] + box[2:]) - (others[:, :2] + others[:, 2:])) / 2
    return iou - ((apart**2).sum(axis=1) / (enclosing**2).sum(axis=1)) ** np.float32(head.nms_beta)
