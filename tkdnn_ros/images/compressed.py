"""JPEG and PNG pictures, as a `sensor_msgs/CompressedImage` carries them."""

import re
import struct
from typing import Any

import cv2
import numpy as np

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame, check_size

_JPEG = b"\xff\xd8"
_PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
_JPEG_END = b"\xff\xd9"
_PNG_END = b"IEND\xaeB`\x82"
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SEGMENT_MARKERS = {0xC4, 0xCC, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE}
"""All that may come before the frame's. Past any other, a decoder could find another size than we do."""
_MAX_JPEG_SEGMENTS = 1000
_USUAL_TAIL = 64


def decode_compressed(data: Any, image_format: str = "") -> Frame:
    """`image_format` is the message's `format`, such as "rgb8; jpeg compressed bgr8"."""
    if "compressedDepth" in image_format or image_format.startswith(("16UC1", "32FC1")):
        raise BadFrameError("this is a compressed depth image. Use the camera's colour or infrared topic.")
    buffer = np.frombuffer(data, np.uint8)
    header = _read_header(buffer.data)
    if header is None:
        raise BadFrameError("the data is not a whole JPEG or PNG picture. Check the publisher's format.")
    width, height, position = header
    check_size(width, height)
    # OpenCV would fill in the missing rows with grey, and the objects in them would go unreported.
    if not _has_end(buffer.data[position:], _JPEG_END if buffer.data[:2] == _JPEG else _PNG_END):
        raise BadFrameError("the JPEG or PNG data is cut off. Check the publisher and the link.")
    # image_transport packs a Bayer mosaic as a grey picture, and names its pattern first.
    mosaic = re.match(r"(bayer_[rgb]{4}8); \w+ compressed ?(mono8|bayer\w*)?$", image_format)
    # Boxes refer to the pixels as the camera stored them, whatever an EXIF tag says.
    flags = (cv2.IMREAD_GRAYSCALE if mosaic else cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(buffer, flags)
    if image is None:
        raise BadFrameError("the JPEG or PNG data is corrupt. Check the publisher and the link.")
    return Frame.from_buffer(image, width, height, width, mosaic[1]) if mosaic else Frame.from_array(image)


def declared_size(data: memoryview) -> tuple[int, int] | None:
    """Width and height from a JPEG's or PNG's header, so that a huge one is refused undecoded."""
    header = _read_header(data)
    return header[:2] if header else None


def _read_header(data: memoryview) -> tuple[int, int, int] | None:
    """Width, height, and where they stand: in a JPEG, that is past any thumbnail."""
    try:
        if data[: len(_PNG)] == _PNG:
            width, height = struct.unpack_from(">II", data, len(_PNG))
            return width, height, len(_PNG)
        position = len(_JPEG)
        for _ in range(_MAX_JPEG_SEGMENTS if data[:2] == _JPEG else 0):
            prefix, marker, length = struct.unpack_from(">BBH", data, position)
            if prefix != 0xFF:
                break
            if marker in _JPEG_FRAME_MARKERS:
                height, width = struct.unpack_from(">HH", data, position + 5)
                return width, height, position
            if marker == 0xFF:  # a fill byte
                position += 1
            elif marker in _JPEG_SEGMENT_MARKERS:
                position += 2 + length
            else:
                break
    except struct.error:
        pass
    return None


def _has_end(data: memoryview, end: bytes) -> bool:
    """USB cameras pad their frames, so the marker need not come last."""
    return end in bytes(data[-_USUAL_TAIL:]) or end in bytes(data)
