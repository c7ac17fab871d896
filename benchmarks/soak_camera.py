"""One of the soak's cameras, as a process: it dies, returns, changes size, sends bad frames, and checks its results."""

import random
import struct
import time
from collections import Counter
from dataclasses import dataclass, field

import cv2
import node_rig as rig
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import CompressedImage, Image
from soak_geometry import SoakGeometry
from vision_msgs.msg import Detection2DArray

from support.ros import compressed_message, image_message

CAMERAS = 4
PICTURES = 3
BAD_SHARE = 0.01
_SHAPES = ((1, 0.75), (0.75, 1), (0.5, 0.375))
_FAULTS = ({"height": 4000}, {"width": 0}, {"step": 1}, {"encoding": "nonsense"}, {"encoding": "32FC1"})
_OUTAGE = 1 / 8
"""Of each cycle."""


def topic_of(number, args):
    """With every feature on, each second camera sends JPEG."""
    return f"/cam{number}/image_raw" + ("/compressed" if args.every_feature and number % 2 else "")


@dataclass
class Record:
    references: dict = field(default_factory=dict)
    """For each picture and size, the `Detection2DArray` that it got while the node had nothing else to do."""
    answers: Counter = field(default_factory=Counter)
    """How often each (picture and size, result without its stamps) came."""
    strays: int = 0
    """Results for a stamp that this camera never gave a good frame, or a second result for one."""
    sent: int = 0
    bad: int = 0
    alive_s: float = 0.0
    timings: list = field(default_factory=list)
    """total_ms, and the time of the frame's batch."""


class SoakCamera:
    def __init__(self, probe, number, args):
        self._probe, self._number, self._cycle_s = probe, number, args.cycle
        self._topic = topic_of(number, args)
        self._is_jpeg = self._topic.endswith("/compressed")
        sizes = [(int(args.side * x), int(args.side * y)) for x, y in _SHAPES]
        self._geometry = SoakGeometry(probe, number) if args.every_feature else None
        self._infos = [self._geometry.info_for(*size) for size in sizes] if self._geometry else []
        pictures = rig.read_pictures(args.pictures, CAMERAS * PICTURES, args.step)[number::CAMERAS]
        self._good = {
            (number, index, shape): self._serialise(cv2.resize(picture, size))
            for index, picture in enumerate(pictures)
            for shape, size in enumerate(sizes)
        }
        self._bad = [self._serialise(np.zeros((48, 64, 3), np.uint8), **fault) for fault in _FAULTS]
        if self._is_jpeg:
            data = compressed_message(pictures[0], "jpeg").data
            self._bad = [serialize_message(CompressedImage(data=data[:end])) for end in (0, 20, len(data) // 2)]
        self._results = probe.listen(Detection2DArray, f"/detector/cam{number}/detections", raw=True)
        self._timings = probe.listen(DiagnosticArray, f"/detector/cam{number}/timing", raw=True)
        self._publisher = self._advertise(reliable=True)
        self._awaited = {}
        self.record = Record()

    def learn_references(self):
        for key in self._good:
            while key not in self.record.references:
                stamp, deadline = self._send(self._good[key]), time.monotonic() + 2
                while time.monotonic() < deadline and key not in self.record.references:
                    time.sleep(0.002)
                    if self._results and self._results[-1][4:12] == stamp:
                        self.record.references[key] = self._results[-1]
        time.sleep(0.1)
        self._results.clear()
        self._timings.clear()

    def run(self, shared):
        choices = random.Random(self._number)
        start = last = due = time.monotonic()
        while not shared.stop.is_set():
            due = max(due + 1 / shared.rate_hz.value, time.monotonic() - 0.005)
            rig.sleep_until(min(due, last + 1))
            now = time.monotonic()
            cycles = (now - start) / self._cycle_s
            self._die_or_return(cycles)
            if self._publisher:
                self.record.alive_s += now - last
                self.record.sent += 1
                if choices.random() < BAD_SHARE:
                    self.record.bad += 1
                    self._send(choices.choice(self._bad))
                else:
                    key = (self._number, choices.randrange(PICTURES), int(cycles * 7 + self._number) % len(_SHAPES))
                    self._send(self._good[key], key)
            last = now
            shared.results[self._number] += self._check_results()
        time.sleep(2)
        self._check_results()

    def read_timings(self):
        for data in self._timings:
            values = rig.values_of(deserialize_message(data, DiagnosticArray).status[0])
            batch_ms = sum(
                float(values[f"{stage}_ms"]) for stage in ("upload", "preprocess", "inference", "postprocess")
            )
            self.record.timings.append((float(values["total_ms"]), batch_ms))

    def _die_or_return(self, cycles):
        """The cameras take turns, and each returns with the other reliability."""
        is_dead = (cycles - (self._number + 0.25) / CAMERAS) % 1 < _OUTAGE
        if is_dead and self._publisher:
            self._probe.node.destroy_publisher(self._publisher)
            self._publisher = None
        elif not is_dead and not self._publisher:
            self._publisher = self._advertise(reliable=int(cycles) % 2 == 1)

    def _check_results(self):
        count = len(self._results)
        for data in self._results[:count]:
            stamp = data[4:12]
            if key := self._awaited.pop(stamp, None):
                self.record.answers[key, data.replace(stamp, bytes(8))] += 1
            else:
                self.record.strays += 1
        del self._results[:count]
        return count

    def _send(self, message, key=None):
        stamp_ns = time.time_ns() // 10 * 10 + self._number  # no two cameras share a stamp
        stamp = struct.pack("<iI", *divmod(stamp_ns, 10**9))
        if key:
            self._awaited[stamp] = key
            if self._geometry:
                self._geometry.send(self._infos[key[2]], stamp_ns)
        self._publisher.publish(rig.stamped(message, stamp_ns))
        return stamp

    def _serialise(self, picture, **fields):
        message = compressed_message(picture, "jpeg") if self._is_jpeg else image_message(picture, **fields)
        message.header.frame_id = f"cam{self._number}"
        return serialize_message(message)

    def _advertise(self, reliable):
        reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        kind = CompressedImage if self._is_jpeg else Image
        return self._probe.publisher(kind, self._topic, QoSProfile(depth=5, reliability=reliability))


def run_camera(number, args, shared):
    with rig.Probe() as probe:
        camera = SoakCamera(probe, number, args)
        with shared.one_at_a_time:
            camera.learn_references()
        shared.ready.wait()
        camera.run(shared)
        camera.read_timings()
        shared.records.put((number, camera.record))  # before ROS shuts down, which can take long
