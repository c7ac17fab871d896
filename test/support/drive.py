"""Judges objects against the generated drive's truth, and changes its bag."""

import time

import numpy as np
from rosbags.rosbag2 import Reader, StoragePlugin, Writer

from support.processes import wait_for
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.tools.drive import START_NS, truth

SETTLED_NS = START_NS + 2 * 10**9
STATE = np.dtype(
    [
        *((name, "f4", 3) for name in ("position", "velocity", "size")),
        *(("score", "f4"), ("id", "u4"), ("class", "u4"), ("speed_std", "f4"), ("unseen_s", "f4")),
    ]
)


def stamp_of(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def states_of(cloud):
    return np.frombuffer(bytes(cloud.data), STATE)


def worst_errors(clouds):
    """The largest errors in position and in velocity after two seconds. Each person must be there once, with one id."""
    ids, errors = set(), []
    for cloud in clouds:
        if stamp_of(cloud) >= SETTLED_NS:
            states = states_of(cloud)
            assert len(states) == 2, f"{states} at {(stamp_of(cloud) - START_NS) / 1e9} s"
            for name, (position, velocity) in truth(stamp_of(cloud)).items():
                nearest = states[np.linalg.norm(states["position"] - position, axis=1).argmin()]
                ids.add((name, int(nearest["id"])))
                errors.append(
                    [np.linalg.norm(nearest["position"] - position), np.linalg.norm(nearest["velocity"] - velocity)]
                )
    assert len(ids) == len({number for _, number in ids}) == 2, ids
    return np.max(errors, axis=0)


def entries(bag):
    """Each message as its topic, type, time and bytes."""
    with Reader(bag) as reader:
        return [
            (connection.topic, connection.msgtype, time_ns, bytes(data))
            for connection, time_ns, data in reader.messages()
        ]


def changed_bag(bag, path, change, seconds=1.0):
    """The start of a bag. `change` gets each topic and message, and alters it.

    It may return False to leave the message out, or another topic and message.
    """
    store, connections = typestore(), {}
    with Writer(path, version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        for topic, message_type, time_ns, data in entries(bag):
            if time_ns > START_NS + seconds * 1e9:
                break
            message = store.deserialize_cdr(data, message_type)
            if (changed := change(topic, message)) is not False:
                topic, message = changed if isinstance(changed, tuple) else (topic, message)
                message_type = message.__msgtype__
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message_type, typestore=store)
                writer.write(connections[topic], time_ns, store.serialize_cdr(message, message_type))
    return path


class Robot:
    """Publishes the drive's messages, each frame once the one before has been answered, so that none is dropped."""

    def __init__(self, probe, drive):
        from rclpy.qos import DurabilityPolicy, QoSProfile
        from sensor_msgs.msg import PointCloud2
        from vision_msgs.msg import Detection2DArray

        from tkdnn_ros.node.rclpy_internals import message_class

        self._entries = [each for each in entries(drive / "bag") if "lidar" not in each[0]]
        self._publishers = {}
        for topic, message_type in {each[:2] for each in self._entries}:
            durability = DurabilityPolicy.TRANSIENT_LOCAL if topic == "/tf_static" else DurabilityPolicy.VOLATILE
            self._publishers[topic] = probe.publisher(
                message_class(message_type), topic, QoSProfile(depth=100, durability=durability)
            )
        self._publishers["/tf_static"].publish(next(each[3] for each in self._entries if each[0] == "/tf_static"))
        self.boxes = {
            name: probe.listen(Detection2DArray, f"/detector/{name}/detections") for name in ("left", "right")
        }
        self.states = probe.listen(PointCloud2, "/detector/object_states")

    def connect(self, everything=True):
        """Waits until the node listens to all topics, or else to the pictures."""
        awaited = [each for topic, each in self._publishers.items() if everything or topic.endswith("color/image_raw")]
        wait_for(lambda: all(each.get_subscription_count() for each in awaited), "the subscriptions", 300)
        time.sleep(0.5)  # for the node to discover this side too

    def play_in_real_time(self):
        """Publishes each message when it was recorded, and waits for nothing."""
        began = time.monotonic()
        for topic, _, time_ns, data in self._entries:
            time.sleep(max(0, began + (time_ns - START_NS) / 1e9 - time.monotonic()))
            self._publishers[topic].publish(data)

    def play(self, start, end, without=()):
        for topic, _, time_ns, data in self._entries:
            if start <= (time_ns - START_NS) / 1e9 < end and topic != "/tf_static" and topic not in without:
                boxes = self.boxes[topic.split("/")[1]] if topic.endswith("color/image_raw") else None
                before = len(boxes or ())
                self._publishers[topic].publish(data)
                if boxes is not None:
                    wait_for(lambda boxes=boxes, before=before: len(boxes) > before, "boxes")
                    time.sleep(0.01)
