"""Publishes a bag's transforms, CameraInfo, depth and clouds."""

import logging
from collections.abc import Iterable
from typing import Any

from rclpy.node import Node
from rclpy.serialization import deserialize_message

from tkdnn_ros.messages.topics import TRANSFORMS
from tkdnn_ros.node.endpoints import advertise, message_class
from tkdnn_ros.node.publishers import LATCHED
from tkdnn_ros.pipeline.geometry.topics import Input
from tkdnn_ros.playback.player.cues import is_static

log = logging.getLogger(__name__)

_DEPTH, _TRANSFORMS_DEPTH = 10, 100


class GeometryPublishers:
    """A publisher for each topic whose type is installed."""

    def __init__(self, node: Node, sources: Iterable[Input]) -> None:
        self._publishers = {}
        self._static: dict[Input, dict[str, Any]] = {}
        for source in dict.fromkeys(sources):
            qos = LATCHED if is_static(source) else _TRANSFORMS_DEPTH if source.type == TRANSFORMS else _DEPTH
            try:
                self._publishers[source] = advertise(node, message_class(source.type), source.topic, qos)
            except ImportError:
                log.warning("%s is not played, since %s is not installed.", source.topic, source.type)

    def is_heard(self, source: Input) -> bool:
        """Whether anyone subscribes to a topic."""
        return source in self._publishers and self._publishers[source].get_subscription_count() > 0

    def publish(self, source: Input, cdr: bytes) -> None:
        """Publishes one recorded message."""
        if source in self._publishers:
            self._publishers[source].publish(self._all_static(source, cdr) if is_static(source) else cdr)

    def _all_static(self, source: Input, cdr: bytes) -> Any:
        """The robot's many publishers are one here, and a late subscriber gets only its last message."""
        message, known = deserialize_message(cdr, message_class(source.type)), self._static.setdefault(source, {})
        known.update((transform.child_frame_id, transform) for transform in message.transforms)
        message.transforms = list(known.values())
        return message
