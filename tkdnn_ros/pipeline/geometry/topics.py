"""The topics that carry a camera's geometry."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, IMAGE, TRANSFORMS
from tkdnn_ros.options import PipelineOptions

_TRANSPORT = re.compile(r"/(compressed|compressedDepth|ffmpeg|foxglove|h26[45])$")
_RECTIFIED = re.compile(r"(?<![a-z])(rect(?!ang)|undist)")


class Input(NamedTuple):
    """A topic by the name that it was given, and its type."""

    topic: str
    type: str


TF = Input("/tf", TRANSFORMS)
TF_STATIC = Input("/tf_static", TRANSFORMS)


class CameraInputs(NamedTuple):
    """What one camera needs beside the transforms."""

    info: Input
    is_rectified: bool
    ranges: Input | None = None
    """Its depth images or its clouds."""
    depth_info: Input | None = None
    is_depth_rectified: bool = False
    """By the depth topic's own name."""
    is_rectified_stated: bool = False
    """Whether the option `rectified` gave `is_rectified`, and not the topic's name."""

    @property
    def topics(self) -> list[Input]:
        """All that it has."""
        return [each for each in (self.info, self.ranges, self.depth_info) if each]

    @classmethod
    def of(cls, camera: Camera, options: PipelineOptions, resolve: Callable[[str], str]) -> "CameraInputs":
        """The topics that the options ask for. `resolve` gives a topic's full name."""
        is_stated = options.rectified != "auto"
        inputs = cls(
            info=Input(options.camera_info, CAMERA_INFO) if options.camera_info else _info_beside(camera.topic),
            is_rectified=options.rectified == "true" if is_stated else is_rectified(camera.topic),
            is_rectified_stated=is_stated,
        )
        if options.locate == "cloud" and options.cloud:
            return inputs._replace(ranges=Input(options.cloud, CLOUD))
        if options.locate == "depth" and options.depth:
            topic = resolve(options.depth)
            return inputs._replace(
                ranges=Input(options.depth, COMPRESSED_IMAGE if _TRANSPORT.search(topic) else IMAGE),
                depth_info=Input(options.depth_info, CAMERA_INFO) if options.depth_info else _info_beside(topic),
                is_depth_rectified=is_rectified(topic),
            )
        return inputs


def is_rectified(topic: str) -> bool:
    """Whether a topic's pictures are free of distortion. No message says so, but its last name may."""
    last_name = _TRANSPORT.sub("", topic).rpartition("/")[2]
    return _RECTIFIED.search(last_name.lower()) is not None


def _info_beside(topic: str) -> Input:
    return Input(_TRANSPORT.sub("", topic).rpartition("/")[0] + "/camera_info", CAMERA_INFO)
