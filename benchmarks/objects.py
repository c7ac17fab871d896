"""Objects in metres on the generated drive: the worst errors, the filter's time, and whether the boxes come later.

python benchmarks/objects.py [--node cpu|tensorrt]
"""

import argparse
import itertools
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support import bags
from support.drive import Robot, worst_errors
from support.ros import NodeProcess, Probe, values_of
from tkdnn_ros import Detections
from tkdnn_ros.perception.object_filter import ObjectFilter, Sightings
from tkdnn_ros.system.params_file import read_parameters
from tkdnn_ros.system.processes import keep_to_loopback
from tkdnn_ros.tools.drive import write_drive
from tkdnn_ros.tools.replay import Job, replay

LIMITS = {"depth": (0.3, 0.25), "cloud": (0.3, 0.25), "ground": (0.6, 0.5)}


def errors(drive, locate):
    options = read_parameters(drive / "params.yaml") | {"backend": "cpu", "locate": locate, "cloud": "/lidar/points"}
    replay(Job(drive / "bag", drive / locate, as_node=True), options)
    return worst_errors([each for _, each in bags.decode_with_mcap(drive / locate)["/detector/object_states"]])


def filter_ms(count=20, frames=500):
    """The CPU time for a frame, where two cameras see the same objects."""
    joiner, places = ObjectFilter(["a", "b"], ("person",), itertools.count(1000)), np.arange(count * 3.0).reshape(-1, 3)
    columns = np.zeros((count, 4), np.float32), np.ones(count, np.float32), np.zeros(count, np.int32), ("person",)
    spread, start = np.tile(np.eye(3) / 100, (count, 1, 1)), time.process_time()
    for frame in range(frames):
        boxes = Detections(*columns, track_id=np.arange(count) + frame % 2 * count)
        joiner.update(
            "ab"[frame % 2], frame * 10**7, Sightings(boxes, places, spread, np.ones((count, 3)), np.zeros(3))
        )
        joiner.objects()
    return (time.process_time() - start) / frames * 1e3


def boxes_ms(drive, backend, **options):
    """The median time from a frame's arrival in the node until its boxes are published."""
    from diagnostic_msgs.msg import DiagnosticArray

    options |= {"backend": backend, "optimization_level": 0, "batch_timeout_ms": 0}
    with Probe() as probe:
        robot, timing = Robot(probe, drive), probe.listen(DiagnosticArray, "/detector/left/timing")
        with NodeProcess("--params-file", drive / "params.yaml", "--log-level", "warn", **options):
            robot.connect(everything=options.get("locate") != "off")
            robot.play_in_real_time()
    return statistics.median(float(values_of(each.status[0])["total_ms"]) for each in timing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--node", metavar="BACKEND", help="Also time the boxes through the real node.")
    backend, missed = parser.parse_args().node, False
    keep_to_loopback()
    with TemporaryDirectory() as folder:
        write_drive(drive := Path(folder), lidar=True)
        for locate, limits in LIMITS.items():
            worst = errors(drive, locate)
            missed |= bool((worst > limits).any())
            print(f"{locate}: {worst[0]:.2f} m (limit {limits[0]}), {worst[1]:.2f} m/s (limit {limits[1]})")
        print(f"filter, 20 objects: {filter_ms():.2f} ms a frame")
        for options in ({"locate": "off"}, {"locate": "off", "track": True}, {}) if backend else ():
            print(f"total_ms with {options or 'locate depth'}: {boxes_ms(drive, backend, **options):.2f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
