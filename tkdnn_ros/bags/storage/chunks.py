"""The fast way through the usual MCAP file, whose chunks are uncompressed and in order.

rosbags copies each message twice more while it holds the GIL, which halves the speed of a replay. Here a chunk is
read once, and its messages are views of it.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

from tkdnn_ros.bags.types import Message

_CHUNK = struct.Struct("<33xI4xQ")  # its checksum, and the length of its records
_RECORD = struct.Struct("<BQ")  # kind, length
_MESSAGE = struct.Struct("<H4xQ8x")  # channel, time of recording
_MESSAGE_KIND = 5
_MAPPED_BYTES = 32 << 20  # all that is mapped counts as resident
_MAP_FLAGS = mmap.MAP_PRIVATE  # some FUSE file systems refuse a shared mapping


def are_plain(chunks: Sequence[Any]) -> bool:
    """Takes the chunk index as rosbags has read it."""
    in_order = all(first.message_end_time <= second.message_start_time for first, second in pairwise(chunks))
    return in_order and not any(chunk.compression for chunk in chunks)


def read_plain(
    path: Path,
    chunks: Sequence[Any],
    channels: Mapping[int, tuple[str, str]],
    start_ns: int,
    stop_ns: int,
    mapped: bool,
) -> Iterator[Message]:
    """`channels` gives the topic and the type of each wanted channel. `mapped` is as for `Bag.messages`."""
    with path.open("rb", buffering=0) as file:
        read = _Mapper(file.fileno()).read if mapped else partial(os.pread, file.fileno())
        for chunk in chunks:
            is_in_time = chunk.message_end_time >= start_ns and chunk.message_start_time < stop_ns
            if is_in_time and any(map(chunk.channel_count.get, channels)):
                data = memoryview(read(chunk.chunk_length, chunk.chunk_start_offset))
                found = (each for each in _messages(data, channels) if start_ns <= each.time_ns < stop_ns)
                yield from sorted(found, key=attrgetter("time_ns"))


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


def _messages(chunk: memoryview, channels: Mapping[int, tuple[str, str]]) -> Iterator[Message]:
    checksum, length = _CHUNK.unpack_from(chunk)
    records = chunk[_CHUNK.size :][:length]
    if len(records) < length or (checksum and zlib.crc32(records) != checksum):
        raise ValueError("damaged chunk")
    while records:
        kind, size = _RECORD.unpack_from(records)
        body, records = records[_RECORD.size :][:size], records[_RECORD.size + size :]
        if not kind or len(body) < size:
            raise ValueError("damaged record")
        if kind == _MESSAGE_KIND:
            channel, time_ns = _MESSAGE.unpack_from(body)
            if channel in channels:
                yield Message(*channels[channel], time_ns, body[_MESSAGE.size :])
