"""Reads depth from a `sensor_msgs/Image`, or from a `CompressedImage` of the compressedDepth transport."""

import re
import struct
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.header import is_whole_png
from tkdnn_ros.messages.geometry.rvl import decode_rvl
from tkdnn_ros.messages.geometry.stamped import reading
from tkdnn_ros.perception.depth_image import DepthImage

MAX_DEPTH_SIDE = 4096
_TYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}
_FORMAT = re.compile(r"(\w+); ?compressedDepth(?: (png|rvl))?")
_QUANTISATION = struct.Struct("<4x2f")
_RVL_SIZE = struct.Struct("<2I")
_PNG_START = struct.Struct(">16s2I2s")
_PNG_SIGNATURE, _GREY_16_BITS = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\x10\0"


def read_depth(cdr: bytes | memoryview, is_compressed: bool) -> DepthImage:
    """The depth picture in a message. A raw one's pixels are left in place, so `cdr` must not change afterwards."""
    with reading(cdr, "depth image", "bad_depth") as (header, reader):
        if is_compressed:
            return _decompress(header.frame_id, reader.string(), reader.octets())
        height, width, encoding = reader.number("I"), reader.number("I"), reader.string()
        order, step, data = ">" if reader.number("B") else "<", reader.number("I"), reader.octets()
    if encoding not in _TYPES:
        raise _unknown(encoding)
    _check_size(width, height)
    dtype = np.dtype(order + _TYPES[encoding])
    if step < width * dtype.itemsize or len(data) < (height - 1) * step + width * dtype.itemsize:
        raise _damaged(f"{len(data)} bytes in rows of {step} do not hold {width} x {height} pixels of {encoding}")
    return DepthImage(header.frame_id, np.ndarray((height, width), dtype, data, 0, (step, dtype.itemsize)))


def _decompress(frame_id: str, image_format: str, data: memoryview) -> DepthImage:
    parts = _FORMAT.fullmatch(image_format.strip())
    if parts is None or parts[1] not in _TYPES:
        raise _unknown(image_format)
    inverse = _QUANTISATION.unpack_from(data) if parts[1] == "32FC1" else None
    packed = data[_QUANTISATION.size :]
    if parts[2] == "rvl":
        width, height = _RVL_SIZE.unpack_from(packed)
        _check_size(width, height)
        pixels = decode_rvl(packed[_RVL_SIZE.size :], width, height)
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
        f"{encoding[:60]!r} is not depth. Use a topic of 16UC1, mono16 or 32FC1, raw or through compressedDepth.",
    )


def _damaged(fault: str) -> GeometryError:
    return GeometryError("bad_depth", f"the depth image cannot be read: {fault}. Mend its publisher.")
