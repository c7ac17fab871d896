"""DETR: logits that end in a no-object class, and normalised centres and sizes."""

from tkdnn_ros.models.detr.head import detr_head, detr_preprocess
from tkdnn_ros.models.head import Head
from tkdnn_ros.models.onnx_export.families.family import Export, Family


def _head(export: Export) -> Head | None:
    pair = export.scores_and_boxes()
    if pair is None or not pair[1].is_activated:
        return None
    logits, boxes = pair
    return detr_head(logits.name, boxes.name, logits.shape, export.size, export.labels)


FAMILY = Family(("detr",), "logits [N, C+1] and boxes [N, 4]", detr_preprocess, _head)
