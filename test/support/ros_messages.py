"""Pictures as ROS messages, and result messages as plain data."""

from array import array

import cv2
import numpy as np

from support import toy
from support.encodings import encode
from tkdnn_ros import Detections


def image_message(pixels, encoding="bgr8", **fields):
    """An Image that holds the array's bytes. `fields` override what its shape says."""
    from sensor_msgs.msg import Image

    shape = {"height": pixels.shape[0], "width": pixels.shape[1], "step": pixels[0].nbytes}
    return Image(**{**shape, "encoding": encoding, "data": array("B", pixels.tobytes()), **fields})


def encoded_message(bgr, encoding, **layout):
    """An Image of the picture in another encoding; see `support.encodings.encode`."""
    from sensor_msgs.msg import Image

    fields = encode(bgr, encoding, **layout)
    return Image(**{**fields, "data": array("B", fields["data"])})


def compressed_message(bgr, kind="png"):
    from sensor_msgs.msg import CompressedImage

    return CompressedImage(format=kind, data=array("B", cv2.imencode(f".{kind}", bgr)[1].tobytes()))


def values_of(status):
    values = {pair.key: pair.value for pair in status.values}
    return {**values, "level": int.from_bytes(status.level, "little"), "message": status.message}


def boxes_of(message, labels):
    """A `Detection2DArray` as `Detections`."""
    boxes = [entry.bbox for entry in message.detections]
    centres = np.array([(box.center.position.x, box.center.position.y) for box in boxes]).reshape(-1, 2)
    halves = np.array([(box.size_x, box.size_y) for box in boxes]).reshape(-1, 2) / 2
    hypotheses = [entry.results[0].hypothesis for entry in message.detections]
    return Detections(
        np.hstack([centres - halves, centres + halves]),
        np.array([hypothesis.score for hypothesis in hypotheses]),
        np.array([labels.index(hypothesis.class_id) for hypothesis in hypotheses], int),
        tuple(labels),
    )


def squares_of(message, width=320, height=240):
    """The toy model's boxes as sorted (colour, column, row). Fails for a box that is not a cell, to within 1 px."""
    found = boxes_of(message, toy.LABELS)
    squares = []
    for colour, xyxy in zip(found.class_name, found.xyxy, strict=True):
        column, row = round(xyxy[0] / width * toy.GRID), round(xyxy[1] / height * toy.GRID)
        np.testing.assert_allclose(xyxy, toy.box(column, row, width, height), atol=1)
        squares.append((colour, column, row))
    return sorted(squares)
