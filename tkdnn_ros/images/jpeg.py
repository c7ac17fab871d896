"""Decodes a JPEG image, at its full size or a fraction of it, and tells a whole one from one that lacks rows."""

from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO

import numpy as np
import simplejpeg
from PIL import Image

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame, Pixels, check_size
from tkdnn_ros.images import jpeg
from tkdnn_ros.images.header import UNREADABLE, read_header

START = b"\xff\xd8"
_END = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_RESTART_INTERVAL = b"\xff\xdd\x00\x04"
_MOST_PADDING = 4096  # some cameras fill a packet up with zeros
_BLOCK = 8
_GREY = 128
_LOSS = ("premature end of data", "instead of RST", "bad Huffman code", "bad arithmetic code")
"""The warnings of libjpeg that mean lost pixels. Its others, as of stray bytes, do not."""
_CUT_OFF = "the JPEG data is cut off, or lacks rows. Check the publisher and the link."

Decode = Callable[[memoryview], Frame]
"""Turns a JPEG's data into a frame, or raises `BadFrameError`."""

_FACTORS = (8, 4, 2)


def decode_frame(data: memoryview) -> Frame:
    """The image as a frame in host memory."""
    return Frame.from_array(decode_jpeg(data))


def size_if_tidy(data: memoryview) -> tuple[int, int] | None:
    """The width and height of a colour or grey JPEG whose header is sound, and which ends as it should."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    check_size(width, height)
    has_end = bytes(data[-_MOST_PADDING:]).rstrip(b"\0").endswith(_END)
    return (width, height) if has_end and colours in ("YCbCr", "Gray") else None


def has_restarts(data: memoryview) -> bool:
    """Whether it may have restart markers, with which a decoder finds its place again after a gap."""
    return _RESTART_INTERVAL in bytes(data)


def decode_smaller(data: memoryview, width: int, height: int, factor: int) -> Pixels | None:
    """The image as BGR, with its sides divided by 2, 4 or 8 and rounded up. None if libjpeg complains at all."""
    rows = -(-height // factor)
    columns = -(-width // factor)
    try:
        pixels = simplejpeg.decode_jpeg(data, "BGR", min_height=rows, min_width=columns)
    except ValueError:
        return None
    return pixels if pixels.shape[:2] == (rows, columns) else None


def decode_jpeg(data: memoryview) -> Pixels:
    """The image as BGR, as it is stored."""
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


@dataclass(frozen=True, eq=False)
class ShrunkFrame(Frame):
    """Its `width` and `height` are the source's, and so are its results. Only `rows` holds the smaller image."""

    factor: int = 1
    source: bytes = b""

    def to_bgr(self) -> Pixels:
        """The image at its full size, which is decoded anew."""
        return jpeg.decode_jpeg(memoryview(self.source))

    def small_bgr(self) -> Pixels:
        """The smaller image, as (height, width, 3)."""
        return self.rows.reshape(len(self.rows), -1, 3)


def decode_shrunk(data: memoryview, largest: Callable[[int, int], float]) -> Frame:
    """The image, shrunk by at most `largest(width, height)`. Raises `BadFrameError`."""
    if size := jpeg.size_if_tidy(data):
        limit = largest(*size)
        factor = next((each for each in _FACTORS if each <= limit), 1)
        if factor > 1 and (pixels := jpeg.decode_smaller(data, *size, factor)) is not None:
            return ShrunkFrame(pixels.reshape(len(pixels), -1), *size, "bgr8", factor=factor, source=bytes(data))
    return jpeg.decode_frame(data)
