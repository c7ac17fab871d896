"""Finds the files of a bag, and reads each: MCAP, sqlite3 or ROS 1, perhaps compressed, perhaps cut off.

rosbags reads what has a sound index, with two exceptions:

- An indexed MCAP file is read here chunk by chunk, so that a damaged chunk costs only its own messages. rosbags stops
  at such a chunk. It also copies each message twice more while it holds the GIL, which halves the speed of a replay.
- A file that rosbags refuses, above all one cut off before its index, is scanned from front to back. A scan yields the
  messages up to the damage, and then raises.
"""

import bz2
import mmap
import os
import re
import sqlite3
import struct
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from itertools import islice, zip_longest
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import zstandard
from mcap.exceptions import McapError
from zstandard import ZstdError

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.messages.cameras import read_image_message
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.messages.topics import CAMERA_TYPES
from tkdnn_ros.system.yaml_files import read_yaml

METADATA = "metadata.yaml"
_ROS1_SUFFIXES = (".bag", ".bag.active")
_STORAGE_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd", *_ROS1_SUFFIXES)

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_MESSAGE_MIB = 256

_CHUNK = struct.Struct("<25xQII")  # its size when unpacked, its checksum, and the length of its codec's name
_LENGTH = struct.Struct("<Q")
_RECORD = struct.Struct("<BQ")  # kind, length
_MESSAGE = struct.Struct("<H4xQ8x")  # channel, time of recording
_MESSAGE_KIND = 5
_TIME = attrgetter("time_ns")
_MAX_UNPACKED_BYTES = 1 << 30
_MAPPED_BYTES = 32 << 20  # all that is mapped counts as resident
_MAP_FLAGS = mmap.MAP_PRIVATE  # some FUSE file systems refuse a shared mapping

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
_ROS1_MESSAGE = b"\x02"
_ROS1_CHUNK = b"\x05"
_ROS1_CHUNK_INFO = b"\x06"
_ROS1_CONNECTION = b"\x07"


@dataclass(frozen=True)
class BagTopic:
    """A topic of a bag, with the number of its messages."""

    name: str
    type: str
    count: int


class Message(NamedTuple):
    """One recorded message, still serialised."""

    topic: str
    type: str
    time_ns: int
    """When it was recorded, which is not its header's stamp."""
    data: bytes | memoryview
    is_ros1: bool = False
    problem: str = ""
    """Why it has no data, for a message that could not be unpacked."""
    video_frame: tuple[Header, Frame] | None = None
    """In place of `data`, for an `Image` that was recorded as a packet of video."""

    def decode(self) -> Any:
        """A camera's message as the node reads it, or any other as rosbags does. Arrays share memory with `data`."""
        if self.type in CAMERA_TYPES:
            return self._checked(lambda cdr: read_image_message(cdr, self.type))
        return self._checked(lambda cdr: typestore().deserialize_cdr(cdr, self.type))

    def checked_cdr(self) -> memoryview:
        """As `cdr`, but a message that cannot be unpacked or converted raises `BadFrameError`."""
        return self._checked(memoryview)

    def _checked(self, read: Callable[[memoryview], Any]) -> Any:
        if self.problem:
            raise BadFrameError(self.problem)
        try:
            return read(self.cdr())
        except (MemoryError, ImportError, AttributeError):  # the machine's fault or a library's, not the message's
            raise
        except Exception as error:  # rosbags checks lengths with assertions, struct and numpy
            raise BadFrameError(f"the message is no valid {self.type}. Check what recorded it.") from error

    def cdr(self) -> memoryview:
        """The message as CDR, converted if it was recorded by ROS 1. A frame of video is converted to bgr8."""
        if self.video_frame:
            header, frame = self.video_frame
            return memoryview(encode_bgr_image(header, frame.to_bgr()))
        return typestore().ros1_to_cdr(self.data, self.type) if self.is_ros1 else memoryview(self.data)


@dataclass(frozen=True)
class Contents:
    """The topics of a bag or of one of its files, and the time that they span."""

    topics: list[BagTopic]
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Metadata:
    """What a bag's `metadata.yaml` says."""

    version: int
    files: list[Path]
    contents: Contents
    custom_data: Mapping[str, str] = field(default_factory=dict)


def is_storage(path: Path) -> bool:
    """Whether a path names a file that holds messages, going by its suffix."""
    return path.name.lower().endswith(_STORAGE_SUFFIXES) and not path.is_dir()


def is_ros1(path: Path) -> bool:
    return path.name.lower().endswith(_ROS1_SUFFIXES)


def storage_files(folder: Path) -> list[Path]:
    """A folder's files of messages, in the order of recording: drive_2.mcap before drive_10.mcap."""
    files = [file for file in folder.iterdir() if is_storage(file) and not file.name.startswith(".")]
    # `ros2 bag play` unpacks a compressed file beside itself, and a recorder packs one before it deletes it.
    files = [file for file in files if file.suffix != ".zstd" or file.with_suffix("") not in files]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def read_metadata(folder: Path) -> Metadata:
    document = read_yaml(folder / METADATA, "bag's metadata")
    try:
        info = document["rosbag2_bagfile_information"]
        topics = [
            BagTopic(entry["topic_metadata"]["name"], entry["topic_metadata"]["type"], int(entry["message_count"]))
            for entry in info["topics_with_message_count"]
        ]
        start = int(info["starting_time"]["nanoseconds_since_epoch"])
        return Metadata(
            int(info["version"]),
            [folder / PurePosixPath(name).name for name in info["relative_file_paths"]],
            Contents(topics, start, start + int(info["duration"]["nanoseconds"])),
            dict(info.get("custom_data") or {}),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise TkdnnError(f"{folder / METADATA}: this is not the whole metadata of a bag.") from error


class Storage:
    """One file of a bag. It gives all that can be read, and calls `on_damage` where that is not all."""

    def __init__(self, path: Path, on_damage: Callable[[Exception], None]) -> None:
        path.open("rb").close()  # a file that we may not read is not a damaged one
        self._path = path
        self._is_ros1 = is_ros1(path)
        self._on_damage = on_damage
        self.held: Counter[str] = Counter()
        """How many messages of each topic the file has shown itself to hold, once `messages` has ended."""

    def contents(self) -> Contents:
        """The topics and the span of time, from the index or else from a scan."""
        if reader := self._open_indexed():
            with closing(reader):
                topics = [BagTopic(each.topic, each.msgtype, each.msgcount) for each in reader.connections]
                return Contents(topics, reader.start_time, reader.end_time - 1)
        counts: Counter[tuple[str, str]] = Counter()
        start_ns = 2**63 - 1
        end_ns = 0
        for message in self._scan():
            counts[message.topic, message.type] += 1
            start_ns = min(start_ns, message.time_ns)
            end_ns = max(end_ns, message.time_ns)
        return Contents([BagTopic(*key, count) for key, count in counts.items()], start_ns, end_ns)

    def messages(self, topics: Collection[str], start_ns: int, stop_ns: int, mapped: bool) -> Iterator[Message]:
        """The messages of these topics, from `start_ns` until before `stop_ns`."""
        return map(_unpacked_message, self._messages(topics, start_ns, stop_ns, mapped))

    def _messages(self, topics: Collection[str], start_ns: int, stop_ns: int, mapped: bool) -> Iterator[Message]:
        given: Counter[tuple[str, int]] = Counter()
        if reader := self._open_indexed():
            with closing(reader):
                for each in reader.connections:
                    self.held[each.topic] += each.msgcount
                connections = [each for each in reader.connections if each.topic in topics]
                if self._path.suffix == ".mcap":
                    channels = {each.id: (each.topic, each.msgtype) for each in connections}
                    chunks = reader.storage.chunks
                    yield from _read_chunks(self._path, chunks, channels, start_ns, stop_ns, mapped, self._on_damage)
                    return
                try:
                    # To rosbags, no connections means all.
                    for each, time_ns, data in reader.messages(connections, start_ns, stop_ns) if connections else ():
                        if time_ns > start_ns:
                            start_ns = time_ns
                            given = Counter()
                        given[each.topic, time_ns] += 1
                        yield Message(each.topic, each.msgtype, time_ns, data, self._is_ros1)
                    return
                except (MemoryError, ImportError, AttributeError):
                    raise
                except Exception:  # only the scan can tell damage from a fault of rosbags, and it goes on from here
                    self.held.clear()
        for message in self._scan():
            self.held[message.topic] += 1
            if given[message.topic, message.time_ns]:
                given[message.topic, message.time_ns] -= 1
            elif message.topic in topics and start_ns <= message.time_ns < stop_ns:
                yield message

    def _open_indexed(self) -> Any:
        """An open reader from rosbags, or None where the file has to be scanned."""
        from rosbags import rosbag1, rosbag2

        if _has_write_ahead_log(self._path):
            return None
        try:
            reader: Any = rosbag1.Reader(self._path) if self._is_ros1 else rosbag2.Reader(self._path)
            reader.open()
        except Exception:  # a damaged index can raise nearly anything, and the scan tells whether it is damaged
            return None
        # Without a message index, rosbags skips an MCAP's chunks in silence, or stops where its times step back.
        if self._path.suffix == ".mcap" and not any(chunk.message_index_offsets for chunk in reader.storage.chunks):
            reader.close()
            return None
        return reader

    def _scan(self) -> Iterator[Message]:
        try:
            yield from scan(self._path)
        except DAMAGE_ERRORS as error:
            if isinstance(error, sqlite3.OperationalError) and "no such" not in str(error):  # as of a failing disk
                raise OSError(f"{self._path}: {error}") from error
            self._on_damage(error)


def unpack_file(packed: Path, target: Path) -> None:
    """Unpacks a file of a bag of compression mode `file`. What precedes any damage is kept."""
    with packed.open("rb") as source, target.open("wb") as sink:
        try:
            zstandard.ZstdDecompressor().copy_stream(source, sink)
        except zstandard.ZstdError:
            return  # the reader of `target` finds it cut off, and says so


def _unpacked_message(message: Message) -> Message:
    """Unpacks a message of a bag of compression mode `message`. No CDR message starts as a zstd frame does."""
    if message.is_ros1 or message.data[:4] != _ZSTD_MAGIC:
        return message
    try:
        pieces = zstandard.ZstdDecompressor().read_to_iter(message.data, write_size=1 << 20)
        kept = list(islice(pieces, _MAX_MESSAGE_MIB))
        if next(pieces, None) is None:
            return message._replace(data=b"".join(kept))
        problem = f"the message unpacks to more than {_MAX_MESSAGE_MIB} MiB. Check what recorded it."
    except zstandard.ZstdError:
        problem = "the message's zstd data is corrupt. Copy the bag again."
    return message._replace(data=b"", problem=problem)


def _read_chunks(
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
                records = _chunk_records(memoryview(read(chunk.chunk_length, chunk.chunk_start_offset)))
                indexed = sum(chunk.channel_count.get(each, 0) for each in channels)
                for message in _chunk_messages(records, channels, indexed):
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
        self._descriptor = descriptor
        self._file_size = os.fstat(descriptor).st_size
        self._start = 0
        self._stretch = memoryview(b"")

    def read(self, size: int, offset: int) -> memoryview:
        if offset < self._start or offset + size > self._start + len(self._stretch):
            self._start = start = offset - offset % mmap.ALLOCATIONGRANULARITY
            length = min(self._file_size - start, max(_MAPPED_BYTES, offset + size - start))
            self._stretch = memoryview(mmap.mmap(self._descriptor, length, _MAP_FLAGS, mmap.PROT_READ, offset=start))
        # Page faults alone read a disk at half its speed.
        os.posix_fadvise(self._descriptor, offset + size, 2 * size, os.POSIX_FADV_WILLNEED)
        return self._stretch[offset - self._start :][:size]


def _chunk_records(chunk: memoryview) -> memoryview:
    size, checksum, name_length = _CHUNK.unpack_from(chunk)
    codec = bytes(chunk[_CHUNK.size :][:name_length])
    (length,) = _LENGTH.unpack_from(chunk, _CHUNK.size + name_length)
    records = chunk[_CHUNK.size + name_length + _LENGTH.size :][:length]
    if codec:
        records = memoryview(_unpack_chunk(records, codec, size))
    if len(records) != size or (checksum and zlib.crc32(records) != checksum):
        raise ValueError("damaged chunk")
    return records


def _unpack_chunk(data: memoryview, codec: bytes, size: int) -> bytes:
    if size > _MAX_UNPACKED_BYTES:
        raise ValueError("a chunk claims more than 1 GiB")
    if codec == b"zstd":
        return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(size)
    import lz4.frame

    with _lz4_errors():
        return lz4.frame.LZ4FrameDecompressor().decompress(data, size)


def _chunk_messages(records: memoryview, channels: Mapping[int, tuple[str, str]], indexed: int) -> Iterator[Message]:
    """The wanted messages in one chunk. `indexed` is how many of them the index counts there."""
    while records:
        kind, size = _RECORD.unpack_from(records)
        body = records[_RECORD.size :][:size]
        records = records[_RECORD.size + size :]
        if not kind or len(body) < size:
            raise ValueError("damaged record")
        if kind == _MESSAGE_KIND:
            channel, time_ns = _MESSAGE.unpack_from(body)
            if channel in channels:
                indexed -= 1
                yield Message(*channels[channel], time_ns, body[_MESSAGE.size :])
    if indexed > 0:
        raise ValueError("a chunk holds fewer messages than its index counts")


def scan(path: Path) -> Iterator[Message]:
    """Every message of a file, from its start."""
    return {".mcap": _scan_mcap, ".db3": _scan_sqlite}.get(path.suffix.lower(), _scan_ros1)(path)


def _scan_mcap(path: Path) -> Iterator[Message]:
    from mcap import records
    from mcap.stream_reader import StreamReader

    types = {0: ""}
    channels = {}
    with path.open("rb") as file, _lz4_errors():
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
    mode = "mode=ro" if _has_write_ahead_log(path) else "immutable=1"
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


def _has_write_ahead_log(path: Path) -> bool:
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
def _lz4_errors() -> Iterator[None]:
    """Turns lz4's complaint about bad data, a plain RuntimeError, into one of the `DAMAGE_ERRORS`."""
    try:
        yield
    except RuntimeError as error:
        if "LZ4" not in str(error) and "Frame incomplete" not in str(error):
            raise
        raise ValueError("damaged chunk") from error


def _ros1_fields(data: bytes) -> dict[str, bytes]:
    stream = BytesIO(data)
    fields = {}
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
