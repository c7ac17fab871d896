"""Directions that several refusals share."""

YOLOV7 = "python export.py --weights best.pt --grid --simplify"
WITHOUT_NMS = (
    f"Export it again without NMS. Ultralytics: `yolo export model=best.pt format=onnx nms=False`. YOLOv7: `{YOLOV7}`."
)
