"""YOLOv10 and 26: the best boxes as corners in pixels, a score and a class. They need no NMS."""

from tkdnn_ros.models.head import Head, Level, Nms, View, scaling_priors
from tkdnn_ros.models.onnx_export.families import yolov8
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.yolov5 import letterbox


def ranked_head(export: Export, corners: bool, scale: tuple[int, int] = (1, 1)) -> Head | None:
    """For rows of a box, its score and its class."""
    table = export.table()
    if table is None or table.shape[1] != 6 or not table.last_column_whole:
        return None
    boxes, score, class_index = (View(table.name, first, cell_stride=6) for first in (0, 4, 5))
    level = Level(scaling_priors(table.shape[0], *scale), boxes, score, class_index=class_index)
    return Head((level,), tuple(range(len(export.labels or ()))), corners=corners, nms=Nms.NONE)


def _head(export: Export) -> Head | None:
    if table := export.table():
        # These models have a second head, for use with NMS, which Ultralytics can export instead.
        return ranked_head(export, corners=True) if table.shape[1] == 6 else yolov8.FAMILY.head(export)
    return None


FAMILY = Family(("yolov10", "yolo26"), "[300, 6] or [4+C, N]", letterbox, _head)
