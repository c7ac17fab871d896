"""A publisher for each topic in the table of outputs."""

from collections.abc import Sequence
from importlib.util import find_spec

from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile

from tkdnn_ros.node.rclpy_internals import advertise, message_class, publish_serialized
from tkdnn_ros.pipeline.outputs import OutputTopic, When

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_QOS = {When.MODEL: LATCHED, When.PREVIEW: 1}
_LARGE_BYTES = 1 << 18  # a smaller message is published sooner than the GIL would come back


class Publishers:
    """The node's result topics. With `is_fast`, large messages are published without the GIL."""

    def __init__(self, node: Node, topics: Sequence[OutputTopic], is_fast: bool) -> None:
        self._node = node
        self._is_fast = is_fast
        self._publishers: dict[OutputTopic, Publisher] = {}
        self.offer(topics)

    def offer(self, topics: Sequence[OutputTopic]) -> None:
        """Advertises those of the topics that are new, and withdraws all others, which nothing may be sending on."""
        for topic in self._publishers.keys() - topics:
            self._node.destroy_publisher(self._publishers.pop(topic))
        # The latched topics come last, so whoever hears one of them knows that the others are there.
        for topic in sorted(topics, key=lambda topic: topic.output.when is When.MODEL):
            when = topic.output.when
            type_name = topic.output.type
            # A robot that was set up without visualization_msgs does without the overlay.
            if topic not in self._publishers and (when is not When.PREVIEW or find_spec(type_name.partition("/")[0])):
                qos = _QOS.get(when, 10)
                self._publishers[topic] = advertise(self._node, message_class(type_name), topic.name("~"), qos)

    def name_of(self, topic: OutputTopic) -> str:
        """The topic's full name, after remapping."""
        return self._publishers[topic].topic_name

    def is_wanted(self, topic: OutputTopic) -> bool:
        """Whether anyone subscribes, or may do so later and still get the message."""
        publisher = self._publishers.get(topic)
        return publisher is not None and (topic.output.when is When.MODEL or publisher.get_subscription_count() > 0)

    def send(self, topics: Sequence[OutputTopic], subject: object) -> None:
        """Encodes `subject` for each of the topics that is wanted, and publishes it."""
        for topic in filter(self.is_wanted, topics):
            if (data := topic.output.encode(subject)) is None:
                continue
            if self._is_fast and len(data) > _LARGE_BYTES:
                publish_serialized(self._publishers[topic], data)
            else:
                self._publishers[topic].publish(data)

    def close(self) -> None:
        """Withdraws the topics."""
        self.offer([])
