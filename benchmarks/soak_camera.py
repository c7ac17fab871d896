"""The soak's cameras, which check their results. Each on a topic dies, returns, changes size and sends bad frames."""

import random
import struct
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import cv2
import node_rig as rig
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from node_scene import h264_messages
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import CompressedImage, Image
from soak_geometry import SoakGeometry
from vision_msgs.msg import Detection2DArray

from support.ros import compressed_message, image_message

CAMERAS = 4
OPENED = CAMERAS
"""The number of one more, which the node opens itself."""
IMAGES = 3
BAD_SHARE = 0.01
_CODECS = ("", "jpeg", "", "h264")
_SHAPES = ((1, 0.75), (0.75, 1), (0.5, 0.375))
_FAULTS = ({"height": 4000}, {"width": 0}, {"step": 1}, {"encoding": "nonsense"}, {"encoding": "32FC1"})
_TRIES = 8
_LEAST_SIDE = 48
"""In a smaller box, a pixel that rounding adds to the crop can change its attribute."""
_OUTAGE = 1 / 8
"""Of each cycle."""


def codec_of(number, args):
    return _CODECS[number % CAMERAS] if args.every_feature else ""


def topic_of(number, args):
    return f"/cam{number}/image_raw" + ("/compressed" if codec_of(number, args) else "")


@dataclass
class Record:
    references: dict = field(default_factory=dict)
    """For each image and size, the `Detection2DArray` that it got while the node had nothing else to do."""
    answers: Counter = field(default_factory=Counter)
    """How often each (image and size, result without its stamps) came."""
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
        self._codec = codec_of(number, args)
        sizes = [(int(args.side * x) // 2 * 2, int(args.side * y) // 2 * 2) for x, y in _SHAPES]
        self._geometry = SoakGeometry(probe, number) if args.every_feature else None
        self._infos = [self._geometry.info_for(*size) for size in sizes] if self._geometry else []
        images = rig.read_pictures(args.pictures, CAMERAS * IMAGES, args.step)[number::CAMERAS]
        self._good = {
            (number, index, shape): self._serialise(cv2.resize(image, size))
            for index, image in enumerate(images)
            for shape, size in enumerate(sizes)
        }
        if self._codec:
            data = self._message(images[0]).data
            ends = (0, 20, len(data) // 2) if self._codec == "jpeg" else (0, 20)  # NVDEC fills in a slice that is cut
            self._bad = [serialize_message(CompressedImage(format=self._codec, data=data[:end])) for end in ends]
        else:
            self._bad = [self._serialise(np.zeros((48, 64, 3), np.uint8), **fault) for fault in _FAULTS]
        self._results = probe.listen(Detection2DArray, f"/detector/cam{number}/detections", raw=True)
        self._timings = probe.listen(DiagnosticArray, f"/detector/cam{number}/timing", raw=True)
        self._publisher = self._advertise(reliable=True)
        self._awaited = {}
        self.record = Record()

    def learn_references(self):
        for key, message in self._good.items():
            self.record.references[key] = self._result_for(message)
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
                    key = (self._number, choices.randrange(IMAGES), int(cycles * 7 + self._number) % len(_SHAPES))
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

    def _result_for(self, message):
        stamps = []
        for _ in range(_TRIES):
            stamps.append(self._send(message))
            deadline = time.monotonic() + 2
            while time.monotonic() < deadline:
                time.sleep(0.002)
                if self._results and self._results[-1][4:12] == stamps[-1]:
                    return self._results[-1]
        answered = sum(data[4:12] in stamps for data in self._results)
        raise TimeoutError(f"{self._topic}: {_TRIES} frames got no result in time, and {answered} a late one.")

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

    def _serialise(self, image, **fields):
        message = self._message(image, **fields)
        message.header.frame_id = f"cam{self._number}"
        return serialize_message(message)

    def _message(self, image, **fields):
        if self._codec == "h264":  # key frames only, since the images come in any order
            return deserialize_message(h264_messages([image] * 2)[0], CompressedImage)
        return compressed_message(image, "jpeg") if self._codec else image_message(image, **fields)

    def _advertise(self, reliable):
        reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        kind = CompressedImage if self._codec else Image
        return self._probe.publisher(kind, self._topic, QoSProfile(depth=5, reliability=reliability))


class OpenedCamera:
    """One still image through GStreamer. So each of its boxes must keep its attribute, and its stamps must rise."""

    def __init__(self, probe, folder, args):
        image = rig.read_pictures(args.pictures, CAMERAS * IMAGES + 1, args.step)[-1]
        cv2.resize(image, (640, 480)).tofile(folder / "0.raw")
        caps = "video/x-raw,format=BGR,width=640,height=480,framerate=30/1"
        source = f"gst:multifilesrc location={folder}/%d.raw loop=true caps={caps} ! rawvideoparse use-sink-caps=true"
        own = {"source": source, "frame_id": f"cam{OPENED}", "locate": '"off"', "frozen_s": 0.0}
        self.parameters = {f"camera.cam{OPENED}.{name}": value for name, value in own.items()}
        self._probe = probe
        self._results = probe.listen(Detection2DArray, f"/detector/cam{OPENED}/detections", raw=True)
        self._last_ns = 0
        self.record = Record()
        self.reopenings = []
        """For each, how many results it had given before."""

    def reopen(self):
        for is_enabled in (False, True):
            assert self._probe.set_parameter(f"camera.cam{OPENED}.enabled", is_enabled).successful
            time.sleep(0.2)
        self.check_results()
        self.reopenings.append(self.record.answers.total())

    def check_results(self):
        key = (OPENED, 0, 0)
        for _ in range(len(self._results)):
            data = self._results.pop(0)
            self.record.references.setdefault(key, data)
            self.record.answers[key, data.replace(data[4:12], bytes(8))] += 1
            self.record.strays += not self._last_ns < rig.stamp_of(data) < time.time_ns()
            self._last_ns = rig.stamp_of(data)

    def attribute_scores(self):
        """For each large box, all the scores that its attribute has had."""
        scores = defaultdict(set)
        for _, data in self.record.answers:
            for box in deserialize_message(data, Detection2DArray).detections:
                if len(box.results) > 1 and min(box.bbox.size_x, box.bbox.size_y) >= _LEAST_SIDE:
                    centre = box.bbox.center.position
                    scores[round(centre.x), round(centre.y)].add(box.results[1].hypothesis.score)
        return list(scores.values())


def run_camera(number, args, shared):
    with rig.Probe() as probe:
        try:
            camera = SoakCamera(probe, number, args)
            with shared.one_at_a_time:
                camera.learn_references()
        except Exception:
            shared.ready.abort()  # or the others would wait for it
            raise
        shared.ready.wait()
        camera.run(shared)
        camera.read_timings()
        shared.records.put((number, camera.record))  # before ROS shuts down, which can take long
