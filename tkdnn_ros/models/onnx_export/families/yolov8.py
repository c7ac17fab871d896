"""YOLOv8, v9, 11 and 12: columns of centre, size and class scores, in pixels."""

from tkdnn_ros.models.head import Head, Level, View, scaling_priors
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.yolov5 import letterbox


def _head(export: Export) -> Head | None:
    table = export.table()
    if table is None or table.shape[0] < 5:
        return None
    channels, rows = table.shape
    boxes, scores = (View(table.name, first * rows, channel_stride=rows) for first in (0, 4))
    return Head((Level(scaling_priors(rows), boxes, scores),), tuple(range(channels - 4)))


FAMILY = Family(("yolov8", "yolov9", "yolo11", "yolo12"), "[4+C, N]", letterbox, _head)
