"""Messages that are small enough to watch over Wi-Fi: a JPEG, and boxes to draw over the camera's own picture."""

import cv2
import numpy as np

from tkdnn_ros.detections import Detections
from tkdnn_ros.drawing import box_colours
from tkdnn_ros.frame import Pixels
from tkdnn_ros.messages.cdr import CdrWriter
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.matching import box_corners

_JPEG_QUALITY = 80
_LINE_LIST, _ADD = 2, 0
_LINE_WIDTH = 3.0
_LINE_ENDS = [0, 1, 1, 2, 2, 3, 3, 0]  # of a box's corners


def encode_jpeg_image(header: Header, pixels: Pixels) -> bytes:
    """A `sensor_msgs/CompressedImage` of a BGR picture, as image_transport would send it."""
    data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.string("bgr8; jpeg compressed bgr8")
    writer.pack("I", data.size)
    return writer.finish() + data.tobytes()


def encode_overlay(header: Header, detections: Detections) -> bytes:
    """A `visualization_msgs/ImageMarker` with four lines for each box, in pixels of the source image."""
    points = np.zeros((len(detections), len(_LINE_ENDS), 3), "<f8")
    points[..., :2] = box_corners(detections)[:, _LINE_ENDS]
    colours = np.ones((len(detections), len(_LINE_ENDS), 4), "<f4")
    colours[..., :3] = np.reshape(box_colours(detections), (-1, 1, 3))[..., ::-1] / 255
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.string("boxes")
    writer.pack("i", 0, _LINE_LIST, _ADD)
    writer.pack("d", 0, 0, 0)  # position
    writer.pack("f", _LINE_WIDTH, 1, 1, 1, 1)  # and the outline's colour, which the list of colours beats
    writer.pack("B", 0)  # not filled
    writer.pack("f", 0, 0, 0, 0)
    writer.pack("i", 0, 0)  # no lifetime
    for rows in (points, colours):
        writer.pack("I", len(detections) * len(_LINE_ENDS))
        writer.raw(rows.tobytes(), rows.itemsize if rows.size else 1)
    return writer.finish()
