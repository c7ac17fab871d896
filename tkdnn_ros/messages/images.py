"""Camera messages, read from their CDR bytes with the pixels left in place."""

import struct
from dataclasses import dataclass

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.cdr import CdrReader
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, COMPRESSED_VIDEO, FFMPEG_PACKET


@dataclass(frozen=True)
class Image:
    """A `sensor_msgs/Image`."""

    header: Header
    height: int
    width: int
    encoding: str
    is_bigendian: int
    step: int
    data: memoryview


@dataclass(frozen=True)
class CompressedImage:
    """A `sensor_msgs/CompressedImage`, or one packet of a video stream."""

    header: Header
    format: str
    data: memoryview


ImageMessage = Image | CompressedImage


def read_image_message(data: memoryview, message_type: str) -> ImageMessage:
    """Reads a message of any of the `CAMERA_TYPES`."""
    try:
        cdr = CdrReader(data)
        header = Header(cdr.number("i"), cdr.number("I"), cdr.string())
        if message_type == COMPRESSED_IMAGE:
            return CompressedImage(header, cdr.string(), cdr.octets())
        if message_type == COMPRESSED_VIDEO:
            packet = cdr.octets()
            return CompressedImage(header, cdr.string(), packet)
        height, width = cdr.number("I"), cdr.number("I")
        if message_type == FFMPEG_PACKET:
            encoder, _pts, _flags, _is_bigendian = cdr.string(), cdr.number("Q"), cdr.number("B"), cdr.number("B")
            return CompressedImage(header, encoder, cdr.octets())
        return Image(header, height, width, cdr.string(), cdr.number("B"), cdr.number("I"), cdr.octets())
    except struct.error as error:
        raise BadFrameError("the message is cut off, or is no image. Mend the publisher.") from error
