"""The record of what made a bag of results: JSON under one key of the bag's `custom_data`."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.storage import DAMAGE_ERRORS
from tkdnn_ros.errors import LimitError, TkdnnError
from tkdnn_ros.system.files import package_version
from tkdnn_ros.system.yaml_files import parse_yaml

KEY = "tkdnn_ros"
FORMAT_VERSION = 1
"""Raise it when a field changes its meaning. Readers ignore fields that they do not know."""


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
