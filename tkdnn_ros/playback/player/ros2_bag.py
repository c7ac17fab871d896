"""Playing with `ros2 bag play`, where it is asked for and can play the bag."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from tkdnn_ros.bags.frames.cameras import picture_types
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.messages.cameras import Camera

_PLUGINS = {".mcap": "rosbag2_storage_mcap", ".db3": "rosbag2_storage_default_plugins"}
_DISCOVERY_DELAY_S = 3  # its publishers are new, and what they send before the detector finds them is lost
_FRAMES_AHEAD = 100  # its default of 1000 takes 6 GB at 1080p


def why_not(bag: Bag, rate: float, cameras: Sequence[Camera] = ()) -> str:
    """Why `ros2 bag play` cannot play these cameras of the bag. Empty if it can."""
    if not (shutil.which("ros2") and _is_installed("ros2bag")):
        return "ros2 bag is not installed"
    if not rate:
        return "ros2 bag cannot play in step with the detector"
    if bag.metadata is None or bag.warnings:
        return "this is not the folder of a whole ROS 2 bag"
    if any(
        bag.topics[topic].type != kind for topic, kind in picture_types(bag, [each.topic for each in cameras]).items()
    ):
        return "ros2 bag cannot decode video for the detector"
    plugin = _PLUGINS.get(Path(bag.files[0].name.removesuffix(".zstd")).suffix, "a storage plugin")
    if not _is_installed(plugin):
        return f"{plugin} is not installed"
    if bag.metadata.version > 8 and os.environ.get("ROS_DISTRO") == "humble":
        return "Humble's ros2 bag cannot read a later release's bags"
    return ""


def play_command(bag: Bag, topics: Mapping[str, str], rate: float) -> list[str]:
    """`topics` gives the name to publish under, for each topic to play. Humble and Jazzy take the same flags."""
    remappings = [f"{recorded}:={live}" for recorded, live in topics.items() if recorded != live]
    return [
        *("ros2", "bag", "play", str(bag.path.absolute())),
        *("--clock", "100", "--rate", str(rate), "--delay", str(_DISCOVERY_DELAY_S)),
        *("--read-ahead-queue-size", str(_FRAMES_AHEAD), "--wait-for-all-acked", "2000", "--disable-keyboard-controls"),
        *("--topics", *topics),
        *(("--remap", *remappings) if remappings else ()),
    ]


def _is_installed(package: str) -> bool:
    prefixes = filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
    return any(Path(prefix, "share/ament_index/resource_index/packages", package).exists() for prefix in prefixes)
