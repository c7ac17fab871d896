"""YOLOv10 and 26: the best boxes as corners, a score and a class. They need no NMS."""

from dataclasses import replace

from tkdnn_ros.models.head import Head, Nms, scaling_priors
from tkdnn_ros.models.onnx_export.families import yolov8
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.tables import MOST_RANKED_ROWS, best_class_head
from tkdnn_ros.models.onnx_export.families.yolov5 import letterbox


def ranked_head(export: Export, corners: bool) -> Head | None:
    """The head for one table of the best boxes. They can lie anywhere, so their values do not show their form."""
    table, head = export.table(), best_class_head(export, Nms.NONE)
    if table is None or head is None or head.rows > MOST_RANKED_ROWS:
        return None
    priors = scaling_priors(head.rows, *(export.size if table.is_normalised else (1, 1)))
    return replace(head, levels=(replace(head.levels[0], priors=priors),), corners=corners)


def _head(export: Export) -> Head | None:
    # These models have a second head, for use with NMS, which can be exported instead.
    return ranked_head(export, corners=True) or yolov8.FAMILY.head(export)


FAMILY = Family(("yolov10", "yolo26"), "[300, 6] or [4+C, N]", letterbox, _head)
