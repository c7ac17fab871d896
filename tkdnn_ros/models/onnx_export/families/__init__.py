"""The families of ONNX detectors. A new one is a module with a `FAMILY`, and an entry here."""

from tkdnn_ros.models.onnx_export.families import (
    centernet,
    detr,
    rtdetr,
    scores_boxes,
    ssd,
    yolov5,
    yolov8,
    yolov10,
    yolox,
)

FAMILIES = {
    name: module.FAMILY
    for module in (yolox, yolov5, yolov8, yolov10, detr, rtdetr, scores_boxes, ssd, centernet)
    for name in module.FAMILY.names
}
