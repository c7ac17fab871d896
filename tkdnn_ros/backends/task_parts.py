"""Takes masks, keypoints and angles out of a network's outputs, so that the engine check can judge each by itself.

In a table of boxes, the spread of the pixel coordinates would hide any error in them.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.cpu.decode import decode, read_extras
from tkdnn_ros.backends.interface import Selection, Tensors
from tkdnn_ros.models.head import Head, Nms
from tkdnn_ros.models.head_values import Floats, decode_boxes, read_map, read_view
from tkdnn_ros.perception.matching import pairwise_iou

Rows = NDArray[np.intp]

_FAINT, _SURE = 0.1, 0.5
_SAME_BOX = 0.9


def task_parts(actual: Sequence[Tensors], expected: Sequence[Tensors], head: Head) -> tuple[Tensors, Tensors]:
    """For each side, the values of all pictures by what they are. A head with boxes alone, or none, has no parts."""
    sides: tuple[dict[str, list[Floats]], ...] = (defaultdict(list), defaultdict(list))
    if head.levels and (head.extras or head.map):
        for pair in zip(actual, expected, strict=True):
            for side, outputs, rows in zip(sides, pair, _same_rows(*pair, head), strict=True):
                for name, values in _parts(outputs, head, rows).items():
                    if values.size:
                        side[name].append(values.ravel())
    ours, theirs = ({name: np.concatenate(values) for name, values in side.items()} for side in sides)
    return ours, theirs


def _same_rows(actual: Tensors, expected: Tensors, head: Head) -> tuple[Rows, Rows]:
    """The rows that are one prediction on both sides. Ranked rows change places, so their boxes pair them."""
    if head.nms is not Nms.NONE:
        return np.arange(head.rows), np.arange(head.rows)
    selection = Selection(_FAINT, 1.0, head.rows, np.array(head.class_ids, np.int32))
    ours, theirs = decode(actual, head, selection), decode(expected, head, selection)
    sure = theirs.score >= _SURE
    overlaps = pairwise_iou(theirs.xyxy[sure], ours.xyxy) * (theirs.class_id[sure, None] == ours.class_id)
    paired = np.flatnonzero(overlaps.max(axis=1, initial=0) > _SAME_BOX)
    return ours.row[[overlaps[index].argmax() for index in paired]], theirs.row[sure][paired]


def _parts(outputs: Tensors, head: Head, rows: Rows) -> dict[str, Floats]:
    level, extras = head.levels[0], read_extras(outputs, head, rows)
    table = level.boxes.output
    if head.map and head.extras:
        return {f"{table} (mask coefficients)": extras, f"{head.map.output} (prototypes)": read_map(outputs, head.map)}
    if head.map:
        return {f"{head.map.output} (of confident boxes)": read_map(outputs, head.map)[rows]}
    if head.task == "obb":
        return {f"{table} (angles)": extras}
    boxes = decode_boxes(read_view(outputs, level, level.boxes, rows, 4), level.priors[rows], head)
    points = extras.reshape(len(rows), head.extra_count // head.point_size, head.point_size)
    from_centre = points[..., :2] * level.priors[0, 2:4] - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    return {f"{table} (keypoints)": from_centre, f"{table} (keypoints' scores)": points[..., 2:]}
