"""The node gives the same objects and obstacles as `replay`, on a real recording of each kind."""

import time

import numpy as np
import pytest

from support import bags
from support.geometry_messages import fields_of, stamp_ns_of
from support.recordings import PICTURES, Recording
from support.ros import NodeProcess, Probe, wait_for

pytestmark = [pytest.mark.ros, pytest.mark.slow]

FRAMES = 25
STATE = ("x", "y", "z", "vx", "vy", "vz", "speed_std", "unseen_s")


def run_node(recording, folder):
    """The node's messages by topic. Each frame goes out when the last has been answered, so that none is dropped."""
    from tkdnn_ros.node.rclpy_internals import message_class

    entries = list(recording.entries(FRAMES))
    with Probe() as probe, NodeProcess(cameras=f"[{PICTURES}]", late_ms=0.0, **recording.options(folder)) as node:
        types = {topic: message.__msgtype__ for topic, _, message in entries}
        publishers = {topic: probe.publisher(message_class(name), topic) for topic, name in types.items()}
        types = {"objects": "vision_msgs/msg/Detection3DArray"}
        types |= dict.fromkeys(["object_states", "obstacles"], "sensor_msgs/msg/PointCloud2")
        heard = {topic: probe.listen(message_class(name), f"/detector/{topic}") for topic, name in types.items()}
        node.wait_for_log("Active.", 300)
        wait_for(lambda: all(each.get_subscription_count() for each in publishers.values()), "the subscriptions")
        time.sleep(2)  # for the node to discover this side too
        for topic, stamp_ns, message in entries:
            if topic == PICTURES:
                time.sleep(0.05)  # its geometry is there before it
            publishers[topic].publish(bytes(bags.ROS2.serialize_cdr(message, message.__msgtype__)))
            for name, messages in heard.items() if topic == PICTURES else ():
                wait_for(lambda sent=messages, due=stamp_ns: sent and stamp_ns_of(sent[-1]) == due, name)
    return heard


def names_of(message):
    return [(each.id, each.results[0].hypothesis.class_id) for each in message.detections]


@pytest.mark.parametrize("name", ["lidar_street", "depth_kitchen", "camera_0016"])
def test_the_node_and_replay_agree(data, name, tmp_path):
    recording = Recording(name)
    replayed = recording.replay(tmp_path, FRAMES)
    live = run_node(recording, tmp_path)
    assert sum(len(each["objects"].detections) for each in replayed) > FRAMES
    assert [names_of(each) for each in live["objects"]] == [names_of(each["objects"]) for each in replayed]
    for topic, fields in (("object_states", STATE), ("obstacles", STATE[:3])):
        for message, expected in zip(live[topic], replayed, strict=True):
            np.testing.assert_allclose(fields_of(message, *fields), fields_of(expected[topic], *fields), atol=1e-3)
