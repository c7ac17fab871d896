"""Reads CameraInfo, transforms, clouds and depth from CDR. Whatever is wrong with a message is a `GeometryError`."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.compressed import is_whole_png
from tkdnn_ros.messages.cdr import CdrReader, CdrWriter
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.camera_model import CameraInfo
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.scans import DepthImage, Sweep, gather_returns
from tkdnn_ros.perception.transforms import Transform

MAX_COEFFICIENTS = 64

MAX_POINTS = 1 << 23
MAX_FIELDS = 256
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))  # PointField's datatypes
_TIME_FIELDS = ("t", "time", "timestamp", "offset_time", "time_stamp")
_TIME_UNITS_S = (1.0, 1e-3, 1e-6, 1e-9)
_SWEEP_S = (0.001, 0.6)
"""How long a sweep may last. The two are less than a thousand times apart, so only one unit can fit."""

MAX_DEPTH_SIDE = 4096
_DEPTH_TYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}
_FORMAT = re.compile(r"(\w+); ?compressedDepth(?: (png|rvl))?")
_QUANTISATION = struct.Struct("<4x2f")
_RVL_SIZE = struct.Struct("<2I")
_PNG_START = struct.Struct(">16s2I2s")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_GREY_16_BITS = b"\x10\0"
_MOST_NIBBLES = 9  # of one number: enough to count the pixels of the largest image
_MOST_BYTES_A_PIXEL = 4


def read_header(cdr: bytes | memoryview) -> Header:
    """The header of any stamped message. The rest is not read."""
    with reading(cdr, "stamped message", "bad_header") as (header, _):
        return header


@contextmanager
def reading(cdr: bytes | memoryview, kind: str, cause: str) -> Iterator[tuple[Header, CdrReader]]:
    """Gives a message's header and a reader of what follows it, and reports data that ends too soon."""
    try:
        reader = CdrReader(memoryview(cdr))
        yield Header(reader.number("i"), reader.number("I"), reader.string()), reader
    except struct.error as error:
        raise GeometryError(
            cause, f"the message is cut off, or is no {kind}. Check the topic, and fix its publisher."
        ) from error


def read_camera_info(cdr: bytes | memoryview) -> CameraInfo:
    """The calibration in a message. `CameraModel.of` judges whether it can be used."""
    with reading(cdr, "CameraInfo", "bad_camera_info") as (header, reader):
        height = reader.number("I")
        width = reader.number("I")
        model = reader.string()
        count = reader.number("I")
        if count > MAX_COEFFICIENTS:
            raise GeometryError(
                "bad_camera_info",
                f"the CameraInfo has {count} distortion coefficients, and the limit is {MAX_COEFFICIENTS}. "
                "Check the topic, and fix its publisher.",
            )
        d, k, r, p = (_doubles(reader, length) for length in (count, 9, 9, 12))
        bin_x, bin_y, left, top, roi_height, roi_width = (reader.number("I") for _ in range(6))
    roi = left, top, roi_width, roi_height
    return CameraInfo(header.frame_id, width, height, model, d, k, r, p, (bin_x, bin_y), roi)


def encode_camera_info(header: Header, info: CameraInfo) -> bytes:
    """A message with this calibration."""
    left, top, width, height = info.roi
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", info.height, info.width)
    writer.string(info.distortion_model)
    writer.pack("I", len(info.d))
    writer.pack("d", *info.d, *info.k, *info.r, *info.p)
    writer.pack("I", *info.binning, left, top, height, width)
    writer.pack("?", False)  # do_rectify
    return writer.finish()


def _doubles(reader: CdrReader, count: int) -> tuple[float, ...]:
    # Tuples that hold the very same NaN object are equal, so a broken calibration is cached like any other.
    return tuple(math.nan if math.isnan(number) else number for number in reader.doubles(count))


def read_transforms(cdr: bytes | memoryview) -> list[Transform]:
    """The transforms of a `tf2_msgs/TFMessage`. Raises `GeometryError` for any other bytes."""
    try:
        reader = CdrReader(memoryview(cdr))
        return [_read_transform(reader) for _ in range(reader.number("I"))]
    except struct.error as error:
        message = "a message of transforms is no valid tf2_msgs/msg/TFMessage. Check what published or recorded it."
        raise GeometryError("bad_transform", message) from error


def _read_transform(reader: CdrReader) -> Transform:
    stamp_ns = reader.number("i") * 1_000_000_000 + reader.number("I")
    parent = reader.string()
    child = reader.string()
    x, y, z, i, j, k, w = reader.doubles(7)
    return Transform(parent, child, stamp_ns, (x, y, z), (i, j, k, w))


def read_cloud(cdr: bytes | memoryview) -> Sweep:
    """The returns of a cloud, organised or not."""
    with reading(cdr, "PointCloud2", "bad_cloud") as (header, reader):
        height = reader.number("I")
        width = reader.number("I")
        count = reader.number("I")
        if height * width > MAX_POINTS or count > MAX_FIELDS:
            raise GeometryError(
                "bad_cloud",
                f"the cloud has {height * width} points of {count} fields, and the limits are {MAX_POINTS} and "
                f"{MAX_FIELDS}. Thin it out first, for example with a voxel filter.",
            )
        fields = {}
        for _field in range(count):
            name = reader.string()
            offset = reader.number("I")
            datatype = reader.number("B")
            reader.number("I")  # its count
            if datatype in _TYPES:
                fields[name] = offset, _TYPES[datatype]
        order = ">" if reader.number("B") else "<"
        point_step = reader.number("I")
        row_step = max(reader.number("I"), width * point_step)  # some drivers leave it zero
        data = reader.octets().toreadonly()
    if height * width == 0:
        return Sweep(np.empty((0, 3), np.float32))
    if not all(axis in fields for axis in "xyz"):
        raise GeometryError(
            "bad_cloud",
            f"the cloud needs numbers named x, y and z, but its fields are {str(list(fields))[:200]}. "
            "Use the lidar driver's Cartesian cloud.",
        )

    def column(name: str) -> NDArray[Any]:
        offset, kind = fields[name]
        dtype = np.dtype(order + kind)
        if offset + dtype.itemsize > point_step or len(data) < (height - 1) * row_step + width * point_step:
            raise GeometryError(
                "bad_cloud",
                f"the cloud's {len(data)} bytes do not hold the fields of {width} x {height} points of "
                f"{point_step} bytes. Fix its publisher.",
            )
        return np.ndarray((height, width), dtype, data, offset, (row_step, point_step))

    time_field = next((name for name in _TIME_FIELDS if name in fields), None)
    with np.errstate(all="ignore"):
        x, y, z = (column(axis).astype(np.float32, copy=False) for axis in "xyz")
        times = column(time_field).astype(np.float64, order="C").ravel() if time_field else np.empty(0)
        points = np.empty((height * width, 3), np.float32)
        kept = gather_returns(x, y, z, points, times)
        return Sweep(points[:kept], _seconds_after(header.stamp_ns / 1e9, times[:kept]))


def _seconds_after(stamp_s: float, times: Floats) -> Floats | None:
    """Turns a time field, in place, into seconds after the stamp. None if it cannot be the times of a sweep.

    No message states the unit or the origin, and each driver has its own, so both are taken from the values.
    """
    if not len(times):
        return None
    first = float(times.min())
    last = float(times.max())
    unit = next((unit for unit in _TIME_UNITS_S if _SWEEP_S[0] <= (last - first) * unit <= _SWEEP_S[1]), None)
    if unit is None:
        return None
    # They count from the stamp, from the epoch, or else by the lidar's own clock, and then the stamp is the start.
    start = first * unit
    origin = min(0.0, stamp_s, key=lambda origin: abs(start - origin))
    times -= origin / unit if abs(start - origin) <= _SWEEP_S[1] else first
    times *= unit
    return times


def read_depth(cdr: bytes | memoryview, is_compressed: bool) -> DepthImage:
    """The depth image in a message. A raw one's pixels are left in place, so `cdr` must not change afterwards."""
    with reading(cdr, "depth image", "bad_depth") as (header, reader):
        if is_compressed:
            return _decompress(header.frame_id, reader.string(), reader.octets())
        height = reader.number("I")
        width = reader.number("I")
        encoding = reader.string()
        order = ">" if reader.number("B") else "<"
        step = reader.number("I")
        data = reader.octets()
    if encoding not in _DEPTH_TYPES:
        raise _unknown(encoding)
    _check_size(width, height)
    dtype = np.dtype(order + _DEPTH_TYPES[encoding])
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
    if parts is None or parts[1] not in _DEPTH_TYPES:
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
    """The image in a stream of A. D. Wilson's "Fast Lossless Depth Image Compression" (2017), or None if damaged.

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
    image = np.zeros(total, np.uint16)
    is_filled = np.repeat(np.tile([False, True], len(starts)), numbers[counts])
    image[is_filled] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1), dtype=np.uint16)
    return image.reshape(height, width)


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
