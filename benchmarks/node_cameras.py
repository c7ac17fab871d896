"""The processes around the node in node_latency.py: the cameras, and the floor."""

import multiprocessing
import sys
import time
from typing import NamedTuple

import cv2
import node_rig as rig
from sensor_msgs.msg import CompressedImage, Image

from tkdnn_ros.messages.cdr import CdrWriter
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.system.processes import named_threads, reuse_freed_pages

WARM_UP_S = 1.0
_PICTURES = 64
_TIME_TO_END_S = 5


class Sent(NamedTuple):
    """What one camera published after its warm-up."""

    publish_ms: dict
    """By stamp, the time from that stamp until `publish` returned."""
    rate: float


class Cameras:
    """One process for each camera. They can run several times, for one subscriber after another."""

    def __init__(self, args):
        pictures = [cv2.resize(picture, args.size) for picture in rig.read_pictures(args.pictures, _PICTURES)]
        messages = [_message(picture, args.jpeg) for picture in pictures]
        self.message_bytes = sum(map(len, messages)) / len(messages)
        self.large_images = not args.default_transport
        self.topic = "image_raw/compressed" if args.jpeg else "image_raw"
        self.topics = [f"/cam{number}/{self.topic}" for number in range(args.cameras)]
        context, self._links, self._processes = multiprocessing.get_context("fork"), [], []  # ROS has not started yet
        for number, topic in enumerate(self.topics):
            link, far_end = context.Pipe()
            self._processes.append(context.Process(target=_camera, args=(args, number, topic, messages, far_end)))
            self._processes[-1].start()
            self._links.append(link)
            far_end.close()

    def start(self):
        """Starts all cameras once each has a subscriber, and returns when their warm-up begins."""
        self._tell("connect")
        self.finish()
        self._tell(start := time.monotonic() + 0.1)
        return start

    def finish(self):
        """Waits for each camera's answer, which after `start` is its `Sent`."""
        return [link.recv() for link in self._links]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for link, process in zip(self._links, self._processes, strict=True):
            if not failure:
                link.send(None)
                process.join(_TIME_TO_END_S)
            if process.is_alive():  # one that hangs as it ends must not hold back the figures
                print(f"Ending camera process {process.pid} by force.", file=sys.stderr)
                process.kill()
                process.join()

    def _tell(self, message):
        for link in self._links:
            link.send(message)


def _message(picture, quality):
    if not quality:
        return encode_bgr_image(Header(0, 0, "camera"), picture)
    data, cdr = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes(), CdrWriter()
    cdr.pack("I", 0, 0)
    cdr.string("camera")
    cdr.string("bgr8; jpeg compressed bgr8")
    cdr.pack("I", len(data))
    cdr.raw(data, 1)
    return cdr.finish()


def _camera(args, number, topic, messages, link):
    from tkdnn_ros.node.rclpy_internals import publish_serialized

    reuse_freed_pages()
    phase, count = number / args.cameras if args.staggered else 0, round(args.seconds * args.rate)
    first = number * len(messages) // args.cameras  # like real cameras, no two show the same picture
    with rig.Probe(large_images=not args.default_transport) as probe:
        publisher = probe.publisher(CompressedImage if args.jpeg else Image, topic, 5)
        while link.recv():
            link.send(rig.wait_for(publisher.get_subscription_count, "a subscriber"))
            start, publish_ms = link.recv() + WARM_UP_S + phase / args.rate, {}
            for tick in range(-round(WARM_UP_S * args.rate), count):
                due = start + tick / args.rate
                # As in a driver, the message is ready when it is stamped: a late frame gets a late stamp.
                ahead_ns = max(0, round((due - time.monotonic()) * 1e9))
                stamp_ns = time.time_ns() + ahead_ns
                message = rig.stamped(messages[(tick + first) % len(messages)], stamp_ns)
                rig.sleep_until(due)
                sent_at = time.monotonic()
                publish_serialized(publisher, message)
                if tick >= 0:
                    publish_ms[stamp_ns] = (time.time_ns() - stamp_ns) / 1e6
            rig.sleep_until(start + count / args.rate)
            link.send(Sent(publish_ms, (count - 1) / (sent_at - start)))


def take_and_drop(topics, large_images, link):
    """The floor: takes the messages as the node does, and sends back each one's stamp and age when told to stop."""
    from rclpy.qos import QoSProfile

    from tkdnn_ros.node.rclpy_internals import WaitSet, subscribe, take_serialized
    from tkdnn_ros.node.topic_source import share_out

    def take(subscriptions):
        waiting = WaitSet(probe.node, len(subscriptions))
        while (ready := waiting.wait(subscriptions, 0.2)) or not link.poll():
            for number in ready:
                if taken := take_serialized(subscriptions[number]):
                    stamp_ns = rig.stamp_of(taken.cdr)
                    ages.append((stamp_ns, (time.time_ns() - stamp_ns) / 1e6))
        waiting.close()

    reuse_freed_pages()
    kind, ages = CompressedImage if topics[0].endswith("/compressed") else Image, []
    with rig.Probe(large_images) as probe:
        subscriptions = [subscribe(probe.node, kind, topic, QoSProfile(depth=4)) for topic in topics]
        groups = share_out(subscriptions, is_raw=lambda _: kind is Image)
        with named_threads(len(groups), "source") as threads:
            list(threads.map(take, groups))
    link.send(ages)
