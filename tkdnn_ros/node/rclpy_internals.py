"""The node's dealings with rclpy: its endpoints, every private name that it uses, and its calls into rcl.

rclpy holds the GIL over two or three copies of a frame, and the GPU thread stands still meanwhile. So the node waits
for, takes and publishes large messages through rcl itself, by ctypes. `fast_path_problem` tells if that works here.
"""

import ctypes
import os
import re
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rclpy.callback_groups import CallbackGroup

# These two moved between modules after Humble; `rclpy.node` has them in every release.
from rclpy.node import Node, PublisherEventCallbacks, SubscriptionEventCallbacks
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.subscription import Subscription

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Allocate, Pixels
from tkdnn_ros.messages.cdr import PREAMBLE, encode_string

_Address = ctypes.c_void_p
_Size = ctypes.c_size_t

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
PLAIN_VARIABLE = "TKDNN_PLAIN_RCLPY"
"""Set this environment variable to keep the node to rclpy's public take and publish."""

_RCL = "librcl.so"
_RCUTILS = "librcutils.so"
_OK = 0
_TAKE_FAILED = 401
_NO_SEQUENCE_NUMBER = 2**64 - 1
_CHECK_TIMEOUT_S = 5.0

_LARGE_TYPES = ("Image", "PointCloud2")
_UNIQUE_FLOW_IF_POSSIBLE = 2
_FAST_DDS_WITH_SOUND_FLOWS = (2, 14, 5)  # earlier ones may announce a port that another process holds
_MAX_UNIQUE_FLOWS = 64  # Fast DDS frees none, and a machine has 400
_unique_flows = count()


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
    subscription = node.create_subscription(
        message_type, topic, callback or (lambda _: None), qos, event_callbacks=no_events, **settings
    )
    is_large = message_type.__name__ in _LARGE_TYPES
    if is_large and not callback and _has_unique_flows() and next(_unique_flows) < _MAX_UNIQUE_FLOWS:
        _request_unique_flow(node, subscription, topic)
    return subscription


@cache
def _has_unique_flows() -> bool:
    found = re.search(rb"/\S*/libfast(?:rtps|dds)\.so\S*", Path("/proc/self/maps").read_bytes())
    if found is None:
        return False
    library = Path(os.fsdecode(found[0]))
    names = library.parent.glob(f"{library.name}*")  # only one of its names has the whole version
    return max(tuple(map(int, re.findall(r"\.(\d+)", each.name))) for each in names) >= _FAST_DDS_WITH_SOUND_FLOWS


def _request_unique_flow(node: Node, subscription: Subscription, topic: str) -> None:
    """Makes a new subscription anew with a port, and so a receiving thread, of its own. rclpy has no such option.

    One thread for all cameras falls behind them, and a camera with no DDS profile then overwrites its own frame.
    """
    rcl = ctypes.PyDLL(_RCL)  # with the GIL, as rclpy calls these
    rcl.rcl_subscription_get_options.restype = _Address
    read_capsule = ctypes.PYFUNCTYPE(_Address, ctypes.py_object, _Address)(("PyCapsule_GetPointer", ctypes.pythonapi))
    type_support = _Address(read_capsule(type(subscription.msg_type)._TYPE_SUPPORT, None))
    with node.handle, subscription.handle:
        node_handle = _Address(node.handle.pointer)
        handle = _Address(subscription.handle.pointer)
        current = _SubscriptionOptions.from_address(rcl.rcl_subscription_get_options(handle))
        options = _SubscriptionOptions.from_buffer_copy(current)
        if bytes(options.allocator) != bytes(_libraries()[2]):  # this release lays them out otherwise
            return
        options.unique_flow = _UNIQUE_FLOW_IF_POSSIBLE
        rcl.rcl_subscription_fini(handle, node_handle)
        _Address.from_address(subscription.handle.pointer).value = None
        status = rcl.rcl_subscription_init(handle, node_handle, type_support, topic.encode(), ctypes.byref(options))
    if status != _OK:
        raise RuntimeError(f"rcl cannot subscribe to {topic}: error {status}")


def full_name(node: Node) -> str:
    """The node's name with its namespace."""
    return f"{node.get_namespace().rstrip('/')}/{node.get_name()}"


class RclAllocator:
    """An allocator through which rcl takes one message at a time into memory of our choice.

    Where `allocate` has no buffer, the message goes into ordinary memory.
    """

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._lent: dict[int, Pixels] = {}
        self._functions = (
            ctypes.CFUNCTYPE(_Address, _Size, _Address)(lambda size, _: self._lend(size)),
            ctypes.CFUNCTYPE(None, _Address, _Address)(lambda address, _: self._free(address)),
            ctypes.CFUNCTYPE(_Address, _Address, _Size, _Address)(lambda old, size, _: self._lend(size, old)),
            ctypes.CFUNCTYPE(_Address, _Size, _Size, _Address)(lambda count, size, _: self._lend_zeros(count * size)),
        )
        self.pointers = tuple(ctypes.cast(function, _Address).value for function in self._functions)
        """allocate, deallocate, reallocate and zero_allocate, as in `rcutils_allocator_t`."""

    def hand_over(self, address: int | None) -> Pixels:
        """The buffer at this address, which lives from now on for as long as an array refers to it."""
        lent = self._lent
        self._lent = {}
        return lent[address] if address else np.empty(0, np.uint8)

    def _lend(self, size: int, old_address: int | None = None) -> int:
        try:
            buffer = self._allocate(size)
        except (TkdnnError, OSError):  # nothing can be raised through C, and the GPU's thread reports a failed GPU
            buffer = None
        if buffer is None:
            buffer = np.empty(size, np.uint8)
        if old_address:
            old = self._lent.pop(old_address)
            buffer[: old.size] = old[:size]
        address: int = buffer.ctypes.data
        self._lent[address] = buffer
        return address

    def _lend_zeros(self, size: int) -> int:
        address = self._lend(size)
        self._lent[address][:] = 0
        return address

    def _free(self, address: int) -> None:
        self._lent.pop(address, None)


class _Allocator(ctypes.Structure):
    """`rcutils_allocator_t`: four functions and their state."""

    _fields_ = (("pointers", ctypes.c_void_p * 5),)


class _SubscriptionOptions(ctypes.Structure):
    """The start of `rcl_subscription_options_t`, and room for the rest."""

    _fields_ = (
        ("qos", ctypes.c_uint8 * 88),
        ("allocator", _Allocator),
        ("payload", ctypes.c_void_p),
        ("ignores_local", ctypes.c_bool),
        ("unique_flow", ctypes.c_int),
        ("rest", ctypes.c_uint8 * 64),
    )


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


def take_serialized(subscription: Subscription, rcl_allocator: RclAllocator | None = None) -> Taken | None:
    """The next message, if there is one: in the allocator's memory, or else in the middleware's."""
    rcl, _, allocator = _libraries()
    if rcl_allocator:
        allocator = _Allocator(rcl_allocator.pointers)
    message = _SerializedMessage(allocator=allocator)
    info = _MessageInfo()
    with subscription.handle:
        handle = ctypes.c_void_p(subscription.handle.pointer)
        status = rcl.rcl_take_serialized_message(handle, ctypes.byref(message), ctypes.byref(info), None)
    buffer = rcl_allocator.hand_over(message.buffer)[: message.length] if rcl_allocator else _Owner(message)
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
    topic = f"~/_check_{os.getpid()}"
    publisher = advertise(node, String, topic, LATCHED)
    subscription = subscribe(node, String, topic, LATCHED)
    try:
        if _has_unique_flows():
            _request_unique_flow(node, subscription, topic)
        waiting = WaitSet(node, 1)
        deadline = time.monotonic() + _CHECK_TIMEOUT_S
        publish_serialized(publisher, sent)
        taken = None
        rcl_allocator = RclAllocator(lambda _: None)
        while taken is None and time.monotonic() < deadline:
            taken = take_serialized(subscription, rcl_allocator) if waiting.wait([subscription], 0.1) else None
        waiting.close()
        return (
            "" if taken and taken.cdr[len(PREAMBLE) : len(sent)] == sent[len(PREAMBLE) :] else "a test message was lost"
        )
    except Exception as error:  # a private name that has changed can raise anything
        return repr(error)
    finally:
        node.destroy_subscription(subscription)
        node.destroy_publisher(publisher)
