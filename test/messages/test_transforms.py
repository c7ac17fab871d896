"""Reading /tf, as rclpy and rosbags write it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.geometry import read_transforms
from tkdnn_ros.messages.topics import TRANSFORMS
from tkdnn_ros.perception.transforms import Transform

NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
NUMBER = st.floats(-1e9, 1e9)
TRANSFORM = st.builds(
    Transform, NAMES, NAMES, st.integers(-(10**18), 2 * 10**18), st.tuples(*[NUMBER] * 3), st.tuples(*[NUMBER] * 4)
)


def by_rosbags(transforms, little_endian=True):
    def make(name, *fields):
        return typestore().types[name.replace("/", "/msg/")](*fields)

    def stamped(parent, child, stamp_ns, translation, rotation):
        header = make("std_msgs/Header", make("builtin_interfaces/Time", *divmod(stamp_ns, 10**9)), parent)
        motion = make("geometry_msgs/Vector3", *translation), make("geometry_msgs/Quaternion", *rotation)
        return make("geometry_msgs/TransformStamped", header, child, make("geometry_msgs/Transform", *motion))

    message = make("tf2_msgs/TFMessage", [stamped(*transform) for transform in transforms])
    return bytes(typestore().serialize_cdr(message, TRANSFORMS, little_endian=little_endian))


@given(st.lists(TRANSFORM, max_size=4), st.booleans())
def test_it_reads_either_byte_order(transforms, little_endian):
    assert read_transforms(by_rosbags(transforms, little_endian)) == transforms


@pytest.mark.ros
@given(st.lists(TRANSFORM, max_size=4))
def test_it_reads_what_rclpy_writes(transforms):
    from rclpy.serialization import deserialize_message, serialize_message
    from tf2_msgs.msg import TFMessage

    assert read_transforms(serialize_message(deserialize_message(by_rosbags(transforms), TFMessage))) == transforms


def test_a_message_that_ends_too_soon_is_refused():
    data = by_rosbags([Transform("odom", "base_link", 5, (1, 2, 3), (0, 0, 0, 1))] * 2)
    for bad in [*(data[:length] for length in range(len(data))), data[:4] + b"\xff" * 4 + data[8:]]:
        with pytest.raises(GeometryError, match="no valid tf2_msgs"):
            read_transforms(bad)
