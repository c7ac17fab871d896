"""What the node knows of Fast DDS: its version, and how to take a large message from it with one copy.

Its rmw copies a serialised message twice: into a buffer of its own, and from there into the caller's. A typed take
hands the payload to the type's deserialiser instead. So a subscription gets a deserialiser that only copies it.
Fast DDS calls that under its locks, where a wait for the GIL could deadlock, so Numba makes it machine code.
"""

import ctypes
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

from tkdnn_ros.messages.cdr import PREAMBLE

_Size = ctypes.c_ssize_t

_WITH_SOUND_FLOWS = (2, 14, 5)  # earlier ones may announce a port that another process holds
_FIRST_UNKNOWN = (3, 3)  # a later rmw may have other callbacks
_RMW = "rmw_fastrtps_cpp"  # rmw_fastrtps_dynamic_cpp never calls our deserialiser, and would overrun the message
_FAST_CDR = "libfastcdr.so.2"
_IDENTIFIER = ctypes.create_string_buffer(b"rosidl_typesupport_fastrtps_c")
_Pointers = _Size * 16
"""Room for a `rosidl_message_type_support_t` or a `message_type_support_callbacks_t`. Both hold only pointers."""
_CALLBACKS = 1  # in the first
_FIND = 2
_DESERIALISE = 3  # in the second
_making = Lock()


@cache
def version() -> tuple[int, ...]:
    """That of the Fast DDS that this process has loaded, or nothing. Call it once the middleware is loaded."""
    found = re.search(rb"/\S*/libfast(?:rtps|dds)\.so\S*", Path("/proc/self/maps").read_bytes())
    if found is None:
        return ()
    library = Path(os.fsdecode(found[0]))
    names = library.parent.glob(f"{library.name}*")  # only one of its names has the whole version
    return max(tuple(map(int, re.findall(r"\.(\d+)", each.name))) for each in names)


def has_unique_flows() -> bool:
    """Whether a subscription can have a port, and so a receiving thread, of its own."""
    return version() >= _WITH_SOUND_FLOWS


def counts_all_messages() -> bool:
    """Whether each new message is reported, so that no take need fail. Humble's can miss some of two publishers'."""
    return version() >= _WITH_SOUND_FLOWS


def can_copy_once() -> bool:
    """Whether `copying_type_support` serves here."""
    from rclpy.utilities import get_rmw_implementation_identifier

    return get_rmw_implementation_identifier() == _RMW and _WITH_SOUND_FLOWS <= version() < _FIRST_UNKNOWN


def copying_type_support(type_support: int) -> int:
    """A type's support, but with a deserialiser that copies the payload into an `rmw_serialized_message_t`.

    If that has too little room, it gets a buffer from `malloc`. This loads Numba.
    """
    with _making:  # of two that were made at once, the cache would let one go
        return ctypes.addressof(_copying_type_support(type_support)[0])


@cache  # Fast DDS keeps pointers to all of it
def _copying_type_support(type_support: int) -> tuple[Any, ...]:
    """The outer handle comes first. It finds the inner one of each middleware, which leads to the callbacks."""
    from numba import cfunc

    find = _function("librosidl_runtime_c.so", "get_message_typesupport_handle", _Size, _Size, _Size)
    original = find(type_support, ctypes.addressof(_IDENTIFIER))
    inner = _copy_of(original)
    callbacks = _copy_of(inner[_CALLBACKS])
    callbacks[_DESERIALISE] = _deserialiser().address
    inner[_CALLBACKS] = ctypes.addressof(callbacks)
    ours = ctypes.addressof(inner)

    def find_ours(_: int, identifier: int) -> int:
        found = find(type_support, identifier)
        return ours if found == original else found

    finder = cfunc("intp(intp, intp)")(find_ours)
    outer = _copy_of(type_support)
    outer[_FIND] = finder.address
    return outer, inner, callbacks, finder


def _copy_of(address: int) -> Any:
    return _Pointers.from_buffer_copy(_Pointers.from_address(address))


@cache
def _deserialiser() -> Any:
    from numba import cfunc

    from tkdnn_ros.system.streaming import stream_copy

    start_of = _function(_FAST_CDR, "_ZN8eprosima7fastcdr3Cdr18get_buffer_pointerEv", _Size, _Size)
    jump = _function(_FAST_CDR, "_ZN8eprosima7fastcdr3Cdr4jumpEm", ctypes.c_uint8, _Size, _Size)
    malloc = _function(None, "malloc", _Size, _Size)
    read_already = len(PREAMBLE)

    def copy(cdr: int, message: Any) -> bool:
        size = read_already
        for bit in range(31, -1, -1):  # a `Cdr` tells its length only by refusing to jump past its end
            size += (1 << bit) * jump(cdr, 1 << bit)
        if size > message[2]:  # its fields are the buffer, the length and the capacity
            message[0] = malloc(size)
            message[2] = size if message[0] else 0
        message[1] = min(size, message[2])
        stream_copy(message[0], start_of(cdr), message[1])
        return message[1] == size

    return cfunc("boolean(intp, CPointer(intp))")(copy)


def _function(library: str | None, name: str, result: Any, *arguments: Any) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL(library)))
