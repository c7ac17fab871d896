"""Boxes drawn on a picture."""

import colorsys
import zlib

import cv2

from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.labels import coco_spelling

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw(frame: Frame, detections: Detections) -> Pixels:
    """A BGR copy of the frame with captioned boxes. Lines and text grow with the picture."""
    canvas = frame.to_bgr().copy()
    size = max(frame.width, frame.height)
    line = max(1, round(size / 400))
    text_scale, text_line = max(0.35, size / 1400), max(1, round(size / 900))
    boxes = detections.xyxy.round().astype(int).tolist()
    # Worst first, so that the best captions end up on top.
    for (x1, y1, x2, y2), name, score in reversed(
        list(zip(boxes, detections.class_name, detections.score.tolist(), strict=True))
    ):
        colour = _class_colour(name)
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, line)
        caption = f"{name} {score:.2f}"
        (width, height), descent = cv2.getTextSize(caption, _FONT, text_scale, text_line)
        height += descent + 2 * line
        left = max(0, min(x1, frame.width - width - 2 * line))
        top = y1 - height if y1 >= height else y1
        cv2.rectangle(canvas, (left, top), (left + width + 2 * line, top + height), colour, cv2.FILLED)
        origin = (left + line, top + height - descent)
        cv2.putText(canvas, caption, origin, _FONT, text_scale, (0, 0, 0), text_line, cv2.LINE_AA)
    return canvas


def _class_colour(name: str) -> tuple[int, ...]:
    """Light enough for black text, and the same for a class under every model."""
    hue = zlib.crc32(coco_spelling(name).encode()) % 360 / 360
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1.0))
