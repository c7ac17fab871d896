"""A subscription that follows the reliability of its publishers."""

import logging
import time
from collections.abc import Callable
from typing import Any

from rclpy.exceptions import NameValidationException
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.node.endpoints import message_class, subscribe
from tkdnn_ros.node.lender import Lender
from tkdnn_ros.node.rclpy_internals import Taken

log = logging.getLogger(__name__)

# Messages are taken as they come. The queue only bridges a hiccup, so that what is dropped is also counted.
_DEPTH = 4


def resolve_topic(node: Node, topic: str, option: str) -> str:
    """The topic's full name, after remapping. `option` is the parameter that gave it."""
    try:
        return node.resolve_topic_name(topic)
    except (RuntimeError, ValueError, NameValidationException) as error:
        raise TkdnnError(
            f"{option}: {topic!r} is no topic name. Use letters, digits, underscores and slashes."
        ) from error


class TopicInput:
    """One topic that the node listens to. `qos` is as the parameter of that name."""

    def __init__(
        self, node: Node, topic: str, type_name: str, qos: str, depth: int = _DEPTH, latched: bool = False
    ) -> None:
        self._node, self._given_topic, self._qos, self._depth, self._latched = node, topic, qos, depth, latched
        self.topic: str = node.resolve_topic_name(topic)
        self.type_name = type_name
        self.deliver: Callable[[memoryview], None] = lambda _: None
        """Gets each message, as CDR."""
        self.on_mismatch: Callable[[str], None] = lambda _: None
        """Is told why the topic's publishers cannot be heard."""
        self.is_enabled = True
        """Any thread may change it. The next `follow_publishers` acts on it."""
        self.lender: Lender | None = None
        """Where its messages arrive, if not in the middleware's memory."""
        self.subscription: Subscription | None = None
        self.reliable = qos != "best_effort"
        self.publishers: list[Any] = []
        """All that were on the topic at the last look, of any type."""
        self.advertised_at = time.monotonic()
        """When the topic last went from no publisher to some."""
        self.heard_at = time.monotonic()
        """When the last message came, or when listening began."""

    def follow_publishers(self, callback: Callable[[bytes], None] | None = None) -> None:
        """Subscribes, or subscribes anew if the publishers ask for another reliability. See `endpoints.subscribe`."""
        if not self.is_enabled:
            self.heard_at = time.monotonic()
            self.close()
            return
        publishers = self._node.get_publishers_info_by_topic(self._given_topic)
        if publishers and not self.publishers:
            self.advertised_at = time.monotonic()
        self.publishers = publishers
        if publishers and all(each.topic_type != self.type_name for each in publishers):
            self.on_mismatch(f"it carries {publishers[0].topic_type}, not {self.type_name}.")
        elif self._qos == "reliable" and self.best_effort_publishers():
            self.on_mismatch("it is published as best effort. Set qos to auto.")
        # With no publisher it is reliable, the default of most drivers, so that their first messages arrive.
        reliable = not self.best_effort_publishers() if self._qos == "auto" else self.reliable
        if self.subscription is not None and reliable == self.reliable:
            return
        if self.subscription is None:
            self.heard_at = time.monotonic()
        elif self.publishers:
            log.info("%s: now %s, as its publisher is.", self.topic, "reliable" if reliable else "best effort")
        self.close()
        self.reliable = reliable
        qos = QoSProfile(
            depth=self._depth,
            reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if self._latched else DurabilityPolicy.VOLATILE,
        )
        self.subscription = subscribe(self._node, message_class(self.type_name), self._given_topic, qos, callback)

    def best_effort_publishers(self) -> list[Any]:
        """The publishers of the right type that a reliable subscription cannot hear."""
        return [
            publisher
            for publisher in self.publishers
            if publisher.topic_type == self.type_name
            and publisher.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT
        ]

    def receive(self, taken: Taken) -> None:
        """Takes one message from the subscription."""
        self.heard_at = time.monotonic()
        self.deliver(taken.cdr)

    def close(self) -> None:
        """Unsubscribes."""
        subscription, self.subscription = self.subscription, None
        if subscription is not None:
            self._node.destroy_subscription(subscription)
