"""One file of a bag: MCAP, sqlite3 or ROS 1, perhaps compressed, perhaps cut off."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from tkdnn_ros.bags.storage import salvage
from tkdnn_ros.bags.storage.chunks import are_plain, read_plain
from tkdnn_ros.bags.storage.layout import Contents, is_ros1
from tkdnn_ros.bags.types import Message, Topic

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Storage:
    """Gives all that can be read, and calls `on_damage` where that is not all."""

    def __init__(self, path: Path, on_damage: Callable[[Exception], None]) -> None:
        path.open("rb").close()  # a file that we may not read is not a damaged one
        self._path = path
        self._is_ros1 = is_ros1(path)
        self._on_damage = on_damage

    def contents(self) -> Contents:
        if reader := self._open_indexed():
            with closing(reader):
                topics = [Topic(each.topic, each.msgtype, each.msgcount) for each in reader.connections]
                return Contents(topics, reader.start_time, reader.end_time - 1)
        counts: Counter[tuple[str, str]] = Counter()
        start_ns, end_ns = 2**63 - 1, 0
        for message in self._until_damage(salvage.scan(self._path)):
            counts[message.topic, message.type] += 1
            start_ns, end_ns = min(start_ns, message.time_ns), max(end_ns, message.time_ns)
        return Contents([Topic(*key, count) for key, count in counts.items()], start_ns, end_ns)

    def messages(self, topics: Collection[str], start_ns: int, stop_ns: int, mapped: bool) -> Iterator[Message]:
        return self._until_damage(map(_unpacked, self._messages(topics, start_ns, stop_ns, mapped)))

    def _messages(self, topics: Collection[str], start_ns: int, stop_ns: int, mapped: bool) -> Iterator[Message]:
        reader = self._open_indexed()
        if reader is None:
            found = salvage.scan(self._path)
            yield from (each for each in found if each.topic in topics and start_ns <= each.time_ns < stop_ns)
            return
        with closing(reader):
            connections = [each for each in reader.connections if each.topic in topics]
            if self._path.suffix == ".mcap" and are_plain(reader.storage.chunks):
                channels = {each.id: (each.topic, each.msgtype) for each in connections}
                yield from read_plain(self._path, reader.storage.chunks, channels, start_ns, stop_ns, mapped)
            elif connections:  # to rosbags, none means all
                for connection, time_ns, data in reader.messages(connections, start_ns, stop_ns):
                    yield Message(connection.topic, connection.msgtype, time_ns, data, self._is_ros1)

    def _open_indexed(self) -> Any:
        """An open reader from rosbags, or None where the file has to be scanned."""
        from rosbags import rosbag1, rosbag2

        if salvage.has_write_ahead_log(self._path):
            return None
        try:
            reader: Any = rosbag1.Reader(self._path) if self._is_ros1 else rosbag2.Reader(self._path)
            reader.open()
        except Exception:  # a damaged index can raise nearly anything
            return None
        # Without a message index, rosbags skips an MCAP's chunks in silence, or stops where its times step back.
        if self._path.suffix == ".mcap" and not any(chunk.message_index_offsets for chunk in reader.storage.chunks):
            reader.close()
            return None
        return reader

    def _until_damage(self, messages: Iterator[Message]) -> Iterator[Message]:
        try:
            yield from messages
        except ImportError:
            raise
        except Exception as error:  # each container and codec has errors of its own
            self._on_damage(error)


def unpack_file(packed: Path, target: Path) -> None:
    """For a bag of compression mode `file`. What precedes any damage is kept."""
    import zstandard

    with packed.open("rb") as source, target.open("wb") as sink:
        try:
            zstandard.ZstdDecompressor().copy_stream(source, sink)
        except zstandard.ZstdError:
            return  # the reader of `target` finds it cut off, and says so


def _unpacked(message: Message) -> Message:
    """For compression mode `message`. No CDR message starts as a zstd frame does."""
    if message.is_ros1 or message.data[:4] != _ZSTD_MAGIC:
        return message
    import zstandard

    try:
        return message._replace(data=zstandard.ZstdDecompressor().decompressobj().decompress(message.data))
    except zstandard.ZstdError:
        return message  # it will not decode, and so counts as one bad message
