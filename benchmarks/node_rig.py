"""What the node's benchmarks share: a node process on loopback, and cameras that cost little to run."""

import os
import re
import struct
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(REPOSITORY), str(REPOSITORY / "test")]
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_DOMAIN_ID"] = os.environ.get("BENCHMARK_DOMAIN_ID", "101")  # apart from a robot on this machine
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"
os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)

from support.ros import NodeProcess, Probe, boxes_of, values_of, wait_for  # noqa: E402
from tkdnn_ros.sources import read_frames  # noqa: E402

__all__ = ["Probe", "boxes_of", "values_of", "wait_for"]


def add_node_arguments(parser):
    parser.add_argument("model", help="As the node's `model`.")
    parser.add_argument("pictures", type=Path, help="A video, or a folder of images.")
    parser.add_argument("-p", dest="parameters", action="append", default=[], metavar="NAME:=VALUE")


def node_parameters(args):
    return {"model": args.model} | dict(entry.split(":=", 1) for entry in args.parameters)


def start_node(parameters, cameras, topic="image_raw", large_images=False):
    """Its cameras are /camN/TOPIC, unless `parameters` has them. With `large_images`, it has the Fast DDS profile."""
    profile = {"FASTRTPS_DEFAULT_PROFILES_FILE": str(REPOSITORY / "config" / "fastdds_large_images.xml")}
    # On Humble, the profile's own UDP transport would reach past loopback.
    environment = profile if large_images and os.environ.get("ROS_LOCALHOST_ONLY") != "1" else None
    topics = ",".join(f"/cam{number}/{topic}" for number in range(cameras))
    return NodeProcess(**{"diagnostics_period_s": 1.0, "cameras": topics, **parameters}, environment=environment)


def read_pictures(path, count, step=1):
    return [source.frame.to_bgr() for source in islice(read_frames([path]), 0, count * step, step)]


def stamped(message, stamp_ns):
    """A serialised message with another stamp."""
    return b"".join((message[:4], struct.pack("<iI", *divmod(stamp_ns, 10**9)), memoryview(message)[12:]))


def stamp_of(message):
    """The stamp of a serialised message, in nanoseconds. `read_header` would add its own cost to the floor."""
    seconds, nanoseconds = struct.unpack_from("<iI", message, 4)
    return seconds * 10**9 + nanoseconds


def sleep_until(moment):
    time.sleep(max(0.0, moment - time.monotonic()))


def cpu_ms_by_thread(pid):
    """The CPU time so far of a process's threads, by the first word of their names."""
    used = Counter()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            name = re.match(r"[a-zA-Z]*", (thread / "comm").read_text())[0]
            used[name] += int((thread / "schedstat").read_text().split()[0]) / 1e6
    return used


def print_verdicts(checks):
    """Takes (holds, text) pairs, and returns the exit status."""
    for holds, text in checks:
        print(f"{'PASS' if holds else 'FAIL'}  {text}")
    return 0 if all(holds for holds, _ in checks) else 1
