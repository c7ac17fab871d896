"""Keeps a process of ours where no robot can hear it."""

import os
import shutil
import sys

from tkdnn_ros.system.resources import share_dir

_WAYS_OUT = (
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",
    "RMW_IMPLEMENTATION",
    "FASTRTPS_DEFAULT_PROFILES_FILE",
    "FASTDDS_DEFAULT_PROFILES_FILE",
    "CYCLONEDDS_URI",
)
_DOMAINS = range(215, 233)  # clear of Linux's ephemeral ports, and of the low numbers that robots use
_PROFILE_BYTES = 256 << 20


def keep_to_loopback() -> None:
    """Gives this process and its children a ROS domain of their own, on this machine. Call it before ROS starts."""
    for name in _WAYS_OUT:
        os.environ.pop(name, None)
    free = [str(domain) for domain in _DOMAINS if str(domain) != os.environ.get("ROS_DOMAIN_ID")]
    os.environ["ROS_DOMAIN_ID"] = free[os.getpid() % len(free)]
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)  # where the wheels of ROS are
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"  # which does not bind the profile's UDP transport
    else:
        os.environ.pop("ROS_LOCALHOST_ONLY", None)
        if shutil.disk_usage("/dev/shm").free > _PROFILE_BYTES:
            os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"] = str(share_dir() / "config" / "fastdds_large_images.xml")
