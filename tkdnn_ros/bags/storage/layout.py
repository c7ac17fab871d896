"""Which files make up a bag, and what its `metadata.yaml` says."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tkdnn_ros.bags.types import Topic
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.yaml_files import read_yaml

METADATA = "metadata.yaml"
_ROS1_SUFFIXES = (".bag", ".bag.active")
_STORAGE_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd", *_ROS1_SUFFIXES)


@dataclass(frozen=True)
class Contents:
    """The topics of a bag or of one of its files, and the time that they span."""

    topics: list[Topic]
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
            Topic(entry["topic_metadata"]["name"], entry["topic_metadata"]["type"], int(entry["message_count"]))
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
