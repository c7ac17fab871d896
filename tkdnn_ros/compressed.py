"""JPEG and PNG pictures, as a `sensor_msgs/CompressedImage` carries them."""

import struct
from typing import Any

import cv2
import numpy as np

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame, check_size

_JPEG = b"\xff\xd8"
_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def decode_compressed(data: Any, image_format: str = "") -> Frame:
    """`image_format` is the message's `format`, such as "rgb8; jpeg compressed bgr8"."""
    if "compressedDepth" in image_format or image_format.startswith(("16UC1", "32FC1")):
        raise BadFrameError("this is a compressed depth image. Use the camera's colour or infrared topic.")
    buffer = np.frombuffer(data, np.uint8)
    size = declared_size(buffer.data)
    if size is None:
        raise BadFrameError("the data is not a whole JPEG or PNG picture. Check the publisher's format.")
    check_size(*size)
    # Boxes refer to the pixels as the camera stored them, whatever an EXIF tag says.
    image = cv2.imdecode(buffer, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise BadFrameError("the JPEG or PNG data is corrupt. Check the publisher and the link.")
    return Frame.from_array(image)


def declared_size(data: memoryview) -> tuple[int, int] | None:
    """Width and height from a JPEG's or PNG's header, so that a huge one is refused undecoded."""
    try:
        if data[:8] == _PNG:
            width, height = struct.unpack_from(">II", data, 16)
            return width, height
        position = 2
        while data[:2] == _JPEG and data[position] == 0xFF:
            marker = data[position + 1]
            if marker in _JPEG_FRAME_MARKERS:
                height, width = struct.unpack_from(">HH", data, position + 5)
                return width, height
            is_fill_byte = marker == 0xFF
            position += 1 if is_fill_byte else 2 + struct.unpack_from(">H", data, position + 2)[0]
    except (struct.error, IndexError):
        pass
    return None
