"""YOLOv5 and v7: rows of centre, size, objectness and class scores, in pixels."""

from tkdnn_ros.models.head import Head, Level, View, scaling_priors
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.preprocess import Preprocess


def letterbox(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, resize="letterbox")


def _head(export: Export) -> Head | None:
    table = export.table()
    if table is None or table.shape[1] < 6:
        return None
    rows, columns = table.shape
    boxes, objectness, scores = (View(table.name, first, cell_stride=columns) for first in (0, 4, 5))
    return Head((Level(scaling_priors(rows), boxes, scores, objectness),), tuple(range(columns - 5)))


FAMILY = Family(("yolov5", "yolov7"), "[N, 5+C]", letterbox, _head)
