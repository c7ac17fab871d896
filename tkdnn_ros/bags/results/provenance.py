"""The record of what made a bag of results: JSON under one key of the bag's `custom_data`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import yaml

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.errors import TkdnnError

KEY = "tkdnn_ros"
FORMAT_VERSION = 1
"""Raise it when a field changes its meaning. Readers ignore fields that they do not know."""


@dataclass(frozen=True)
class Provenance:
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

    def to_custom_data(self) -> dict[str, str]:
        return {KEY: json.dumps({"version": FORMAT_VERSION, **asdict(self)}, default=str)}


def read_provenance(bag: Bag) -> Provenance:
    """An empty record for a bag that something else wrote."""
    text = _custom_data(bag).get(KEY)
    if text is None:
        return Provenance()
    try:
        record = json.loads(text)
        if record["version"] > FORMAT_VERSION:
            raise TkdnnError(
                f"{bag.path} is a replay bag of format {record['version']}, and this tkdnn_ros reads up to "
                f"{FORMAT_VERSION}. Upgrade tkdnn_ros."
            )
        return Provenance(**{each.name: record[each.name] for each in fields(Provenance) if each.name in record})
    except (ValueError, KeyError, TypeError) as error:
        raise TkdnnError(f"{bag.path}: its {KEY} record is damaged. Replay the recording again.") from error


def _custom_data(bag: Bag) -> Mapping[str, str]:
    if bag.metadata:
        return bag.metadata.custom_data
    if bag.files[-1].suffix != ".mcap":
        return {}
    from mcap.reader import make_reader

    # An MCAP file ends with a copy of its folder's metadata.
    try:
        with bag.files[-1].open("rb") as file:
            copies = [each for each in make_reader(file).iter_metadata() if each.name == "rosbag2"]
        return yaml.safe_load(copies[-1].metadata["serialized_metadata"])["custom_data"] or {}
    except Exception:  # cut off, or from a recorder that writes none
        return {}
