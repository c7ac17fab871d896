"""One camera's subscription, which follows the reliability of its publishers."""

import logging
import time
from typing import Any

from rclpy.exceptions import NameValidationException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from sensor_msgs.msg import CompressedImage, Image

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, IMAGE
from tkdnn_ros.node.endpoints import subscribe
from tkdnn_ros.node.without_gil import take_serialized
from tkdnn_ros.pipeline.tally import Tally

log = logging.getLogger(__name__)

# Frames are taken as they come. The queue only bridges a hiccup, so that what is dropped is also counted.
_DEPTH = 4
_PUBLISHERS_REMEMBERED = 16


class CameraInput:
    def __init__(self, node: Node, camera: Camera, qos: str) -> None:
        self._node = node
        self._given_topic = camera.topic
        self._qos = qos
        self.name = camera.name
        try:
            self.topic: str = node.resolve_topic_name(camera.topic)
        except (RuntimeError, ValueError, NameValidationException) as error:
            raise TkdnnError(
                f"cameras: {camera.topic!r} is no topic name. Use letters, digits, underscores and slashes."
            ) from error
        self.compressed = Camera(self.topic, camera.name).compressed  # a remapping has a say in it
        self.type_name = COMPRESSED_IMAGE if self.compressed else IMAGE
        self.subscription: Subscription | None = None
        self.reliable = qos != "best_effort"
        self.publishers: list[Any] = []
        """All that were on the topic at the last look, of any type."""
        self.advertised_at = time.monotonic()
        """When the topic last went from no publisher to some."""
        self.tally = Tally(time.monotonic())
        self.heard_at = time.monotonic()
        """When the last frame came, or when listening began."""
        self.picture = ""
        """The size and encoding of the last good frame."""
        self.rejection = ""
        """What was wrong with the last bad frame."""
        self._last_numbers: dict[bytes, int] = {}

    def follow_publishers(self) -> None:
        """Subscribes, or subscribes anew if the publishers ask for another reliability."""
        publishers = self._node.get_publishers_info_by_topic(self._given_topic)
        if publishers and not self.publishers:
            self.advertised_at = time.monotonic()
        self.publishers = publishers
        # With no publisher it is reliable, the default of most drivers, so that their first frames arrive.
        reliable = not self.best_effort_publishers() if self._qos == "auto" else self.reliable
        if self.subscription is not None and reliable == self.reliable:
            return
        if self.subscription is None:
            self.heard_at = time.monotonic()
        elif self.publishers:
            log.info("Camera %s: now %s, as its publisher is.", self.name, "reliable" if reliable else "best effort")
        self.close()
        self.reliable = reliable
        reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        message_type = CompressedImage if self.compressed else Image
        qos = QoSProfile(depth=_DEPTH, reliability=reliability)
        self.subscription = subscribe(self._node, message_type, self._given_topic, qos)

    def best_effort_publishers(self) -> list[Any]:
        return [
            publisher
            for publisher in self.publishers
            if publisher.topic_type == self.type_name
            and publisher.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT
        ]

    def take(self) -> memoryview | None:
        """The next message as CDR, if there is one."""
        assert self.subscription is not None
        taken = take_serialized(self.subscription)
        if taken is None:
            return None
        self.heard_at = time.monotonic()
        self.tally.count("received")
        if taken.sequence_number:
            self._count_lost(taken.publisher, taken.sequence_number)
        return taken.cdr

    def close(self) -> None:
        subscription, self.subscription = self.subscription, None
        self._last_numbers.clear()
        if subscription is not None:
            self._node.destroy_subscription(subscription)

    def _count_lost(self, publisher: bytes, number: int) -> None:
        if (gap := number - self._last_numbers.pop(publisher, number) - 1) > 0:
            self.tally.count("lost", gap)
        self._last_numbers[publisher] = number
        if len(self._last_numbers) > _PUBLISHERS_REMEMBERED:
            del self._last_numbers[next(iter(self._last_numbers))]
