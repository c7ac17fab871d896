"""Camera messages, read from their CDR bytes with the pixels left in place."""

import struct
from dataclasses import dataclass

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.cdr import CdrReader
from tkdnn_ros.messages.results import Header


@dataclass(frozen=True)
class Image:
    header: Header
    height: int
    width: int
    encoding: str
    is_bigendian: int
    step: int
    data: memoryview


@dataclass(frozen=True)
class CompressedImage:
    header: Header
    format: str
    data: memoryview


ImageMessage = Image | CompressedImage


def read_image_message(data: memoryview, compressed: bool) -> ImageMessage:
    """The result suits `frame_of`."""
    try:
        cdr = CdrReader(data)
        header = Header(cdr.number("i"), cdr.number("I"), cdr.string())
        if compressed:
            return CompressedImage(header, cdr.string(), cdr.octets())
        height, width = cdr.number("I"), cdr.number("I")
        return Image(header, height, width, cdr.string(), cdr.number("B"), cdr.number("I"), cdr.octets())
    except struct.error as error:
        raise BadFrameError("the message is cut off, or is no image. Mend the publisher.") from error
