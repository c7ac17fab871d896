"""Reads depth from a `sensor_msgs/Image`, or from a `CompressedImage`: compressedDepth, or a plain 16-bit PNG."""

import re
import struct
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.compressed import is_whole_png
from tkdnn_ros.messages.geometry import reading
from tkdnn_ros.perception.depth_image import DepthImage

MAX_DEPTH_SIDE = 4096
_TYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}
_FORMAT = re.compile(r"(\w+); ?compressedDepth(?: (png|rvl))?")
_QUANTISATION = struct.Struct("<4x2f")
_RVL_SIZE = struct.Struct("<2I")
_PNG_START = struct.Struct(">16s2I2s")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_GREY_16_BITS = b"\x10\0"
_MOST_NIBBLES = 9  # of one number: enough to count the pixels of the largest picture
_MOST_BYTES_A_PIXEL = 4


def read_depth(cdr: bytes | memoryview, is_compressed: bool) -> DepthImage:
    """The depth picture in a message. A raw one's pixels are left in place, so `cdr` must not change afterwards."""
    with reading(cdr, "depth image", "bad_depth") as (header, reader):
        if is_compressed:
            return _decompress(header.frame_id, reader.string(), reader.octets())
        height = reader.number("I")
        width = reader.number("I")
        encoding = reader.string()
        order = ">" if reader.number("B") else "<"
        step = reader.number("I")
        data = reader.octets()
    if encoding not in _TYPES:
        raise _unknown(encoding)
    _check_size(width, height)
    dtype = np.dtype(order + _TYPES[encoding])
    if step < width * dtype.itemsize or len(data) < (height - 1) * step + width * dtype.itemsize:
        raise _damaged(f"{len(data)} bytes in rows of {step} do not hold {width} x {height} pixels of {encoding}")
    return DepthImage(header.frame_id, np.ndarray((height, width), dtype, data, 0, (step, dtype.itemsize)))


def _decompress(frame_id: str, image_format: str, data: memoryview) -> DepthImage:
    if data[: len(_PNG_SIGNATURE)] == _PNG_SIGNATURE:  # the plain transport, whose format has many spellings
        pixels = _decode_png(data)
        if pixels is None or image_format.startswith("32F"):
            raise _damaged("its PNG data is not whole, or is not millimetres in 16-bit grey")
        return DepthImage(frame_id, pixels)
    parts = _FORMAT.fullmatch(image_format.strip())
    if parts is None or parts[1] not in _TYPES:
        raise _unknown(image_format)
    inverse = _QUANTISATION.unpack_from(data) if parts[1] == "32FC1" else None
    packed = data[_QUANTISATION.size :]
    if parts[2] == "rvl":
        width, height = _RVL_SIZE.unpack_from(packed)
        _check_size(width, height)
        pixels = _decode_rvl(packed[_RVL_SIZE.size :], width, height)
    else:
        pixels = _decode_png(packed)
    if pixels is None:
        raise _damaged(f"its {(parts[2] or 'png').upper()} data is cut off or corrupt")
    return DepthImage(frame_id, pixels, inverse)


def _decode_png(data: memoryview) -> NDArray[Any] | None:
    signature, width, height, pixel_type = _PNG_START.unpack_from(data)
    if signature != _PNG_SIGNATURE or pixel_type != _GREY_16_BITS or not is_whole_png(data):
        return None
    _check_size(width, height)
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)


def _decode_rvl(data: memoryview, width: int, height: int) -> NDArray[np.uint16] | None:
    """The picture in a stream of A. D. Wilson's "Fast Lossless Depth Image Compression" (2017), or None if damaged.

    The stream is a row of numbers: how many pixels are empty, how many are filled, a difference for each filled one,
    and so on. Each number is a few nibbles of three bits, lowest first, whose fourth bit says that another follows.
    """
    total = width * height
    numbers = _rvl_numbers(data[: _MOST_BYTES_A_PIXEL * (total + 1)])
    # Only this walk from run to run cannot be done on whole arrays.
    listed = numbers.data
    starts = []
    at = 0
    pixels = 0
    while pixels < total:
        if at + 1 >= len(listed):
            return None
        filled = listed[at + 1]
        run = listed[at] + filled
        if run == 0:
            return None
        starts.append(at)
        at += 2 + filled
        pixels += run
    if pixels > total or at > len(numbers):
        return None
    counts = np.add.outer(starts, [0, 1]).ravel()
    zigzag = np.delete(numbers[:at], counts)
    picture = np.zeros(total, np.uint16)
    is_filled = np.repeat(np.tile([False, True], len(starts)), numbers[counts])
    picture[is_filled] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1), dtype=np.uint16)
    return picture.reshape(height, width)


def _rvl_numbers(data: memoryview) -> NDArray[np.int32]:
    """The stream's numbers, up to the first that is too long."""
    octets = np.frombuffer(data, "<u4", len(data) // 4).astype(">u4").view(np.uint8)  # words fill from the top
    nibbles = np.zeros(2 * len(octets) + 1, np.uint8)  # a zero leads, so that each nibble has one before it
    nibbles[1::2] = octets >> 4
    nibbles[2::2] = octets & 15
    last = np.flatnonzero(nibbles[1:] < 8)
    numbers = nibbles[1:].take(last).astype(np.int32)
    longer = np.flatnonzero(nibbles.take(last) >= 8)
    for back in range(1, _MOST_NIBBLES):
        at = last.take(longer) - back
        numbers[longer] = numbers.take(longer) << 3 | nibbles[1:].take(at) & 7
        longer = longer.compress(nibbles.take(at) >= 8)
    return numbers[: longer[0]] if len(longer) else numbers


def _check_size(width: int, height: int) -> None:
    if not (0 < width <= MAX_DEPTH_SIDE and 0 < height <= MAX_DEPTH_SIDE):
        raise GeometryError(
            "bad_depth",
            f"the depth image is {width} x {height} px, and each side must be 1 to {MAX_DEPTH_SIDE} px. "
            "Set another resolution in the camera's driver.",
        )


def _unknown(encoding: str) -> GeometryError:
    return GeometryError(
        "bad_depth",
        f"{encoding[:60]!r} is not depth. Use a topic of 16UC1, mono16 or 32FC1, raw, as PNG or compressedDepth.",
    )


def _damaged(fault: str) -> GeometryError:
    return GeometryError("bad_depth", f"the depth image cannot be read: {fault}. Fix its publisher.")
