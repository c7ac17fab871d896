"""The fast way through the usual MCAP file, whose chunks are uncompressed and in order.

rosbags copies each message twice more while it holds the GIL, which halves the speed of a replay. Here a chunk is
read once, and its messages are views of it.
"""

import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

from tkdnn_ros.bags.types import Message

_CHUNK = struct.Struct("<33xI4xQ")  # its checksum, and the length of its records
_RECORD = struct.Struct("<BQ")  # kind, length
_MESSAGE = struct.Struct("<H4xQ8x")  # channel, time of recording
_MESSAGE_KIND = 5


def are_plain(chunks: Sequence[Any]) -> bool:
    """Takes the chunk index as rosbags has read it."""
    in_order = all(first.message_end_time <= second.message_start_time for first, second in pairwise(chunks))
    return in_order and not any(chunk.compression for chunk in chunks)


def read_plain(
    path: Path, chunks: Sequence[Any], channels: Mapping[int, tuple[str, str]], start_ns: int, stop_ns: int
) -> Iterator[Message]:
    """`channels` gives the topic and the type of each wanted channel."""
    with path.open("rb", buffering=0) as file:
        for chunk in chunks:
            is_in_time = chunk.message_end_time >= start_ns and chunk.message_start_time < stop_ns
            if is_in_time and any(map(chunk.channel_count.get, channels)):
                data = memoryview(os.pread(file.fileno(), chunk.chunk_length, chunk.chunk_start_offset))
                found = (each for each in _messages(data, channels) if start_ns <= each.time_ns < stop_ns)
                yield from sorted(found, key=attrgetter("time_ns"))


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
