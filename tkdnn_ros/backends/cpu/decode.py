"""One frame's raw outputs as candidates: the numpy twin of `kernels/decode.cu`."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.models.head import IGNORED, Head, HeadLevel, Tensor, activate, decode_boxes, read_view


@dataclass(frozen=True)
class Candidates:
    """Each (box, class) that passes the threshold, in the order of rows and then channels."""

    xyxy: Tensor
    """In the pixels of the network's input."""
    score: Tensor
    class_id: NDArray[np.int32]
    non_finite: int
    row: NDArray[np.intp]
    """Within its level."""


def decode(outputs: Tensors, head: Head, nms_config: NmsConfig) -> Candidates:
    """Finds each box and class in one frame's outputs that the NMS settings admit."""
    with np.errstate(over="ignore", invalid="ignore"):  # such values are dropped and counted
        parts = [_decode_level(outputs, head, level, nms_config) for level in head.levels]
    return Candidates(
        np.concatenate([part.xyxy for part in parts]),
        np.concatenate([part.score for part in parts]),
        np.concatenate([part.class_id for part in parts]),
        sum(part.non_finite for part in parts),
        np.concatenate([part.row for part in parts]),
    )


def read_extras(outputs: Tensors, head: Head, rows: NDArray[np.intp]) -> Tensor:
    """The coefficients, keypoints or angle of some rows."""
    if head.extras is None:
        return np.zeros((len(rows), 0), np.float32)
    return read_view(outputs, head.levels[0], head.extras, rows, head.extra_count)


def _decode_level(outputs: Tensors, head: Head, level: HeadLevel, nms_config: NmsConfig) -> Candidates:
    read = partial(read_view, outputs, level)
    threshold = np.float32(nms_config.threshold)
    rows = np.arange(len(level.priors))
    objectness = np.ones((len(rows), 1), np.float32)
    non_finite = 0
    if level.objectness is not None:
        raw = read(level.objectness, rows)
        objectness = activate(head.objectness_activation, raw)
        non_finite += int((~np.isfinite(raw)).sum())
        rows = np.flatnonzero(np.isfinite(raw) & (objectness >= threshold))

    channel_count = len(head.class_ids)
    raw = read(level.scores, rows, 1 if level.class_index else channel_count)
    scores = objectness[rows] * activate(head.score_activation, raw)
    sound = np.asarray(np.isfinite(raw).all(axis=1))
    class_ids = np.broadcast_to(nms_config.class_ids, (len(rows), channel_count))
    if level.class_index is not None:
        channel = read(level.class_index, rows)
        in_range = (channel >= 0) & (channel < channel_count)
        sound &= in_range[:, 0]
        class_ids = nms_config.class_ids[np.where(in_range, channel, 0).astype(int)]
    passes = sound[:, None] & (scores >= threshold) & (scores > 0) & (class_ids != IGNORED)

    boxes = decode_boxes(read(level.boxes, rows, 4), level.priors[rows], head)
    bad_box = passes.any(axis=1) & ~np.isfinite(boxes).all(axis=1)
    boxes[:, 2:] = np.maximum(boxes[:, :2], boxes[:, 2:])  # a planner must never get a negative size
    row, column = np.nonzero(passes & ~bad_box[:, None])
    non_finite += int((~sound).sum() + bad_box.sum())
    return Candidates(boxes[row], scores[row, column], class_ids[row, column], non_finite, rows[row])
