"""Writes a ROS 2 bag in MCAP, with its message definitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results.provenance import Provenance
from tkdnn_ros.bags.storage.layout import METADATA, is_storage
from tkdnn_ros.bags.types import typestore
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.staging import staging, syncing

_METADATA_VERSION: Final = 8  # Humble cannot read the QoS profiles of version 9


class BagWriter:
    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._connections: dict[str, Any] = {}

    def add_topic(self, topic: str, message_type: str, latched: bool = False) -> None:
        """Without a QoS profile, `ros2 bag play` publishes as the node does: reliable, depth 10."""
        self._connections[topic] = self._writer.add_connection(
            topic, message_type, typestore=typestore(), offered_qos_profiles=[_latched_qos()] if latched else []
        )

    def write(self, topic: str, time_ns: int, data: bytes | memoryview) -> None:
        self._writer.write(self._connections[topic], time_ns, data)

    def describe(self, provenance: Provenance) -> None:
        for key, value in provenance.to_custom_data().items():
            self._writer.set_custom_data(key, value)


def check_output(path: Path, source: Bag, overwrite: bool) -> None:
    """Refuses a place where writing would lose something that was not given up."""
    if not path.exists():
        return
    if path.resolve() in {each.resolve() for each in (source.path, *source.files, source.files[0].parent)}:
        raise TkdnnError(f"{path} holds the recording that is being read. Choose another output.")
    if not overwrite:
        raise TkdnnError(f"{path} exists already. Choose another output, or pass --overwrite.")
    if not all(is_storage(each) or each.name == METADATA for each in (path.iterdir() if path.is_dir() else [path])):
        raise TkdnnError(f"{path} holds more than a bag, so it is not overwritten. Choose another output.")


@contextmanager
def writing_bag(path: Path, overwrite: bool = False) -> Iterator[BagWriter]:
    """A folder, or one file if `path` ends in .mcap. It appears only once the block has succeeded."""
    from rosbags.rosbag2 import StoragePlugin, Writer

    with staging(path, overwrite) as scratch:
        folder = scratch.with_name("bag") if path.suffix == ".mcap" else scratch
        with Writer(folder, version=_METADATA_VERSION, storage_plugin=StoragePlugin.MCAP) as writer:
            file = next(folder.glob("*.mcap"))
            with syncing(file):
                yield BagWriter(writer)
        if folder != scratch:
            file.rename(scratch)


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
