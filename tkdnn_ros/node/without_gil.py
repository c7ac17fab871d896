"""Takes and publishes large messages through rcl itself, without holding the GIL.

rclpy holds it over two or three copies of the frame, and the GPU thread stands still meanwhile.
"""

import ctypes
import weakref
from typing import NamedTuple

import numpy as np
from rclpy.publisher import Publisher
from rclpy.subscription import Subscription

_OK = 0
_TAKE_FAILED = 401
_NO_SEQUENCE_NUMBER = 2**64 - 1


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


# rclpy has loaded both libraries. Calls through PyDLL keep the GIL, which is quicker for those that are short.
_rcutils = ctypes.PyDLL("librcutils.so")
_rcutils.rcutils_get_default_allocator.restype = _Allocator
_ALLOCATOR = _rcutils.rcutils_get_default_allocator()
_rcl = ctypes.CDLL("librcl.so")


class _SerializedMessage(ctypes.Structure):
    """`rmw_serialized_message_t`."""

    _fields_ = (
        ("buffer", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("allocator", _Allocator),
    )


class _Owner:
    """Lends the buffer that the middleware allocated to numpy, and frees it when the last array over it has gone."""

    def __init__(self, message: _SerializedMessage) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (message.buffer, True),
            "shape": (message.length,),
            "typestr": "|u1",
        }
        weakref.finalize(self, _rcutils.rcutils_uint8_array_fini, ctypes.byref(message)).atexit = False


class Taken(NamedTuple):
    cdr: memoryview
    publisher: bytes
    sequence_number: int | None
    """Its number at the publisher, if the middleware tells."""


def take_serialized(subscription: Subscription) -> Taken | None:
    """The next message, if there is one."""
    message, info = _SerializedMessage(allocator=_ALLOCATOR), _MessageInfo()
    with subscription.handle:
        handle = ctypes.c_void_p(subscription.handle.pointer)
        status = _rcl.rcl_take_serialized_message(handle, ctypes.byref(message), ctypes.byref(info), None)
    owner = _Owner(message)
    if status == _TAKE_FAILED:
        return None
    if status != _OK:
        raise RuntimeError(f"rcl cannot take a message from {subscription.topic_name}: error {status}")
    number = info.publication_sequence_number
    return Taken(np.asarray(owner).data, bytes(info.publisher), number if 0 < number < _NO_SEQUENCE_NUMBER else None)


def publish_serialized(publisher: Publisher, data: bytes) -> None:
    message = _SerializedMessage(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p), len(data), len(data), _ALLOCATOR)
    with publisher.handle:
        handle = ctypes.c_void_p(publisher.handle.pointer)
        status = _rcl.rcl_publish_serialized_message(handle, ctypes.byref(message), None)
    if status != _OK:
        raise RuntimeError(f"rcl cannot publish on {publisher.topic_name}: error {status}")
