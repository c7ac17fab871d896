"""Cameras: what their results are called, and their messages, read with the pixels left in place."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.compressed import JpegDecode, decode_compressed, decode_jpeg_frame, is_depth_format
from tkdnn_ros.messages.cdr import CdrReader
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, COMPRESSED_VIDEO, FFMPEG_PACKET, IMAGE

_COMPRESSED = "/compressed"
_DEPTH_WORDS = re.compile(r"depth|disparity|(?<![a-z])range")
_INFRARED_WORDS = re.compile(r"(?<![a-z])(n?ir|infra(red)?|amplitude|intensity|thermal)(?![a-z])")


@dataclass(frozen=True)
class Camera:
    """An image topic, and the name of its results."""

    topic: str
    name: str
    """Its results are on `~/NAME/detections` and `~/NAME/timing`."""

    @property
    def compressed(self) -> bool:
        """Whether the node expects `CompressedImage` messages on its topic."""
        return self.topic.endswith(_COMPRESSED)

    @property
    def type(self) -> str:
        """The type of message that the node expects on its topic."""
        return COMPRESSED_IMAGE if self.compressed else IMAGE


def name_cameras(topics: Sequence[str], names: Sequence[str] = ()) -> list[Camera]:
    """The cameras on these topics. Without `names`, each is named after its topic."""
    if not topics:
        raise TkdnnError("cameras is empty. Give at least one image topic.")
    if names and len(names) != len(topics):
        raise TkdnnError(f"camera_names has {len(names)} names for {len(topics)} cameras. Give one for each.")
    cameras: dict[str, Camera] = {}
    for topic, name in zip(topics, names or map(_default_name, topics), strict=True):
        if not re.fullmatch(r"[A-Za-z_]\w*(/[A-Za-z_]\w*)*", name, re.ASCII):
            raise TkdnnError(
                f"{name!r}, the name of camera {topic}, cannot be part of a topic. "
                "Use letters, digits and underscores, with no digit first, in cameras and camera_names."
            )
        if name in cameras:
            raise TkdnnError(
                f"cameras {cameras[name].topic} and {topic} are both called {name!r}. "
                "Give each its own name in camera_names."
            )
        cameras[name] = Camera(topic, name)
    return list(cameras.values())


def header_of(message: Any) -> Header:
    """The header of a message from rclpy or from rosbags."""
    return Header(message.header.stamp.sec, message.header.stamp.nanosec, message.header.frame_id)


def is_depth(message: Any, topic: str) -> bool:
    """Whether an image holds depth. Some drivers call that mono16, and then only its topic or its frame tells."""
    encoding = message.format if hasattr(message, "format") else message.encoding
    if not encoding.startswith("mono16"):
        return is_depth_format(encoding)
    # A depth camera's infrared image is mono16 too, and is often in the same frame.
    *before, after = _DEPTH_WORDS.split(topic.lower())
    is_named = bool(before) or "depth" in message.header.frame_id.lower()
    return is_named and not _INFRARED_WORDS.search(after)


def frame_of(message: Any, topic: str = "", decode_jpeg: JpegDecode = decode_jpeg_frame) -> Frame:
    """The pixels in a `sensor_msgs/Image` or `CompressedImage` from this topic. Raises `BadFrameError`."""
    if is_depth(message, topic):
        raise BadFrameError("this is a depth image. Use the camera's colour or infrared topic.")
    if hasattr(message, "format"):
        return decode_compressed(message.data, message.format, decode_jpeg)
    geometry = (message.width, message.height, message.step)
    return Frame.from_buffer(message.data, *geometry, message.encoding, bool(message.is_bigendian))


def _default_name(topic: str) -> str:
    parts = re.sub("/(compressed|ffmpeg|foxglove)$", "", topic).strip("~/").split("/")
    return "/".join(parts[:-1] or parts)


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
        height = cdr.number("I")
        width = cdr.number("I")
        if message_type == FFMPEG_PACKET:
            encoder = cdr.string()
            for code in "QBB":  # pts, flags and is_bigendian
                cdr.number(code)
            return CompressedImage(header, encoder, cdr.octets())
        return Image(header, height, width, cdr.string(), cdr.number("B"), cdr.number("I"), cdr.octets())
    except struct.error as error:
        raise BadFrameError("the message is cut off, or is no image. Fix the publisher.") from error
