"""Reads an indexed MCAP file chunk by chunk, so that a damaged chunk costs only its own messages.

rosbags stops at such a chunk. It also copies each message twice more while it holds the GIL, which halves the speed of
a replay. Here a chunk is read once, and its messages are views of it.
"""

import mmap
import os
import struct
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any

import zstandard

from tkdnn_ros.bags.storage.salvage import DAMAGE_ERRORS, lz4_errors
from tkdnn_ros.bags.types import Message

_CHUNK = struct.Struct("<25xQII")  # its size when unpacked, its checksum, and the length of its codec's name
_LENGTH = struct.Struct("<Q")
_RECORD = struct.Struct("<BQ")  # kind, length
_MESSAGE = struct.Struct("<H4xQ8x")  # channel, time of recording
_MESSAGE_KIND = 5
_TIME = attrgetter("time_ns")
_MAX_UNPACKED_BYTES = 1 << 30
_MAPPED_BYTES = 32 << 20  # all that is mapped counts as resident
_MAP_FLAGS = mmap.MAP_PRIVATE  # some FUSE file systems refuse a shared mapping


def read_chunks(
    path: Path,
    chunks: Sequence[Any],
    channels: Mapping[int, tuple[str, str]],
    start_ns: int,
    stop_ns: int,
    mapped: bool,
    on_damage: Callable[[Exception], None],
) -> Iterator[Message]:
    """The messages in the order of their times, which overlapping chunks do not have.

    `chunks` is the index as rosbags has read it, and `channels` gives the topic and the type of each wanted channel.
    `mapped` is as for `Bag.messages`.
    """
    wanted = (each for each in chunks if any(map(each.channel_count.get, channels)))
    in_time = [each for each in wanted if each.message_end_time >= start_ns and each.message_start_time < stop_ns]
    in_time.sort(key=attrgetter("message_start_time"))
    waiting: list[Message] = []
    with path.open("rb", buffering=0) as file:
        read = _Mapper(file.fileno()).read if mapped else partial(os.pread, file.fileno())
        size = path.stat().st_size
        for chunk, following in zip_longest(in_time, in_time[1:]):
            try:
                if chunk.chunk_start_offset + chunk.chunk_length > size:
                    raise EOFError
                records = _records(memoryview(read(chunk.chunk_length, chunk.chunk_start_offset)))
                for message in _messages(records, channels, sum(chunk.channel_count.get(each, 0) for each in channels)):
                    if start_ns <= message.time_ns < stop_ns:
                        waiting.append(message)
            except DAMAGE_ERRORS as error:
                on_damage(error)
            waiting.sort(key=_TIME)
            due = bisect_right(waiting, following.message_start_time, key=_TIME) if following else len(waiting)
            yield from waiting[:due]
            del waiting[:due]


class _Mapper:
    """Maps one stretch of a file at a time. An earlier one lasts as long as its messages do."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._file_size = descriptor, os.fstat(descriptor).st_size
        self._start, self._stretch = 0, memoryview(b"")

    def read(self, size: int, offset: int) -> memoryview:
        if offset < self._start or offset + size > self._start + len(self._stretch):
            self._start = start = offset - offset % mmap.ALLOCATIONGRANULARITY
            length = min(self._file_size - start, max(_MAPPED_BYTES, offset + size - start))
            self._stretch = memoryview(mmap.mmap(self._descriptor, length, _MAP_FLAGS, mmap.PROT_READ, offset=start))
        # Page faults alone read a disk at half its speed.
        os.posix_fadvise(self._descriptor, offset + size, 2 * size, os.POSIX_FADV_WILLNEED)
        return self._stretch[offset - self._start :][:size]


def _records(chunk: memoryview) -> memoryview:
    size, checksum, name_length = _CHUNK.unpack_from(chunk)
    codec = bytes(chunk[_CHUNK.size :][:name_length])
    (length,) = _LENGTH.unpack_from(chunk, _CHUNK.size + name_length)
    records = chunk[_CHUNK.size + name_length + _LENGTH.size :][:length]
    if codec:
        records = memoryview(_unpack(records, codec, size))
    if len(records) != size or (checksum and zlib.crc32(records) != checksum):
        raise ValueError("damaged chunk")
    return records


def _unpack(data: memoryview, codec: bytes, size: int) -> bytes:
    if size > _MAX_UNPACKED_BYTES:
        raise ValueError("a chunk claims more than 1 GiB")
    if codec == b"zstd":
        return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(size)
    import lz4.frame

    with lz4_errors():
        return lz4.frame.LZ4FrameDecompressor().decompress(data, size)


def _messages(records: memoryview, channels: Mapping[int, tuple[str, str]], indexed: int) -> Iterator[Message]:
    """The wanted messages in one chunk. `indexed` is how many of them the index counts there."""
    while records:
        kind, size = _RECORD.unpack_from(records)
        body, records = records[_RECORD.size :][:size], records[_RECORD.size + size :]
        if not kind or len(body) < size:
            raise ValueError("damaged record")
        if kind == _MESSAGE_KIND:
            channel, time_ns = _MESSAGE.unpack_from(body)
            if channel in channels:
                indexed -= 1
                yield Message(*channels[channel], time_ns, body[_MESSAGE.size :])
    if indexed > 0:
        raise ValueError("a chunk holds fewer messages than its index counts")
