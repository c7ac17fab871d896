"""Front-to-back readers for the files that rosbags refuses: above all those cut off before their index.

Each yields the messages up to the damage, and then raises.
"""

import bz2
import os
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from mcap.exceptions import McapError
from zstandard import ZstdError

from tkdnn_ros.bags.types import Message

DAMAGE_ERRORS = (
    ValueError,
    LookupError,
    EOFError,
    OverflowError,
    struct.error,
    sqlite3.DatabaseError,
    McapError,
    ZstdError,
)
"""What wrong bytes make our readers raise. Any other error is a fault of the machine or of a library."""

_ROS1_MAGIC = b"#ROSBAG V2.0\n"
_ROS1_MESSAGE, _ROS1_CHUNK, _ROS1_CHUNK_INFO, _ROS1_CONNECTION = b"\x02", b"\x05", b"\x06", b"\x07"


def scan(path: Path) -> Iterator[Message]:
    """Every message of a file, from its start."""
    return {".mcap": _scan_mcap, ".db3": _scan_sqlite}.get(path.suffix.lower(), _scan_ros1)(path)


def _scan_mcap(path: Path) -> Iterator[Message]:
    from mcap import records
    from mcap.stream_reader import StreamReader

    types, channels = {0: ""}, {}
    with path.open("rb") as file, lz4_errors():
        for record in StreamReader(file, validate_crcs=True, record_size_limit=path.stat().st_size).records:
            if isinstance(record, records.Schema):
                types[record.id] = _ros2_type(record.name)
            elif isinstance(record, records.Channel):
                channels[record.id] = record
            elif isinstance(record, records.Message):
                channel = channels[record.channel_id]
                is_ros1 = channel.message_encoding == "ros1"
                yield Message(channel.topic, types[channel.schema_id], record.log_time, record.data, is_ros1)


def _scan_sqlite(path: Path) -> Iterator[Message]:
    # A recorder that was killed leaves its newest messages in a write-ahead log, which `immutable` ignores.
    mode = "mode=ro" if has_write_ahead_log(path) else "immutable=1"
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, check_same_thread=False)) as database:
        database.execute("PRAGMA writable_schema = ON")  # accepts a file that is shorter than its header says
        topics = {row[0]: row[1:] for row in database.execute("SELECT id, name, type FROM topics")}
        for topic_id, time_ns, data in database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY id"):
            name, message_type = topics[topic_id]
            if not (isinstance(time_ns, int) and isinstance(data, bytes)):
                raise ValueError("damaged row")
            yield Message(name, message_type, time_ns, data)
        pages, page_size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
        if mode != "mode=ro" and path.stat().st_size < pages * page_size:
            raise EOFError


def has_write_ahead_log(path: Path) -> bool:
    """Whether a sqlite3 file has a log of changes beside it, as after a recorder that was killed."""
    log = path.with_name(path.name + "-wal")
    return log.is_file() and log.stat().st_size > 0


def _scan_ros1(path: Path) -> Iterator[Message]:
    topics = {}
    is_indexed = False
    with path.open("rb") as file:
        if file.read(len(_ROS1_MAGIC)) != _ROS1_MAGIC:
            raise ValueError("no ROS 1 bag")
        for header, data in _ros1_records(file):
            if header["op"] == _ROS1_CONNECTION:
                topics[header["conn"]] = header["topic"].decode(), _ros2_type(_ros1_fields(data)["type"].decode())
            elif header["op"] == _ROS1_MESSAGE:
                seconds, nanoseconds = struct.unpack("<II", header["time"])
                name, message_type = topics[header["conn"]]
                yield Message(name, message_type, seconds * 10**9 + nanoseconds, data, is_ros1=True)
            is_indexed |= header["op"] == _ROS1_CHUNK_INFO
    if not is_indexed:
        raise EOFError


def _ros1_records(file: BinaryIO) -> Iterator[tuple[dict[str, bytes], bytes]]:
    """The records of a ROS 1 bag, with those of each chunk in the chunk's place."""
    while length := file.read(4):
        header = _ros1_fields(_sized(file, length))
        length = file.read(4)
        if header["op"] != _ROS1_CHUNK:
            yield header, _sized(file, length)
        elif header["compression"] != b"none":  # a plain chunk's records simply follow, even if it was never closed
            yield from _ros1_records(BytesIO(_unpack_ros1(_sized(file, length), header["compression"])))


def _unpack_ros1(data: bytes, compression: bytes) -> bytes:
    import lz4.frame

    try:
        return bz2.decompress(data) if compression == b"bz2" else lz4.frame.decompress(data)
    except (OSError, RuntimeError) as error:  # how these two report bad data
        raise ValueError("damaged chunk") from error


@contextmanager
def lz4_errors() -> Iterator[None]:
    """Turns lz4's complaint about bad data, a plain RuntimeError, into one of the `DAMAGE_ERRORS`."""
    try:
        yield
    except RuntimeError as error:
        if "LZ4" not in str(error) and "Frame incomplete" not in str(error):
            raise
        raise ValueError("damaged chunk") from error


def _ros1_fields(data: bytes) -> dict[str, bytes]:
    stream, fields = BytesIO(data), {}
    while length := stream.read(4):
        name, value = _sized(stream, length).split(b"=", 1)
        fields[name.decode()] = value
    return fields


def _sized(file: BinaryIO, length: bytes) -> bytes:
    (size,) = struct.unpack("<I", length)
    position = file.tell()
    if size > file.seek(0, os.SEEK_END) - position:  # a damaged length must not be allocated
        raise EOFError
    file.seek(position)
    return file.read(size)


def _ros2_type(name: str) -> str:
    return name.replace("/", "/msg/") if name.count("/") == 1 else name
