"""Writes a ROS 2 bag in MCAP, with its message definitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from tkdnn_ros.bags.results.provenance import Provenance
from tkdnn_ros.bags.types import typestore
from tkdnn_ros.system.staging import syncing

_METADATA_VERSION: Final = 8  # Humble cannot read the QoS profiles of version 9


class BagWriter:
    """An open bag, to which topics and their messages are added."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._connections: dict[str, Any] = {}

    def add_topic(self, topic: str, message_type: str, latched: bool = False) -> None:
        """Declares a topic. Without a QoS profile, `ros2 bag play` publishes as the node does."""
        self._connections[topic] = self._writer.add_connection(
            topic, message_type, typestore=typestore(), offered_qos_profiles=[_latched_qos()] if latched else []
        )

    def write(self, topic: str, time_ns: int, data: bytes | memoryview) -> None:
        """Adds a message, as CDR, to a topic that has been declared."""
        self._writer.write(self._connections[topic], time_ns, data)

    def describe(self, provenance: Provenance) -> None:
        """Notes in the bag's metadata what made it."""
        for key, value in provenance.to_custom_data().items():
            self._writer.set_custom_data(key, value)


@contextmanager
def writing_bag(path: Path, compressed: bool = False) -> Iterator[BagWriter]:
    """Writes a new folder, or one file if `path` ends in .mcap. Give it a path from `Staging`."""
    from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

    folder = path.with_suffix(".parts") if path.suffix == ".mcap" else path
    writer = Writer(folder, version=_METADATA_VERSION, storage_plugin=StoragePlugin.MCAP)
    if compressed:  # MCAP's own chunks, which all of its readers unpack
        writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
    with writer:
        file = next(folder.glob("*.mcap"))
        with syncing(file):
            yield BagWriter(writer)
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
