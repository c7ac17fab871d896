"""The families of ONNX detectors. A new one is a module with a `FAMILY`, and an entry here."""

from tkdnn_ros.models.onnx_export.families import (
    centernet,
    detr,
    dfine,
    rfdetr,
    rtdetr,
    scores_boxes,
    ssd,
    yolov5,
    yolov8,
    yolov10,
    yolox,
)

_MODULES = (yolox, yolov5, yolov8, yolov10, detr, rtdetr, rfdetr, scores_boxes, ssd, centernet)
FAMILIES = {
    name: family for family in (*(module.FAMILY for module in _MODULES), *dfine.FAMILIES) for name in family.names
}
