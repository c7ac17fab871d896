"""Boxes drawn on a picture."""

import colorsys
import zlib

import cv2

from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.captions import Caption, line_width, write_captions
from tkdnn_ros.models.labels import coco_spelling

_GOLDEN_SECTION = 0.618034  # steps of this size round the hues keep consecutive ids far apart


def draw(frame: Frame, detections: Detections) -> Pixels:
    """A BGR copy of the frame with captioned boxes. Lines and text grow with the picture.

    A caption also gives the id and the range where they are known. The id is the object's, or else the track's.
    """
    canvas, captions = frame.to_bgr().copy(), []
    ids = detections.track_id if detections.object_id is None else detections.object_id
    boxes = detections.xyxy.round().astype(int).tolist()
    for row, (name, box) in enumerate(zip(detections.class_name, boxes, strict=True)):
        text, colour = f"{name} {detections.score[row]:.2f}", _class_colour(name)
        if ids is not None and ids[row] >= 0:
            text, colour = f"#{ids[row]} {text}", id_colour(int(ids[row]))
        if detections.range_m is not None and detections.range_m[row] > 0:
            text += f" {detections.range_m[row]:.1f}m"
        captions.append(Caption(text, colour, (box[0], box[1])))
    # Worst first, so that the best boxes end up on top.
    for box, caption in zip(boxes[::-1], captions[::-1], strict=True):
        cv2.rectangle(canvas, box[:2], box[2:], caption.colour, line_width(canvas))
    write_captions(canvas, captions)
    return canvas


def id_colour(number: int) -> tuple[int, ...]:
    """The BGR colour of a track or an object, as its marker has it."""
    return _light_colour(number * _GOLDEN_SECTION % 1)[::-1]


def _class_colour(name: str) -> tuple[int, ...]:
    """The same for a class under every model."""
    return _light_colour(zlib.crc32(coco_spelling(name).encode()) % 360 / 360)


def _light_colour(hue: float) -> tuple[int, ...]:
    """Light enough for black text."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1.0))
