"""YOLOv8, v9, 11 and 12: columns of centre, size and class scores, or the same transposed."""

from tkdnn_ros.models.head import Head, Level, View
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.tables import best_class_head, decoded_priors
from tkdnn_ros.models.onnx_export.families.yolov5 import letterbox


def _head(export: Export) -> Head | None:
    table = export.table()
    if table is None or table.transposed is None:
        return None
    first, second = table.shape
    # There are more predictions than classes, but in a tiny network, which its class list gives away.
    is_transposed = first > second and first - 4 != len(export.labels or ())
    by_prediction = table if is_transposed else table.transposed
    rows, channels = by_prediction.shape
    if channels < 5:
        return None
    step, cell_stride = (1, channels) if is_transposed else (rows, 1)
    boxes, scores = (View(table.name, start * step, step, cell_stride) for start in (0, 4))
    level = Level(decoded_priors(export, by_prediction), boxes, scores)
    return Head((level,), tuple(range(channels - 4)), corners=by_prediction.holds_corners)


FAMILY = Family(
    ("yolov8", "yolov9", "yolo11", "yolo12"),
    "[4+C, N] or [N, 4+C]",
    letterbox,
    lambda export: best_class_head(export) or _head(export),
)
