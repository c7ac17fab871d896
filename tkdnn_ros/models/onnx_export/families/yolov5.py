"""YOLOv5 and v7: rows of centre, size, objectness and class scores."""

from tkdnn_ros.models.head import Head, Level, View
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.tables import best_class_head, decoded_priors
from tkdnn_ros.models.preprocess import Preprocess


def letterbox(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, resize="letterbox")


def objectness_head(export: Export) -> Head | None:
    """The head for rows of a decoded box, its objectness and its class scores."""
    table = export.table()
    if table is None or table.shape[1] < 6:
        return None
    columns = table.shape[1]
    boxes, objectness, scores = (View(table.name, first, cell_stride=columns) for first in (0, 4, 5))
    level = Level(decoded_priors(export, table), boxes, scores, objectness)
    return Head((level,), tuple(range(columns - 5)), corners=table.holds_corners)


FAMILY = Family(
    ("yolov5", "yolov7"), "[N, 5+C]", letterbox, lambda export: best_class_head(export) or objectness_head(export)
)
