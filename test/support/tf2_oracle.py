"""Answers lookups with Debian's tf2, which is ROS 1's and needs no master. The system's Python runs this file.

It reads a JSON list of trees, each `[transforms, lookups]`. For each lookup of each tree, it prints a
translation and a quaternion, or the name of tf2's exception.
"""

import json
import sys

import rospy
import tf2_py
from geometry_msgs.msg import Quaternion, TransformStamped, Vector3


def stamp(nanoseconds):
    return rospy.Time(*divmod(nanoseconds, 10**9))


def add(buffer, parent, child, stamp_ns, translation, rotation, is_static):
    message = TransformStamped(child_frame_id=child)
    message.header.frame_id, message.header.stamp = parent, stamp(stamp_ns)
    message.transform.translation, message.transform.rotation = Vector3(*translation), Quaternion(*rotation)
    (buffer.set_transform_static if is_static else buffer.set_transform)(message, "test")


def look_up(buffer, target, source, stamp_ns):
    try:
        found = buffer.lookup_transform_core(target, source, stamp(stamp_ns)).transform
    except tf2_py.TransformException as error:
        return type(error).__name__
    return [getattr(found.translation, axis) for axis in "xyz"] + [getattr(found.rotation, axis) for axis in "xyzw"]


def answer(transforms, lookups):
    buffer = tf2_py.BufferCore(rospy.Duration(10))
    for transform in transforms:
        add(buffer, *transform)
    return [look_up(buffer, *lookup) for lookup in lookups]


if __name__ == "__main__":
    print(json.dumps([answer(*tree) for tree in json.load(sys.stdin)]))
