"""Programs that play frames into a running detector node: the bag player and the demo."""

from typing import Any, NamedTuple

from tkdnn_ros.messages.cameras import TF_STATIC, Camera, GeometryTopic
from tkdnn_ros.messages.topics import TRANSFORMS


class PlaybackMessage(NamedTuple):
    """One message to publish."""

    source: Camera | GeometryTopic
    time_ns: int
    data: Any
    """The message, or its CDR bytes."""


def is_static(source: GeometryTopic) -> bool:
    """Whether a topic holds transforms that never change."""
    return source.type == TRANSFORMS and source.topic.endswith(TF_STATIC.topic)
