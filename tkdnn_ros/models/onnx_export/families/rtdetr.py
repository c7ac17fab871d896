"""RT-DETR, as Ultralytics, its authors and `transformers` export it. It needs no NMS."""

from tkdnn_ros.models.head import Activation, Head, Level, Nms, View, scaling_priors
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.tables import MOST_RANKED_ROWS, best_class_head
from tkdnn_ros.models.onnx_export.families.yolov10 import ranked_head
from tkdnn_ros.models.preprocess import Preprocess


def _ultralytics(export: Export) -> Head | None:
    table = export.table()
    if table is None or table.shape[1] < 5 or not table.is_normalised or table.shape[0] > MOST_RANKED_ROWS:
        return None
    rows, columns = table.shape
    boxes, scores = (View(table.name, first, cell_stride=columns) for first in (0, 4))
    level = Level(scaling_priors(rows, *export.size), boxes, scores)
    older = Head((level,), tuple(range(columns - 4)), nms=Nms.NONE)
    return ranked_head(export, corners=False) or older


def authors_head(export: Export) -> Head | None:
    """The boxes are in the pixels of `orig_target_sizes`, which is bound to the input's size."""
    shapes = {output.name: output.shape for output in export.outputs}
    rows = shapes.get("scores", ())
    if len(rows) != 1 or shapes != {"labels": rows, "scores": rows, "boxes": (*rows, 4)}:
        return None
    level = Level(scaling_priors(rows[0]), View("boxes", cell_stride=4), View("scores"), class_index=View("labels"))
    return Head((level,), tuple(range(len(export.labels or ()))), corners=True, nms=Nms.NONE)


def _transformers(export: Export) -> Head | None:
    pair = export.scores_and_boxes()
    if pair is None or pair[0].is_activated or not pair[1].is_activated:
        return None
    logits, boxes = pair
    rows, classes = logits.shape
    priors = scaling_priors(rows, *export.size)
    level = Level(priors, View(boxes.name, cell_stride=4), View(logits.name, cell_stride=classes))
    return Head((level,), tuple(range(classes)), score_activation=Activation.SIGMOID, nms=Nms.NONE)


def _deepstream(export: Export) -> Head | None:
    head = best_class_head(export, Nms.NONE)
    return head if head and head.rows <= MOST_RANKED_ROWS else None


FAMILY = Family(
    ("rtdetr",),
    "[300, 4+C] or [300, 6] with normalised boxes; or labels, boxes and scores; or logits [N, C] and boxes [N, 4]",
    Preprocess,
    lambda export: _ultralytics(export) or authors_head(export) or _transformers(export) or _deepstream(export),
)
