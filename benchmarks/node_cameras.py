"""The processes around the node in node_speed.py: the cameras, and those that only take messages."""

import gc
import multiprocessing
import struct
import time
from contextlib import suppress
from typing import NamedTuple

import node_rig as rig
import node_scene as scene
from rclpy.qos import DurabilityPolicy, QoSProfile

from tkdnn_ros.messages.topics import TRANSFORMS
from tkdnn_ros.node.rclpy_internals import WaitSet, message_class, publish_serialized, subscribe, take_serialized
from tkdnn_ros.system.processes import named_threads, reuse_freed_pages

_TIME_TO_END_S = 3
_HEAD_BYTES = 1 << 16


class Stream(NamedTuple):
    """One of each camera's topics, under /camN/, and the loop of serialised messages on it."""

    name: str
    type: str
    messages: list

    def topic(self, number):
        return f"/cam{number}/{self.name}"


class Arrival(NamedTuple):
    stamp_ns: int
    at_ns: int
    length: int
    """The number that follows the header, which in an array of detections is its length."""


class Child:
    """A forked process that runs `function(link, *arguments)`, and ends when it gets None. Fork before ROS starts."""

    def __init__(self, function, *arguments):
        gc.disable()  # in the child too, where a full collection would pass for the node's delay
        context = multiprocessing.get_context("fork")
        self.link, far_end = context.Pipe()
        self.process = context.Process(target=function, args=(far_end, *arguments), daemon=True)
        self.process.start()
        far_end.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ConnectionError):  # it has ended already
            self.link.send(None)
        self.process.join(_TIME_TO_END_S)
        self.process.kill()  # one that hangs as it ends must not hold back the figures


def run_camera(link, number, streams, has_profile, has_transforms, rate_hz):
    """For each "connect", waits for subscribers. It then gets a start and its ticks, and gives each stamp's tick."""
    reuse_freed_pages()
    with rig.Probe(has_profile) as probe:
        publishers = [probe.publisher(message_class(each.type), each.topic(number), 5) for each in streams]
        odometry = probe.publisher(message_class(TRANSFORMS), "/tf") if has_transforms and number == 0 else None
        if has_transforms:
            latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
            probe.publisher(message_class(TRANSFORMS), "/tf_static", latched).publish(scene.mount_message(number))
        while link.recv():
            link.send(rig.wait_for(lambda: all(each.get_subscription_count() for each in publishers), "a subscriber"))
            start_ns, ticks = link.recv()
            sent = {}
            for tick in ticks:
                due_ns = start_ns + round(tick / rate_hz * 1e9)
                if time.time_ns() > start_ns + ticks.stop / rate_hz * 1e9:
                    break
                # As in a driver, the messages are ready when they are stamped: a late frame gets a late stamp.
                stamp_ns = max(due_ns, time.time_ns())
                moment = tick + 7 * number  # like real cameras, no two show the same image
                loops = (each.messages for each in streams)
                messages = [scene.for_camera(loop[moment % len(loop)], number, stamp_ns) for loop in loops]
                time.sleep(max(0, due_ns - time.time_ns()) / 1e9)
                if odometry:
                    odometry.publish(scene.odometry_message(stamp_ns))
                for publisher, message in zip(publishers, messages, strict=True):
                    publish_serialized(publisher, message)
                sent[stamp_ns] = tick
            link.send(sent)


def take_and_drop(link, groups, has_profile, depth):
    """Takes messages as the node does, with a thread for each group of (topic, type), until it is asked for them.

    It answers with each topic's arrivals, and the start of its last message.
    """

    def take(group):
        qos = QoSProfile(depth=depth)
        topics = {
            subscribe(probe.node, message_class(kind), topic, qos, copies_once=True): topic for topic, kind in group
        }
        waiting = WaitSet()
        for subscription in topics:
            waiting.add(subscription)
        while not is_asked:
            for subscription, count in waiting.wait(0.2).items():
                topic = topics[subscription]
                for taken in filter(None, map(take_serialized, [subscription] * count)):
                    arrivals[topic].append(Arrival(rig.stamp_of(taken.cdr), time.time_ns(), _length_of(taken.cdr)))
                    last[topic] = taken.cdr
        waiting.close()

    if not link.recv():
        return
    reuse_freed_pages()
    arrivals = {topic: [] for group in groups for topic, _ in group}
    last = {}
    is_asked = False
    with rig.Probe(has_profile) as probe, named_threads(len(groups), "source") as threads:
        loops = [threads.submit(take, group) for group in groups]
        link.send("listening")
        link.recv()
        is_asked = True
        for loop in loops:
            loop.result()
        link.send((arrivals, {topic: bytes(cdr[:_HEAD_BYTES]) for topic, cdr in last.items()}))


def _length_of(cdr):
    (frame_bytes,) = struct.unpack_from("<I", cdr, 12)
    return struct.unpack_from("<I", cdr, 16 + -(-frame_bytes // 4) * 4)[0]
