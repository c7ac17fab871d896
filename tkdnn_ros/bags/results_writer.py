"""Writes a bag of results with the record of what made it, and refuses a place where that would lose something.

The record is JSON under one key of the bag's `custom_data`.
"""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Final

import zstandard

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.storage import DAMAGE_ERRORS, METADATA, Metadata, read_metadata
from tkdnn_ros.errors import LimitError, TkdnnError
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.system.files import package_version, syncing
from tkdnn_ros.system.yaml_files import parse_yaml

KEY = "tkdnn_ros"
FORMAT_VERSION = 1
"""Raise it when a field changes its meaning. Readers ignore fields that they do not know."""

_METADATA_VERSION: Final = 8  # Humble cannot read the QoS profiles of version 9

_LARGE_BYTES = 1 << 19
_MOST_WAITING = 16
_COMPRESSING_THREADS = 4


@dataclass(frozen=True)
class Provenance:
    """What made a bag of results, and from what."""

    made_by: str = ""
    """`replay`, or `live` for a recording of the node."""
    source: str = ""
    """The bag that the frames came from."""
    cameras: dict[str, str] = field(default_factory=dict)
    """Each camera's image topic, by name."""
    start: float = 0.0
    duration: float | None = None
    identity: dict[str, str] = field(default_factory=dict)
    """What ran: `Detector.identity`, and `model_digest`."""
    options: dict[str, Any] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)
    """What could not be read of the source. The results are then only a part of what they should be."""
    package_version: str = field(default_factory=package_version)
    """The version of tkdnn_ros that wrote it. 0.1.0 left it out."""

    def to_custom_data(self) -> dict[str, str]:
        """The record as an entry of a bag's `custom_data`."""
        return {KEY: json.dumps({"version": FORMAT_VERSION, **asdict(self)}, default=str)}


def read_provenance(bag: Bag) -> Provenance:
    """A bag's record, which is empty if something else wrote the bag."""
    text = bag.metadata.custom_data.get(KEY) if bag.metadata else read_embedded_record(bag.files[-1])
    if text is None:
        return Provenance(package_version="")
    try:
        record = {"package_version": "", **json.loads(text)}
        if record["version"] > FORMAT_VERSION:
            raise TkdnnError(
                f"{bag.path} is a replay bag of format {record['version']}, and this tkdnn_ros reads up to "
                f"{FORMAT_VERSION}. Upgrade tkdnn_ros."
            )
        return Provenance(**{each.name: record[each.name] for each in fields(Provenance) if each.name in record})
    except (ValueError, KeyError, TypeError) as error:
        raise TkdnnError(f"{bag.path}: its {KEY} record is damaged. Replay the recording again.") from error


def read_embedded_record(file: Path) -> str | None:
    """The record's text from an MCAP file, which ends with a copy of its folder's metadata."""
    from mcap.reader import make_reader

    if file.suffix != ".mcap":
        return None
    try:
        with file.open("rb") as stream:
            copies = [each for each in make_reader(stream).iter_metadata() if each.name == "rosbag2"]
        return parse_yaml(copies[-1].metadata["serialized_metadata"], f"{file}: its metadata")["custom_data"][KEY]
    except LimitError:
        raise
    except (*DAMAGE_ERRORS, TkdnnError, TypeError, OSError):  # cut off, or from a recorder that writes none
        return None


class BagWriter:
    """An open bag, to which topics and their messages are added.

    A large message is compressed and written on `thread`, while the caller goes on. So its error comes with a later
    call. Small ones go there only to keep their order, since passing the GIL takes longer than writing them.
    """

    def __init__(self, writer: Any, thread: Executor) -> None:
        self._writer = writer
        self._thread = thread
        self._waiting: deque[Future[None]] = deque()
        self._connections: dict[str, Any] = {}

    def add_topic(self, topic: str, message_type: str, latched: bool = False) -> None:
        """Declares a topic. Without a QoS profile, `ros2 bag play` publishes as the node does."""
        self.wait()
        self._connections[topic] = self._writer.add_connection(
            topic, message_type, typestore=typestore(), offered_qos_profiles=[_latched_qos()] if latched else []
        )

    def write(self, topic: str, time_ns: int, data: bytes | memoryview) -> None:
        """Adds a message, as CDR, to a topic that has been declared."""
        connection = self._connections[topic]
        self.wait(leaving=_MOST_WAITING)
        if self._waiting or len(data) >= _LARGE_BYTES:
            # A view's memory may be lent, and be used again by then.
            self._waiting.append(self._thread.submit(self._writer.write, connection, time_ns, bytes(data)))
        else:
            self._writer.write(connection, time_ns, data)

    def wait(self, leaving: int = 0) -> None:
        """Waits until all but so many messages are written, and raises the error of any that could not be."""
        while self._waiting and (len(self._waiting) > leaving or self._waiting[0].done()):
            self._waiting.popleft().result()

    def describe(self, provenance: Provenance) -> None:
        """Notes in the bag's metadata what made it."""
        for key, value in provenance.to_custom_data().items():
            self._writer.set_custom_data(key, value)


@contextmanager
def writing_bag(path: Path, compressed: bool = False) -> Iterator[BagWriter]:
    """Writes a new folder, or one file if `path` ends in .mcap. Give it a path from `Staging`."""
    from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

    folder = path.with_suffix(".parts") if path.suffix == ".mcap" else path
    writer: Any = Writer(folder, version=_METADATA_VERSION, storage_plugin=StoragePlugin.MCAP)
    if compressed:  # MCAP's own chunks, which all of its readers unpack
        writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
    with writer:
        file = next(folder.glob("*.mcap"))
        if compressed:  # rosbags has no setting for this, and would take one thread
            parameters = zstandard.ZstdCompressionParameters.from_level(
                1, threads=_COMPRESSING_THREADS, job_size=_LARGE_BYTES
            )
            writer.storage.compressor = zstandard.ZstdCompressor(compression_params=parameters).compress
        with syncing(file), ThreadPoolExecutor(1, "bag-writer") as thread:
            bag = BagWriter(writer, thread)
            yield bag
            bag.wait()
    if folder != path:
        file.rename(path)


def _latched_qos() -> Any:
    from rosbags.interfaces import Qos, QosDurability, QosHistory, QosLiveliness, QosReliability, QosTime

    unset = QosTime(0, 0)
    return Qos(
        history=QosHistory.KEEP_LAST,
        depth=1,
        reliability=QosReliability.RELIABLE,
        durability=QosDurability.TRANSIENT_LOCAL,
        deadline=unset,
        lifespan=unset,
        liveliness=QosLiveliness.AUTOMATIC,
        liveliness_lease_duration=unset,
        avoid_ros_namespace_conventions=False,
    )


def refuse_input(path: Path, source: Bag) -> None:
    """Refuses a path that is the recording, or holds any of it, by whatever link either is named."""
    held = [path, *path.iterdir()] if path.is_dir() else [path]
    inputs = [each for each in (source.path, source.path / METADATA, *source.files) if each.exists()]
    if any(entry.exists() and entry.samefile(each) for entry in held for each in inputs):
        raise TkdnnError(f"{path} holds the recording that is being read. Choose another output.")


def refuse_all_but_one_bag(path: Path) -> None:
    """Refuses all but an empty folder, an earlier output of ours, or one whole bag as its metadata lists it."""
    objection = _objection_to_folder(path) if path.is_dir() else _objection_to_file(path)
    if objection:
        raise TkdnnError(f"{path} {objection}, so it is not overwritten. Choose another output, or remove it yourself.")


def _objection_to_folder(folder: Path) -> str:
    entries = set(folder.iterdir())
    if not entries:
        return ""
    metadata = _metadata_of(folder)
    if metadata is None:
        return f"has no {METADATA} to show that it is one bag, and may hold more than a bag"
    listed = {folder / METADATA, *metadata.files}
    if others := sorted(entry.name for entry in entries if entry not in listed or entry.is_dir()):
        return f"holds more than a bag, such as {others[0]}"
    if entries != listed and KEY not in metadata.custom_data:
        return f"lacks files that its {METADATA} lists"
    return ""


def _objection_to_file(file: Path) -> str:
    metadata = _metadata_of(file.parent)
    if metadata and file in metadata.files:
        return f"is a part of the bag {file.parent}"
    return "" if file.is_file() and read_embedded_record(file) else "is no earlier output of tkdnn_ros"


def _metadata_of(folder: Path) -> Metadata | None:
    with suppress(TkdnnError):
        return read_metadata(folder)
    return None
