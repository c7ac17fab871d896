"""Reads and writes `sensor_msgs/CameraInfo`."""

import math

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cdr import CdrReader, CdrWriter
from tkdnn_ros.messages.geometry.stamped import reading
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.camera_model import CameraInfo

MAX_COEFFICIENTS = 64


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
                "Check the topic, and mend its publisher.",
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
