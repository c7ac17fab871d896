"""The node's dealings with rclpy: its endpoints, every private name that it uses, and its calls into rcl.

rclpy holds the GIL over two or three copies of a frame, and the GPU thread stands still meanwhile. So the node waits
for, takes and publishes large messages through rcl itself, by ctypes. `fast_path_problem` tells if that works here.
"""

import ctypes
import os
import select
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, partial
from importlib import import_module
from itertools import count
from threading import Lock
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
from tkdnn_ros.node import fast_dds

_Address = ctypes.c_void_p
_Size = ctypes.c_size_t

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
PLAIN_VARIABLE = "TKDNN_PLAIN_RCLPY"
"""Set this environment variable to keep the node to rclpy's public take and publish."""

_libc = ctypes.PyDLL(None)  # `os` would give up the GIL for each read
_RCL = "librcl.so"
_RCUTILS = "librcutils.so"
_OK = 0
_TAKE_FAILED = 401
_NO_SEQUENCE_NUMBER = 2**64 - 1
_CHECK_TIMEOUT_S = 5.0

_LARGE_TYPES = ("Image", "PointCloud2")
_UNIQUE_FLOW_IF_POSSIBLE = 2
_MAX_UNIQUE_FLOWS = 64  # Fast DDS frees none, and a machine has 400
_unique_flows = count()
_copying: weakref.WeakSet[Subscription] = weakref.WeakSet()
"""The subscriptions that have `fast_dds.copying_type_support`."""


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
    node: Node,
    message_type: Any,
    topic: str,
    qos: QoSProfile,
    callback: Callable[[bytes], None] | None = None,
    copies_once: bool = False,
) -> Subscription:
    """Makes a subscription whose messages the caller takes itself. With a callback, the executor passes their CDR.

    `copies_once` spares images and clouds a copy where the middleware allows it, and loads Numba for that.
    """
    settings = {"raw": True} if callback else {"callback_group": _NeverExecuted()}
    no_events = SubscriptionEventCallbacks(use_default_callbacks=False)
    subscription = node.create_subscription(
        message_type, topic, callback or (lambda _: None), qos, event_callbacks=no_events, **settings
    )
    if _is_large(subscription) and not callback and fast_dds.has_unique_flows():
        has_own_port = next(_unique_flows) < _MAX_UNIQUE_FLOWS
        _make_anew(node, subscription, topic, has_own_port, copies_once and fast_dds.can_copy_once())
    return subscription


def type_support_of(message_type: Any, copies_once: bool) -> int:
    """The address of a type's support for rcl. The first time, one that copies once takes half a second to make."""
    if type(message_type)._TYPE_SUPPORT is None:
        type(message_type).__import_type_support__()
    read_capsule = ctypes.PYFUNCTYPE(_Address, ctypes.py_object, _Address)(("PyCapsule_GetPointer", ctypes.pythonapi))
    type_support: int = read_capsule(type(message_type)._TYPE_SUPPORT, None)
    return fast_dds.copying_type_support(type_support) if copies_once else type_support


def _is_large(subscription: Subscription) -> bool:
    return subscription.msg_type.__name__ in _LARGE_TYPES


def _make_anew(node: Node, subscription: Subscription, topic: str, has_own_port: bool, copies_once: bool) -> None:
    """Makes a new subscription anew, with what rclpy has no options for.

    A port of its own brings a receiving thread of its own. One thread for all cameras falls behind them, and a camera
    with no DDS profile then overwrites its own frame.
    """
    _, rcl, _, default_allocator = _libraries()
    type_support = type_support_of(subscription.msg_type, copies_once)
    with node.handle, subscription.handle:
        node_handle = _Address(node.handle.pointer)
        handle = _Address(subscription.handle.pointer)
        current = _SubscriptionOptions.from_address(rcl.rcl_subscription_get_options(handle))
        options = _SubscriptionOptions.from_buffer_copy(current)
        if bytes(options.allocator) != bytes(default_allocator):  # this release lays them out otherwise
            return
        if has_own_port:
            options.unique_flow = _UNIQUE_FLOW_IF_POSSIBLE
        rcl.rcl_subscription_fini(handle, node_handle)
        _Address.from_address(subscription.handle.pointer).value = None
        arguments = _Address(type_support), topic.encode(), ctypes.byref(options)
        status = rcl.rcl_subscription_init(handle, node_handle, *arguments)
    if status != _OK:
        raise RuntimeError(f"rcl cannot subscribe to {topic}: error {status}")
    if copies_once:
        _copying.add(subscription)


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
        self.last_size = 0
        """That of the last message, which the next is likely to have."""
        self._functions = (
            ctypes.CFUNCTYPE(_Address, _Size, _Address)(lambda size, _: self.lend(size)),
            ctypes.CFUNCTYPE(None, _Address, _Address)(lambda address, _: self._free(address)),
            ctypes.CFUNCTYPE(_Address, _Address, _Size, _Address)(lambda old, size, _: self.lend(size, old)),
            ctypes.CFUNCTYPE(_Address, _Size, _Size, _Address)(lambda count, size, _: self._lend_zeros(count * size)),
        )
        self.pointers = tuple(ctypes.cast(function, _Address).value for function in self._functions)
        """allocate, deallocate, reallocate and zero_allocate, as in `rcutils_allocator_t`."""

    def hand_over(self, message: "_SerializedMessage") -> Pixels | None:
        """A message's bytes if they lie in its memory, which lives from now on for as long as an array refers to it."""
        buffer = self._lent.get(message.buffer)
        self._lent = {}
        self.last_size = message.length or self.last_size
        return None if buffer is None else buffer[: message.length]

    def lend(self, size: int, old_address: int | None = None) -> int:
        """The address of a buffer, which starts with what the old one held."""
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
        address = self.lend(size)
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


class _Libraries(NamedTuple):
    rcl: Any
    rcl_with_gil: Any
    """For a short call, which ends sooner than the GIL would come back."""
    rcutils: Any
    allocator: _Allocator


@cache
def _libraries() -> _Libraries:
    rcl_with_gil = ctypes.PyDLL(_RCL)
    rcl_with_gil.rcl_subscription_get_options.restype = _Address
    rcutils = ctypes.PyDLL(_RCUTILS)
    rcutils.rcutils_get_default_allocator.restype = _Allocator
    return _Libraries(ctypes.CDLL(_RCL), rcl_with_gil, rcutils, rcutils.rcutils_get_default_allocator())


class _Owner:
    """Lends the buffer that the middleware allocated to numpy, and frees it when the last array over it has gone."""

    def __init__(self, message: _SerializedMessage) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (message.buffer, True),
            "shape": (message.length,),
            "typestr": "|u1",
        }
        self._free = partial(_libraries().rcutils.rcutils_uint8_array_fini, ctypes.byref(message))

    def __del__(self) -> None:
        self._free()


class Taken(NamedTuple):
    """A message as CDR, with its sender."""

    cdr: memoryview
    publisher: bytes = b""
    sequence_number: int | None = None
    """Its number at the publisher, if the middleware tells."""


def take_serialized(subscription: Subscription, rcl_allocator: RclAllocator | None = None) -> Taken | None:
    """The next message, if there is one: in the allocator's memory, or else in the middleware's."""
    rcl, rcl_with_gil, _, allocator = _libraries()
    message = _SerializedMessage(allocator=allocator)
    if subscription in _copying:
        take = rcl.rcl_take
        if rcl_allocator and rcl_allocator.last_size:
            message.capacity = rcl_allocator.last_size
            message.buffer = rcl_allocator.lend(message.capacity)
    else:
        take = (rcl if _is_large(subscription) else rcl_with_gil).rcl_take_serialized_message
        if rcl_allocator:
            message.allocator = _Allocator(rcl_allocator.pointers)
    info = _MessageInfo()
    with subscription.handle:
        status = take(_Address(subscription.handle.pointer), ctypes.byref(message), ctypes.byref(info), None)
    buffer: Any = rcl_allocator and rcl_allocator.hand_over(message)
    if buffer is None and message.buffer:
        buffer = _Owner(message)
    if status == _TAKE_FAILED:
        return None
    if status != _OK:
        raise RuntimeError(f"rcl cannot take a message from {subscription.topic_name}: error {status}")
    number = info.publication_sequence_number
    return Taken(np.asarray(buffer).data, bytes(info.publisher), number if 0 < number < _NO_SEQUENCE_NUMBER else None)


def publish_serialized(publisher: Publisher, data: bytes) -> None:
    """Publishes CDR bytes."""
    rcl, _, _, allocator = _libraries()
    message = _SerializedMessage(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p), len(data), len(data), allocator)
    with publisher.handle:
        handle = ctypes.c_void_p(publisher.handle.pointer)
        status = rcl.rcl_publish_serialized_message(handle, ctypes.byref(message), None)
    if status != _OK:
        raise RuntimeError(f"rcl cannot publish on {publisher.topic_name}: error {status}")


class WaitSet:
    """Waits for subscriptions' messages. Each has the middleware write to an eventfd, so more of them cost no more.

    rcl's own wait set attaches and asks every subscription anew for each message.
    """

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._closing = Lock()
        self._subscriptions: dict[int, Subscription] = {}
        """By their eventfd."""
        self._count = (ctypes.c_uint64 * 1)()
        self._wake = self._new_eventfd()

    def add(self, subscription: Subscription) -> None:
        """Waits for it too. Messages that have come already count as new."""
        eventfd = self._new_eventfd()
        self._subscriptions[eventfd] = subscription
        _call_on_message(subscription, _libc.eventfd_write, eventfd)

    def remove(self, subscription: Subscription) -> None:
        """Call it before a subscription is destroyed."""
        for eventfd in [eventfd for eventfd, each in self._subscriptions.items() if each is subscription]:
            _call_on_message(self._subscriptions.pop(eventfd), None, None)
            self._poll.unregister(eventfd)
            os.close(eventfd)

    def wait(self, timeout_s: float) -> dict[Subscription, int]:
        """How many new messages each has had, once one has, the time is up, or `wake` is called.

        Fewer may be left to take, where newer ones have pushed them out.
        """
        news = {}
        for eventfd, _ in self._poll.poll(max(timeout_s, 0)):
            _libc.eventfd_read(eventfd, self._count)
            if eventfd != self._wake:
                news[self._subscriptions[eventfd]] = self._count[0]
        return news

    def wake(self) -> None:
        """Ends a wait, from any thread."""
        with self._closing:
            if not self._poll.closed:
                os.eventfd_write(self._wake, 1)

    def close(self) -> None:
        """Removes all subscriptions."""
        for subscription in list(self._subscriptions.values()):
            self.remove(subscription)
        with self._closing:
            self._poll.close()
            os.close(self._wake)

    def _new_eventfd(self) -> int:
        eventfd = os.eventfd(0)
        self._poll.register(eventfd, select.EPOLLIN)
        return eventfd


def _call_on_message(subscription: Subscription, function: Any, argument: int | None) -> None:
    """Has the middleware's thread call a C function with an argument and the number of new messages."""
    with subscription.handle:
        arguments = _Address(subscription.handle.pointer), function, _Address(argument)
        status = _libraries().rcl_with_gil.rcl_subscription_set_on_new_message_callback(*arguments)
    if status != _OK:
        raise RuntimeError(f"rcl cannot listen to {subscription.topic_name}: error {status}")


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
        if fast_dds.has_unique_flows():
            _make_anew(node, subscription, topic, has_own_port=True, copies_once=False)
        deadline = time.monotonic() + _CHECK_TIMEOUT_S
        taken = None
        rcl_allocator = RclAllocator(lambda _: None)
        with closing(WaitSet()) as waiting:
            waiting.add(subscription)
            publish_serialized(publisher, sent)
            while taken is None and time.monotonic() < deadline:
                taken = take_serialized(subscription, rcl_allocator) if waiting.wait(0.1) else None
        return (
            "" if taken and taken.cdr[len(PREAMBLE) : len(sent)] == sent[len(PREAMBLE) :] else "a test message was lost"
        )
    except Exception as error:  # a private name that has changed can raise anything
        return repr(error)
    finally:
        node.destroy_subscription(subscription)
        node.destroy_publisher(publisher)
