"""The layouts that several families share: a table of decoded boxes, and each box with only its best class."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.models.head import Head, Level, Nms, View, scaling_priors
from tkdnn_ros.models.onnx_export.families.family import Export
from tkdnn_ros.models.onnx_export.survey import Output

MOST_RANKED_ROWS = 1000
"""A network that picks its own best boxes gives a few hundred. More than this are every prediction, and need NMS."""


def decoded_priors(export: Export, boxes: Output) -> NDArray[np.float32]:
    """The priors of boxes that are in pixels, or in fractions of the input as after a patch for INT8."""
    return scaling_priors(boxes.shape[0], *(export.size if boxes.spans_fractions else (1, 1)))


def best_class_head(export: Export, nms: Nms = Nms.IOU) -> Head | None:
    """The head for rows of a box, its best score and that score's class, as one table or as three outputs.

    DeepStream-Yolo's exporters write both, the former with corners and the latter with centres and sizes.
    """
    table, named = export.table(), {output.name: output for output in export.outputs}
    if table and table.shape[1] == 6 and table.last_column_whole:
        if table.last_column_peak >= 1 and len(export.labels or ()) == 1:
            return None  # that is the saturated score of a plain export's only class
        boxes, views = table, [View(table.name, first, cell_stride=6) for first in (0, 4, 5)]
    elif named.keys() == {"boxes", "scores", "classes"}:
        boxes, views = named["boxes"], [View("boxes", cell_stride=4), View("scores"), View("classes")]
        rows = boxes.shape[:1]
        if boxes.shape != (*rows, 4) or not {named["scores"].shape, named["classes"].shape} <= {rows, (*rows, 1)}:
            return None
    else:
        return None
    level = Level(decoded_priors(export, boxes), views[0], views[1], class_index=views[2])
    return Head((level,), tuple(range(len(export.labels or ()))), corners=boxes.holds_corners, nms=nms)
