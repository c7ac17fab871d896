"""One file of a bag: MCAP, sqlite3 or ROS 1, perhaps compressed, perhaps cut off."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import zstandard

from tkdnn_ros.bags.storage import salvage
from tkdnn_ros.bags.storage.chunks import read_chunks
from tkdnn_ros.bags.storage.layout import Contents, is_ros1
from tkdnn_ros.bags.types import Message, Topic

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_MESSAGE_MIB = 256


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
                topics = [Topic(each.topic, each.msgtype, each.msgcount) for each in reader.connections]
                return Contents(topics, reader.start_time, reader.end_time - 1)
        counts: Counter[tuple[str, str]] = Counter()
        start_ns, end_ns = 2**63 - 1, 0
        for message in self._scan():
            counts[message.topic, message.type] += 1
            start_ns, end_ns = min(start_ns, message.time_ns), max(end_ns, message.time_ns)
        return Contents([Topic(*key, count) for key, count in counts.items()], start_ns, end_ns)

    def messages(self, topics: Collection[str], start_ns: int, stop_ns: int, mapped: bool) -> Iterator[Message]:
        """The messages of these topics, from `start_ns` until before `stop_ns`."""
        return map(_unpacked, self._messages(topics, start_ns, stop_ns, mapped))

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
                    yield from read_chunks(self._path, chunks, channels, start_ns, stop_ns, mapped, self._on_damage)
                    return
                try:
                    # To rosbags, no connections means all.
                    for each, time_ns, data in reader.messages(connections, start_ns, stop_ns) if connections else ():
                        if time_ns > start_ns:
                            start_ns, given = time_ns, Counter()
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

        if salvage.has_write_ahead_log(self._path):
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
            yield from salvage.scan(self._path)
        except salvage.DAMAGE_ERRORS as error:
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


def _unpacked(message: Message) -> Message:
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
