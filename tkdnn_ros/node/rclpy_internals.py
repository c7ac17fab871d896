"""Every private name of rclpy that the node uses, and its calls into rcl through ctypes.

rclpy holds the GIL over two or three copies of a frame, and the GPU thread stands still meanwhile. So the node waits
for, takes and publishes large messages through rcl itself. `fast_path_problem` tells whether that works here.
"""

import ctypes
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.subscription import Subscription

from tkdnn_ros.messages.cdr import PREAMBLE, encode_string
from tkdnn_ros.node.endpoints import advertise, subscribe
from tkdnn_ros.node.lender import Lender

PLAIN_VARIABLE = "TKDNN_PLAIN_RCLPY"
"""Set this environment variable to keep the node to rclpy's public take and publish."""

_RCL, _RCUTILS = "librcl.so", "librcutils.so"
_OK = 0
_TAKE_FAILED = 401
_NO_SEQUENCE_NUMBER = 2**64 - 1
_CHECK_PATIENCE_S = 5.0


class _Allocator(ctypes.Structure):
    """`rcutils_allocator_t`: four functions and their state."""

    _fields_ = (("pointers", ctypes.c_void_p * 5),)


class _MessageInfo(ctypes.Structure):
    """The start of `rmw_message_info_t`, and room for the rest, whose size differs between releases."""

    _fields_ = (
        ("timestamps", ctypes.c_int64 * 2),
        ("publication_sequence_number", ctypes.c_uint64),
        ("reception_sequence_number", ctypes.c_uint64),
        ("middleware", ctypes.c_void_p),
        ("publisher", ctypes.c_uint8 * 16),
        ("rest", ctypes.c_uint8 * 200),
    )


class _SerializedMessage(ctypes.Structure):
    """`rmw_serialized_message_t`."""

    _fields_ = (
        ("buffer", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("allocator", _Allocator),
    )


@cache
def _libraries() -> tuple[Any, Any, _Allocator]:
    """rcl, rcutils and the default allocator. Calls through PyDLL keep the GIL, which is quicker for short ones."""
    rcutils = ctypes.PyDLL(_RCUTILS)
    rcutils.rcutils_get_default_allocator.restype = _Allocator
    return ctypes.CDLL(_RCL), rcutils, rcutils.rcutils_get_default_allocator()


class _Owner:
    """Lends the buffer that the middleware allocated to numpy, and frees it when the last array over it has gone."""

    def __init__(self, message: _SerializedMessage) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (message.buffer, True),
            "shape": (message.length,),
            "typestr": "|u1",
        }
        weakref.finalize(self, _libraries()[1].rcutils_uint8_array_fini, ctypes.byref(message)).atexit = False


class Taken(NamedTuple):
    """A message as CDR, with its sender."""

    cdr: memoryview
    publisher: bytes = b""
    sequence_number: int | None = None
    """Its number at the publisher, if the middleware tells."""


def take_serialized(subscription: Subscription, lender: Lender | None = None) -> Taken | None:
    """The next message, if there is one: in the lender's memory, or else in the middleware's."""
    rcl, _, allocator = _libraries()
    if lender:
        allocator = _Allocator(lender.pointers)
    message, info = _SerializedMessage(allocator=allocator), _MessageInfo()
    with subscription.handle:
        handle = ctypes.c_void_p(subscription.handle.pointer)
        status = rcl.rcl_take_serialized_message(handle, ctypes.byref(message), ctypes.byref(info), None)
    buffer = lender.hand_over(message.buffer)[: message.length] if lender else _Owner(message)
    if status == _TAKE_FAILED:
        return None
    if status != _OK:
        raise RuntimeError(f"rcl cannot take a message from {subscription.topic_name}: error {status}")
    number = info.publication_sequence_number
    return Taken(np.asarray(buffer).data, bytes(info.publisher), number if 0 < number < _NO_SEQUENCE_NUMBER else None)


def publish_serialized(publisher: Publisher, data: bytes) -> None:
    """Publishes CDR bytes."""
    rcl, _, allocator = _libraries()
    message = _SerializedMessage(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p), len(data), len(data), allocator)
    with publisher.handle:
        handle = ctypes.c_void_p(publisher.handle.pointer)
        status = rcl.rcl_publish_serialized_message(handle, ctypes.byref(message), None)
    if status != _OK:
        raise RuntimeError(f"rcl cannot publish on {publisher.topic_name}: error {status}")


class WaitSet:
    """Waits for a fixed number of subscriptions. An executor would wait for every service and timer of the node too."""

    def __init__(self, node: Node, size: int) -> None:
        from rclpy.guard_condition import GuardCondition
        from rclpy.impl.implementation_singleton import rclpy_implementation

        self._wake = GuardCondition(None, None, context=node.context)
        with node.context.handle:
            self._set = rclpy_implementation.WaitSet(size, 1, 0, 0, 0, 0, node.context.handle)

    def wait(self, subscriptions: Sequence[Subscription], timeout_s: float) -> list[int]:
        """The numbers of the subscriptions that have a message, once one has, the time is up, or `wake` is called."""
        self._set.clear_entities()
        self._set.add_guard_condition(self._wake.handle)
        for subscription in subscriptions:
            self._set.add_subscription(subscription.handle)
        self._set.wait(int(timeout_s * 1e9))
        return [number for number in range(len(subscriptions)) if self._set.is_ready("subscription", number)]

    def wake(self) -> None:
        """Ends a wait, from any thread."""
        self._wake.trigger()

    def close(self) -> None:
        self._set.destroy_when_not_in_use()


def parameter_overrides(node: Node) -> Mapping[str, Any]:
    """The parameters that the user gave. rclpy has no public way to list them."""
    return node._parameter_overrides


def lifecycle_state(node: Node) -> str:
    """The label of the node's state."""
    return node._state_machine.current_state[1]


def available_transitions(node: Node) -> list[tuple[int, str]]:
    """The number and the label of each transition out of the node's state."""
    return [(number, label) for number, label, *_ in node._state_machine.available_transitions]


def fast_path_problem(node: Node) -> str:
    """Why the calls into rcl cannot serve, found by sending one message through them. Empty if they can."""
    from std_msgs.msg import String

    if os.environ.get(PLAIN_VARIABLE):
        return f"{PLAIN_VARIABLE} is set"
    sent = PREAMBLE + encode_string("abc")
    topic, qos = f"~/_check_{os.getpid()}", QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    publisher, subscription = advertise(node, String, topic, qos), subscribe(node, String, topic, qos)
    try:
        waiting, deadline = WaitSet(node, 1), time.monotonic() + _CHECK_PATIENCE_S
        publish_serialized(publisher, sent)
        taken, lender = None, Lender(lambda _: None)
        while taken is None and time.monotonic() < deadline:
            taken = take_serialized(subscription, lender) if waiting.wait([subscription], 0.1) else None
        waiting.close()
        return (
            "" if taken and taken.cdr[len(PREAMBLE) : len(sent)] == sent[len(PREAMBLE) :] else "a test message was lost"
        )
    except Exception as error:  # a private name that has changed can raise anything
        return repr(error)
    finally:
        node.destroy_subscription(subscription)
        node.destroy_publisher(publisher)
