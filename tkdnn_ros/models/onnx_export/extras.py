"""The heads of YOLOs whose rows end in a mask's coefficients, in keypoints or in an angle."""

from dataclasses import replace
from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Head, Level, Map, Nms, View, scaling_priors
from tkdnn_ros.models.onnx_export.families import yolov5, yolov8, yolov10
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.tables import MOST_RANKED_ROWS, decoded_priors
from tkdnn_ros.models.onnx_export.metadata import keypoint_shape
from tkdnn_ros.models.onnx_export.survey import Output


def head_with_extras(
    path: Path, export: Export, task: str, family: Family | None, classes: int, points: tuple[int, int] | None
) -> Head:
    """The head for `segment`, `pose` or `obb`. The numbers of classes and of extras decide between the layouts."""
    table, prototypes = export.table(), export.prototypes()
    if family not in (None, yolov5.FAMILY, yolov8.FAMILY, yolov10.FAMILY):
        raise TkdnnError(f"{path}: only a YOLO, or an RF-DETR's masks, can be read for the task {task}. Check family.")
    if table is None or (task == "segment") != (prototypes is not None):
        more = ", and the prototypes of masks" if task == "segment" else ""
        raise TkdnnError(
            f"{path}: the task {task} needs one table of boxes{more}, but the outputs are {export.describe_outputs()}. "
            "Check task, or export the model again."
        )
    count, point_size = prototypes.shape[0] if prototypes else 1, 3
    if task == "pose":
        point_count, point_size = points or keypoint_shape(export.metadata) or _only_points(path, table, classes)
        count = point_count * point_size
    head = _read_table(export, table, family, classes, count, task)
    if head is None:
        raise TkdnnError(
            f"{path}: with {classes} classes and {count} more values for the task {task}, a row has "
            f"{4 + classes + count} values ({5 + classes + count} in YOLOv5, {6 + count} end to end), but the table is "
            f"{list(table.shape)}. Use the class list that the model was trained with, and check task and family."
        )
    layout = Map(prototypes.name, prototypes.shape[0], prototypes.shape[1], prototypes.shape[2]) if prototypes else None
    return replace(head, task=task, extra_count=count, point_size=point_size, map=layout)


def _read_table(
    export: Export, table: Output, family: Family | None, classes: int, count: int, task: str
) -> Head | None:
    (first, second), class_ids = table.shape, tuple(range(classes))
    is_ultralytics = "task" in export.metadata or family in (yolov8.FAMILY, yolov10.FAMILY)
    is_yolov5 = family is yolov5.FAMILY or (not is_ultralytics and "stride" in export.metadata)
    is_ranked = second == 6 + count and first <= MOST_RANKED_ROWS and not is_yolov5

    def column(number: int) -> View:
        return View(table.name, number, cell_stride=second)

    if first == 4 + classes + count and table.transposed and export.metadata.get("end2end") != "True":
        boxes, scores, extras = (View(table.name, number * second, second) for number in (0, 4, 4 + classes))
        return Head((Level(decoded_priors(export, table.transposed), boxes, scores),), class_ids, extras=extras)
    if is_ranked:
        priors = scaling_priors(first, *(export.size if table.is_normalised else (1, 1)))
        level = Level(priors, column(0), column(4), class_index=column(5))
        return Head((level,), class_ids, corners=task != "obb", nms=Nms.NONE, extras=column(6))
    if second == (4 if is_ultralytics else 5) + classes + count:
        objectness = None if is_ultralytics else column(4)
        level = Level(decoded_priors(export, table), column(0), column(second - count - classes), objectness)
        return Head((level,), class_ids, extras=column(second - count))
    return None


def _only_points(path: Path, table: Output, classes: int) -> tuple[int, int]:
    """The shape of the keypoints, if the values that are left over fit only one."""
    first, second = table.shape
    count = first - 4 - classes if first < second else second - 6 if first <= MOST_RANKED_ROWS else 0
    sizes = [size for size in (2, 3) if count > 0 and count % size == 0]
    if len(sizes) != 1:
        raise TkdnnError(
            f"{path}: the file does not say how many keypoints it has. "
            "Name it in a model file, with a line such as `keypoints: [17, 3]`."
        )
    return count // sizes[0], sizes[0]
