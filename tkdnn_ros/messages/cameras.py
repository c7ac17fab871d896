"""Cameras: what their results are called, which topics carry their geometry, and their messages.

A message is read with its pixels left in place.
"""

import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.compressed import JpegDecode, decode_compressed, decode_jpeg_frame, is_depth_format
from tkdnn_ros.messages.cdr import CdrReader
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import (
    CAMERA_INFO,
    CLOUD,
    COMPRESSED_IMAGE,
    COMPRESSED_VIDEO,
    FFMPEG_PACKET,
    IMAGE,
    TRANSFORMS,
)
from tkdnn_ros.options import PipelineOptions

_COMPRESSED = "/compressed"
_DEPTH_WORDS = re.compile(r"depth|disparity|(?<![a-z])range")
_INFRARED_WORDS = re.compile(r"(?<![a-z])(n?ir|infra(red)?|amplitude|intensity|thermal)(?![a-z])")

GEOMETRY_TIMEOUT_S = 0.2
"""How long a frame's objects wait for depth, a cloud, CameraInfo or a transform. Its boxes never wait."""

_TRANSPORT = re.compile(r"/(compressed|compressedDepth|ffmpeg|foxglove|h26[45])$")
_RECTIFIED = re.compile(r"(?<![a-z])(rect(?!ang)|undist)")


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


class GeometryTopic(NamedTuple):
    """A topic by the name that it was given, and its type."""

    topic: str
    type: str


TF = GeometryTopic("/tf", TRANSFORMS)
TF_STATIC = GeometryTopic("/tf_static", TRANSFORMS)


class CameraTopics(NamedTuple):
    """What one camera needs beside the transforms."""

    info: GeometryTopic
    is_rectified: bool
    ranges: GeometryTopic | None = None
    """Its depth images or its clouds."""
    depth_info: GeometryTopic | None = None
    is_depth_rectified: bool = False
    """By the depth topic's own name."""
    is_rectified_stated: bool = False
    """Whether the option `rectified` gave `is_rectified`, and not the topic's name."""

    @property
    def topics(self) -> list[GeometryTopic]:
        """All that it has."""
        return [each for each in (self.info, self.ranges, self.depth_info) if each]

    @classmethod
    def of(cls, camera: Camera, options: PipelineOptions, full_topic: Callable[[str], str]) -> "CameraTopics":
        """The topics that the options ask for. `full_topic` gives a topic's full name."""
        is_stated = options.rectified != "auto"
        inputs = cls(
            info=_info_topic(options.camera_info, camera.topic),
            is_rectified=options.rectified == "true" if is_stated else _is_rectified(camera.topic),
            is_rectified_stated=is_stated,
        )
        if options.locate == "cloud" and options.cloud:
            return inputs._replace(ranges=GeometryTopic(options.cloud, CLOUD))
        if options.locate == "depth" and options.depth:
            topic = full_topic(options.depth)
            return inputs._replace(
                ranges=GeometryTopic(options.depth, COMPRESSED_IMAGE if _TRANSPORT.search(topic) else IMAGE),
                depth_info=_info_topic(options.depth_info, topic),
                is_depth_rectified=_is_rectified(topic),
            )
        return inputs


def _is_rectified(topic: str) -> bool:
    """Whether a topic's images are free of distortion. No message says so, but its last name may."""
    last_name = _TRANSPORT.sub("", topic).rpartition("/")[2]
    return _RECTIFIED.search(last_name.lower()) is not None


def _info_topic(given: str | None, image_topic: str) -> GeometryTopic:
    namespace = _TRANSPORT.sub("", image_topic).rpartition("/")[0]
    return GeometryTopic(given or f"{namespace}/camera_info", CAMERA_INFO)
