"""Publishers and subscriptions that the executor never looks at, so any thread may make and destroy them."""

from typing import Any

from rclpy.callback_groups import CallbackGroup

# These two moved between modules after Humble; `rclpy.node` has them in every release.
from rclpy.node import Node, PublisherEventCallbacks, SubscriptionEventCallbacks
from rclpy.publisher import Publisher
from rclpy.qos import QoSProfile
from rclpy.subscription import Subscription


class _NeverExecuted(CallbackGroup):
    def can_execute(self, entity: Any) -> bool:
        return False


def advertise(node: Node, message_type: Any, topic: str, qos: QoSProfile | int) -> Publisher:
    no_events = PublisherEventCallbacks(use_default_callbacks=False)
    return node.create_publisher(message_type, topic, qos, event_callbacks=no_events)


def subscribe(node: Node, message_type: Any, topic: str, qos: QoSProfile) -> Subscription:
    """The caller takes the messages itself."""
    no_events = SubscriptionEventCallbacks(use_default_callbacks=False)
    return node.create_subscription(
        message_type, topic, lambda _: None, qos, callback_group=_NeverExecuted(), event_callbacks=no_events
    )


def full_name(node: Node) -> str:
    """The node's name with its namespace."""
    return f"{node.get_namespace().rstrip('/')}/{node.get_name()}"
