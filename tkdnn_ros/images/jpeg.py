"""Decodes a JPEG picture, and tells a whole one from one that lacks rows."""

from io import BytesIO

import numpy as np
import simplejpeg
from PIL import Image

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Pixels, check_size
from tkdnn_ros.images.header import UNREADABLE, read_header

START = b"\xff\xd8"
_END = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_RESTART_INTERVAL = b"\xff\xdd\x00\x04"
_BLOCK = 8
_GREY = 128
_LOSS = ("premature end of data", "instead of RST", "bad Huffman code", "bad arithmetic code")
"""The warnings of libjpeg that mean lost pixels. Its others, as of stray bytes, do not."""
_CUT_OFF = "the JPEG data is cut off, or lacks rows. Check the publisher and the link."


def decode_jpeg(data: memoryview) -> Pixels:
    """The picture as BGR, as it is stored."""
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        check_size(width, height)
        return simplejpeg.decode_jpeg(data, "BGR")
    except (ValueError, KeyError) as complaint:
        if any(words in str(complaint) for words in _LOSS):
            raise BadFrameError(_CUT_OFF) from complaint
    return _decode_untidy(bytes(data))


def _decode_untidy(data: bytes) -> Pixels:
    """Decodes a JPEG that has a harmless flaw. libjpeg reports only its first warning, which may hide a loss."""
    is_progressive = read_header(data).info.get("progressive")
    end = data.find(_END, data.rfind(_START_OF_SCAN))
    if end < 0 and is_progressive:  # its last scans may be gone, and no pixel would show that
        raise BadFrameError(_CUT_OFF)
    body = data if end < 0 else data[:end]
    pixels = _decode_leniently(body + _END)
    # libjpeg paints what it lacks grey. Unlike real grey, that changes when it is given more data.
    has_grey = (pixels[:, -_BLOCK // 2 :] == _GREY).all(axis=(1, 2))[_BLOCK // 2 :: _BLOCK].any()
    if (has_grey or end < 0) and not np.array_equal(pixels, _decode_leniently(body + b"\x55" * 256 + _END)):
        raise BadFrameError(_CUT_OFF)
    if has_grey and _RESTART_INTERVAL in body:  # with restart markers, the gap can be in the middle
        raise BadFrameError(_CUT_OFF)
    return pixels


def _decode_leniently(data: bytes) -> Pixels:
    try:
        return np.ascontiguousarray(np.asarray(Image.open(BytesIO(data)).convert("RGB"))[..., ::-1])
    except UNREADABLE as error:
        raise BadFrameError("the JPEG data is corrupt. Check the publisher and the link.") from error
