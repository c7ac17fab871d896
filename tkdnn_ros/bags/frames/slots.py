"""Frames pass from one process to another in slots: files in memory, which grow to fit."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from tkdnn_ros.bags.types import Message
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images import jpeg
from tkdnn_ros.images.pinner import Pinner
from tkdnn_ros.messages.cameras import frame_of
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE

Decoded = tuple[Header, Frame] | BadFrameError

# Plain tuples, which pickle several times faster than classes do.
_Origin = tuple[str, str, int, bool]
_Contents = tuple[int, tuple[int, ...], tuple[int, int, str, bool], tuple[int, int, str]]
Parcel = tuple[int, _Origin, _Contents | BadFrameError | bytes]
"""What `fill` tells `Slots.open`. A JPEG that is left packed is small, and comes as its message's bytes."""

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def decode(message: Message, decode_jpeg: jpeg.Decode = jpeg.decode_frame) -> Decoded:
    """A camera message's header and picture, or what is wrong with it."""
    try:
        image = message.decode()
        return image.header, frame_of(image, message.topic, decode_jpeg)
    except BadFrameError as error:
        return error


def fill(slot: int, descriptor: int, message: Message, keep_data: bool, leave_jpeg: bool = False) -> Parcel:
    """Decodes a camera message into a slot. `keep_data` puts the message itself behind the frame."""
    origin = (message.topic, message.type, message.time_ns, message.is_ros1)
    if leave_jpeg and _holds_jpeg(message):
        return slot, origin, bytes(message.data)
    decoded = decode(message)
    if isinstance(decoded, BadFrameError):
        return slot, origin, decoded
    header, frame = decoded
    parts = [frame.rows.data, memoryview(message.data if keep_data else b"")]
    size = parts[0].nbytes + parts[1].nbytes
    if os.pwritev(descriptor, parts, 0) < size:
        raise TkdnnError("there is no memory left for the frames that are read ahead. Add swap, or lower max_batch.")
    picture = (frame.width, frame.height, frame.encoding, frame.big_endian)
    return slot, origin, (size, frame.rows.shape, picture, (header.sec, header.nanosec, header.frame_id))


def _holds_jpeg(message: Message) -> bool:
    try:
        return message.type == COMPRESSED_IMAGE and message.decode().data[:2] == jpeg.START
    except BadFrameError:
        return False


class Slots:
    """The slots, as their receiver holds them. The sender is a child process, which inherits the descriptors."""

    def __init__(self, count: int) -> None:
        self.free = list(range(count))
        """A slot comes back here once nothing refers to its frame any more."""
        self._mapped: dict[int, Pixels] = {}
        self._watching: dict[int, weakref.ref[Pixels]] = {}  # a reference that is dropped never calls back
        self.descriptors: list[int] = []
        try:
            self.descriptors.extend(_file_in_memory() for _ in range(count))
        except OSError:
            self.close()
            raise

    def open(self, parcel: Parcel, pinner: Pinner | None) -> tuple[Message, Decoded | None]:
        """The message and its frame, if that is decoded. With a pinner they stay in the slot, and else are copied."""
        slot, (topic, kind, time_ns, is_ros1), contents = parcel
        if isinstance(contents, bytes):
            self.free.append(slot)
            return Message(topic, kind, time_ns, contents, is_ros1), None
        if isinstance(contents, BadFrameError):
            self.free.append(slot)
            return Message(topic, kind, time_ns, b"", is_ros1), contents
        size, (row_count, step), picture, header = contents
        # An array of its own, which every view of this frame keeps alive.
        lent = np.frombuffer(self._map(slot, size, pinner).data, np.uint8, size)
        self._watching[slot] = weakref.ref(lent, lambda _: self.free.append(slot))
        if pinner is None:
            lent = lent.copy()
        frame = Frame(lent[: row_count * step].reshape(row_count, step), *picture)
        return Message(topic, kind, time_ns, lent.data[row_count * step :], is_ros1), (Header(*header), frame)

    def close(self) -> None:
        self._mapped.clear()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _map(self, slot: int, size: int, pinner: Pinner | None) -> Pixels:
        memory = self._mapped.get(slot)
        if memory is None or memory.size < size:
            if pinner and memory is not None:
                pinner.unpin(memory)
            memory = self._mapped[slot] = np.frombuffer(mmap.mmap(self.descriptors[slot], size), np.uint8)
            if pinner:
                pinner.pin(memory)
        return memory


def _file_in_memory() -> int:
    """Makes a file in memory. Unlike /dev/shm, it is not capped in a container, and cannot be left behind."""
    descriptor: int = _libc.memfd_create(b"tkdnn-frame", _MFD_CLOEXEC)  # portable builds of Python lack `os`'s
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
