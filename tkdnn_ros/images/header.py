"""Reads a compressed image's header, so that a huge one is refused before it is decoded."""

import struct
from io import BytesIO

from PIL import Image

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import MAX_SIDE, check_size

UNREADABLE = (OSError, ValueError, SyntaxError, struct.error)
"""What Pillow raises for data that it cannot read."""
_PNG_CHUNK = struct.Struct(">I4s4x")  # its length and its kind, and room for its checksum


def read_header(data: bytes) -> Image.Image:
    """The image's format, size and tags. Its pixels are not decoded."""
    try:
        header = Image.open(BytesIO(data))
    except Image.DecompressionBombError as error:
        raise BadFrameError(f"the picture is too large; each side must be 1 to {MAX_SIDE} px.") from error
    except UNREADABLE as error:
        raise BadFrameError("the data is no image, or is cut off in its header. Use JPEG, PNG or TIFF.") from error
    check_size(*header.size)
    return header


def is_whole_png(data: bytes | memoryview) -> bool:
    """Whether the chunks lead to the last one. OpenCV allocates what a damaged length claims, up to 4 GB."""
    at = 8
    while at + _PNG_CHUNK.size <= len(data):
        length, kind = _PNG_CHUNK.unpack_from(data, at)
        if kind == b"IEND":
            return length == 0
        at += _PNG_CHUNK.size + length
    return False
