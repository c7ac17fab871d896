"""The topics that carry a camera's geometry."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, IMAGE, TRANSFORMS
from tkdnn_ros.options import PipelineOptions

GEOMETRY_TIMEOUT_S = 0.2
"""How long a frame's objects wait for depth, a cloud, CameraInfo or a transform. Its boxes never wait."""

_TRANSPORT = re.compile(r"/(compressed|compressedDepth|ffmpeg|foxglove|h26[45])$")
_RECTIFIED = re.compile(r"(?<![a-z])(rect(?!ang)|undist)")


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
