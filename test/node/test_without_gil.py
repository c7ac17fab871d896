import ctypes

import numpy as np
import pytest

from support.ros import Probe, wait_for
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


def test_each_message_keeps_its_bytes_for_as_long_as_any_view_lives_and_no_longer():
    from rclpy.qos import QoSProfile
    from sensor_msgs.msg import Image

    from tkdnn_ros.node.endpoints import subscribe
    from tkdnn_ros.node.without_gil import publish_serialized, take_serialized

    with Probe() as probe:
        publisher = probe.publisher(Image, "/taken", 1)
        subscription = subscribe(probe.node, Image, "/taken", QoSProfile(depth=1))
        wait_for(publisher.get_subscription_count)
        assert take_serialized(subscription) is None
        tails, numbers = [], []
        for level in range(20):
            sent = encode_bgr_image(Header(0, 0, ""), np.full((500, 700, 3), level, np.uint8))
            publish_serialized(publisher, sent)
            data, sender, number = wait_for(lambda: take_serialized(subscription))
            assert data[: len(sent)] == sent
            tails.append(np.frombuffer(data[1000:2000], np.uint8))
            numbers.append(number)
            assert sender == bytes(probe.node.get_publishers_info_by_topic("/taken")[0].endpoint_gid[:16])
        assert [set(tail) for tail in tails] == [{level} for level in range(20)]
        assert numbers == list(range(1, 21))
        held = allocated_bytes()
        tails.clear()
        assert held - allocated_bytes() > 18 * len(sent)
