"""Judges objects against the generated drive's truth, and changes its bag."""

import numpy as np
from rosbags.rosbag2 import Reader, StoragePlugin, Writer

from tkdnn_ros.bags.types import typestore
from tkdnn_ros.tools.drive import START_NS, truth

SETTLED_NS = START_NS + 2 * 10**9
STATE = np.dtype(
    [("position", "f4", 3), ("velocity", "f4", 3), ("size", "f4", 3), ("score", "f4"), ("id", "u4"), ("class", "u4")]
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
    """The start of a bag. `change` gets each topic and message, and alters it, or returns False to leave it out."""
    store, connections = typestore(), {}
    with Writer(path, version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        for topic, message_type, time_ns, data in entries(bag):
            if time_ns > START_NS + seconds * 1e9:
                break
            message = store.deserialize_cdr(data, message_type)
            if change(topic, message) is not False:
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message_type, typestore=store)
                writer.write(connections[topic], time_ns, store.serialize_cdr(message, message_type))
    return path
