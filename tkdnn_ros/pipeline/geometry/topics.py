"""The topics that carry a camera's geometry."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, IMAGE, TRANSFORMS
from tkdnn_ros.options import PipelineOptions

_TRANSPORT = re.compile(r"/(compressed|compressedDepth|ffmpeg|foxglove|h26[45])$")


class Input(NamedTuple):
    """A topic by the name that it was given, and its type."""

    topic: str
    type: str


TF, TF_STATIC = Input("/tf", TRANSFORMS), Input("/tf_static", TRANSFORMS)


class CameraInputs(NamedTuple):
    """What one camera needs beside the transforms."""

    info: Input
    is_rectified: bool
    ranges: Input | None = None
    """Its depth images or its clouds."""
    depth_info: Input | None = None

    @property
    def topics(self) -> list[Input]:
        """All that it has."""
        return [each for each in (self.info, self.ranges, self.depth_info) if each]

    @classmethod
    def of(cls, camera: Camera, options: PipelineOptions, resolve: Callable[[str], str]) -> "CameraInputs":
        """The topics that the options ask for. `resolve` gives a topic's full name."""
        info = Input(options.camera_info, CAMERA_INFO) if options.camera_info else _info_beside(camera.topic)
        if options.locate == "cloud" and options.cloud:
            return cls(info, is_rectified(camera.topic), Input(options.cloud, CLOUD))
        if options.locate == "depth" and options.depth:
            topic = resolve(options.depth)
            depth_type = COMPRESSED_IMAGE if _TRANSPORT.search(topic) else IMAGE
            return cls(info, is_rectified(camera.topic), Input(options.depth, depth_type), _info_beside(topic))
        return cls(info, is_rectified(camera.topic))


def is_rectified(topic: str) -> bool:
    """Whether a topic's pictures are free of distortion. No message says so, but image_proc's names do."""
    return re.search(r"(?<![a-z])rect", topic.lower()) is not None


def _info_beside(topic: str) -> Input:
    return Input(_TRANSPORT.sub("", topic).rpartition("/")[0] + "/camera_info", CAMERA_INFO)
