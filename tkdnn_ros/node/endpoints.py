"""Publishers and subscriptions that the executor never looks at, so any thread may make and destroy them."""

from collections.abc import Callable
from importlib import import_module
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


def message_class(type_name: str) -> Any:
    """The class of a type such as `sensor_msgs/msg/Image`."""
    package, _, name = type_name.split("/")
    return getattr(import_module(f"{package}.msg"), name)


def advertise(node: Node, message_type: Any, topic: str, qos: QoSProfile | int) -> Publisher:
    """Makes a publisher."""
    no_events = PublisherEventCallbacks(use_default_callbacks=False)
    return node.create_publisher(message_type, topic, qos, event_callbacks=no_events)


def subscribe(
    node: Node, message_type: Any, topic: str, qos: QoSProfile, callback: Callable[[bytes], None] | None = None
) -> Subscription:
    """Makes a subscription whose messages the caller takes itself. With a callback, the executor passes their CDR."""
    settings = {"raw": True} if callback else {"callback_group": _NeverExecuted()}
    no_events = SubscriptionEventCallbacks(use_default_callbacks=False)
    return node.create_subscription(
        message_type, topic, callback or (lambda _: None), qos, event_callbacks=no_events, **settings
    )


def full_name(node: Node) -> str:
    """The node's name with its namespace."""
    return f"{node.get_namespace().rstrip('/')}/{node.get_name()}"
