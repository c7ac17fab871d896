import ctypes
import re
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from support import toy
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, squares_of, wait_for
from tkdnn_ros import Detector
from tkdnn_ros.backends.interface import PinnedPool
from tkdnn_ros.messages.results import Header, encode_bgr_image

pytestmark = pytest.mark.ros


def allocated_bytes():
    """What malloc has handed out, from its heaps and by mmap."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    read = ctypes.CDLL(None).mallinfo2
    read.restype = Info
    counts = read().counts
    return counts[4] + counts[7]


@pytest.mark.parametrize("copies_once", [False, True])
def test_each_message_keeps_its_bytes_for_as_long_as_any_view_lives_and_no_longer(copies_once):
    from rclpy.qos import QoSProfile
    from sensor_msgs.msg import Image

    from tkdnn_ros.node import fast_dds
    from tkdnn_ros.node.rclpy_internals import publish_serialized, subscribe, take_serialized

    with Probe() as probe:
        publisher = probe.publisher(Image, "/taken", 1)
        subscription = subscribe(probe.node, Image, "/taken", QoSProfile(depth=1), copies_once=copies_once)
        wait_for(publisher.get_subscription_count)
        assert take_serialized(subscription) is None
        tails, origins = [], []
        for level in range(20):
            sent = encode_bgr_image(Header(0, 0, ""), np.full((500, 700, 3), level, np.uint8))
            publish_serialized(publisher, sent)
            data, sender, number = wait_for(lambda: take_serialized(subscription))
            assert data[: len(sent)] == sent
            tails.append(np.frombuffer(data[1000:2000], np.uint8))
            origins.append((sender, number))
        assert [set(tail) for tail in tails] == [{level} for level in range(20)]
        if fast_dds.version():  # Cyclone DDS gives no numbers, and another name for the sender
            gid = bytes(probe.node.get_publishers_info_by_topic("/taken")[0].endpoint_gid[:16])
            assert origins == [(gid, number) for number in range(1, 21)]
        held = allocated_bytes()
        tails.clear()
        assert held - allocated_bytes() > 18 * len(sent)


def test_messages_arrive_in_the_pool_until_it_is_used_up_and_then_in_ordinary_memory(toy_model):
    from rclpy.qos import QoSProfile
    from sensor_msgs.msg import Image

    from tkdnn_ros.node.rclpy_internals import RclAllocator, publish_serialized, subscribe, take_serialized

    with Probe() as probe, Detector(toy_model, backend="cpu") as detector:
        publisher = probe.publisher(Image, "/lent", 1)
        subscription = subscribe(probe.node, Image, "/lent", QoSProfile(depth=1))
        pool = PinnedPool(detector.backend, 3 << 20)
        rcl_allocator, blocks = (
            RclAllocator(pool.take),
            {each.ctypes.data for each in [pool.take(1 << 20) for _ in range(3)]},
        )
        wait_for(publisher.get_subscription_count)
        assert take_serialized(subscription, rcl_allocator) is None
        for _ in range(2):
            sent = [encode_bgr_image(Header(0, 0, ""), np.full((500, 680, 3), level, np.uint8)) for level in range(5)]
            held = []
            for message in sent:
                publish_serialized(publisher, message)
                held.append(np.asarray(wait_for(lambda: take_serialized(subscription, rcl_allocator)).cdr))
            assert [each[: len(sent[0])].tobytes() for each in held] == sent
            assert [each.ctypes.data in blocks for each in held] == [True] * 3 + [False] * 2


def test_with_one_copy_a_message_of_any_size_arrives_whole_and_the_next_like_it_in_the_pool():
    from rclpy.qos import QoSProfile
    from sensor_msgs.msg import Image

    from tkdnn_ros.node import fast_dds
    from tkdnn_ros.node.rclpy_internals import RclAllocator, publish_serialized, subscribe, take_serialized

    blocks = []

    def allocate(size):
        blocks.append(np.zeros(size + 8, np.uint8))
        return blocks[-1][:size]

    with Probe() as probe:
        if not fast_dds.can_copy_once():
            pytest.skip("this middleware has no such way")
        publisher = probe.publisher(Image, "/once", 1)
        subscription = subscribe(probe.node, Image, "/once", QoSProfile(depth=1), copies_once=True)
        rcl_allocator = RclAllocator(allocate)
        wait_for(publisher.get_subscription_count)
        random = np.random.default_rng(0)
        is_lent = []
        for size in (8, 8, 70_000, 70_000, 12, 2_000_004, 2_000_004):
            sent = b"\0\1\0\0" + random.bytes(size - 4)  # no image, so no real deserialiser would take it
            publish_serialized(publisher, sent)
            taken = np.asarray(wait_for(lambda: take_serialized(subscription, rcl_allocator)).cdr)
            assert taken.tobytes() == sent
            is_lent.append(any(np.shares_memory(taken, block) for block in blocks))
        assert is_lent == [False, True, False, True, True, False, True]
        assert not any(block[-8:].any() for block in blocks)


def test_a_burst_on_one_topic_is_taken_whole_and_starves_no_other():
    from std_msgs.msg import String

    from tkdnn_ros.node.subscriptions import FastReceiver, TopicSubscription

    with Probe() as probe:
        publishers = {name: probe.publisher(String, f"/{name}", 50) for name in ("burst", "lone")}
        topics = [TopicSubscription(probe.node, f"/{name}", "std_msgs/msg/String", "auto", 50) for name in publishers]
        receiver = FastReceiver(topics)
        wait_for(lambda: all(each.get_subscription_count() for each in publishers.values()))
        for name in ["burst"] * 20 + ["lone"]:
            publishers[name].publish(String(data=name))
        assert all(each.wait_for_all_acked() for each in publishers.values())
        with closing(receiver.messages()) as messages:
            order = [subscription.topic for subscription, _ in islice(messages, 21)]
        assert order.count("/burst") == 20 and order.index("/lone") < 2


@pytest.mark.parametrize("breakage", ["internals._RCL = 'librcl_of_a_later_release.so'", "del internals.WaitSet.wait"])
def test_where_the_check_fails_the_node_warns_and_works_through_rclpys_public_calls(toy_model, breakage):
    from sensor_msgs.msg import Image

    code = f"import sys, tkdnn_ros.node.rclpy_internals as internals; {breakage}; import tkdnn_ros.node.__main__"
    picture = toy.picture(("red", 1, 2), width=640, height=480)
    with Probe() as probe, NodeProcess(entry=("-c", code), model=toy_model, backend="cpu", cameras="/a/image") as node:
        camera, drawn = (
            probe.camera("/a/image", "/detector/a", reliable=False),
            probe.listen(Image, "/detector/a/annotated"),
        )
        with camera.connect().streaming(picture):
            assert wait_for(lambda: [each for each in drawn if each.width == 640])
            assert probe.transition("deactivate") and probe.transition("activate")
        with camera.connect().streaming(picture):  # as best effort, one large frame alone may be lost
            boxes = wait_for(lambda: [each for each in camera.detections if each.detections])[0]
        assert squares_of(boxes, 640, 480) == [("red", 1, 2)]
        assert node.stop()[0] == 0
    assert "Using rclpy's own take and publish" in node.log and "Traceback" not in node.log


def test_no_other_module_uses_a_private_name_of_rclpy():
    pattern = re.compile(r"\.handle\b|node\._[a-z]|rclpy\.impl|librcl")
    users = [file for part in ("node", "playback") for file in (REPOSITORY / "tkdnn_ros" / part).rglob("*.py")]
    assert [file.name for file in users if pattern.search(file.read_text())] == ["rclpy_internals.py"]
