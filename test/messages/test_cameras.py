"""Cameras' names, and our reader of their messages against rclpy's and rosbags' serialisers."""

from array import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rosbags.typesys import Stores, get_typestore

from support.ros import image_message
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.messages.cameras import header_of, name_cameras, read_image_message
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, IMAGE


@pytest.mark.parametrize(
    ("topic", "name", "compressed"),
    [
        ("/front/image_raw", "front", False),
        ("/front/image_raw/compressed", "front", True),
        ("/zed/left/image_rect", "zed/left", False),
        ("image_raw", "image_raw", False),
        ("/image/compressed", "image", True),
        ("~/image", "image", False),
        ("/front/uncompressed", "front", False),
    ],
)
def test_a_camera_is_named_after_its_topic(topic, name, compressed):
    (camera,) = name_cameras([topic])
    assert (camera.topic, camera.name, camera.compressed) == (topic, name, compressed)


def test_given_names_win():
    assert [camera.name for camera in name_cameras(["/cam/left", "/cam/right"], ["l", "r"])] == ["l", "r"]


@pytest.mark.parametrize(
    ("topics", "names", "phrase"),
    [
        ([], [], "cameras is empty"),
        (["/cam/left", "/cam/right"], [], "both called 'cam'"),
        (["/a/image", "/b/image"], ["a"], "1 names for 2 cameras"),
        (["/a/image"], ["front door"], "cannot be part of a topic"),
        (["/a/image"], ["1"], "no digit first"),
    ],
)
def test_bad_names_are_refused(topics, names, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        name_cameras(topics, names)


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=9)
NUMBERS = st.integers(0, 2**32 - 1)
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


@pytest.mark.ros
@given(TEXTS, TEXTS, NUMBERS, NUMBERS, NUMBERS, st.integers(0, 1), st.binary(max_size=9))
def test_it_reads_what_rclpy_writes(frame_id, text, height, width, step, is_bigendian, data):
    from rclpy.serialization import serialize_message
    from sensor_msgs.msg import CompressedImage

    fields = {"height": height, "width": width, "step": step, "is_bigendian": is_bigendian, "encoding": text}
    messages = {IMAGE: image_message(PIXELS, **fields), COMPRESSED_IMAGE: CompressedImage(format=text)}
    for kind, message in messages.items():
        message.header.stamp.sec, message.header.stamp.nanosec, message.header.frame_id = -5, step, frame_id
        message.data = array("B", data)
        read = read_image_message(memoryview(serialize_message(message)), kind)
        expected = {"format": text} if kind == COMPRESSED_IMAGE else fields
        assert vars(read) == {"header": header_of(message), "data": data, **expected}


def test_it_reads_big_endian_cdr():
    store, name = get_typestore(Stores.ROS2_HUMBLE), "sensor_msgs/msg/Image"
    little = encode_bgr_image(Header(1, 2, "front"), PIXELS)
    big = bytes(store.serialize_cdr(store.deserialize_cdr(little, name), name, little_endian=False))
    assert big != little
    assert read_image_message(memoryview(big), IMAGE) == read_image_message(memoryview(little), IMAGE)


def test_a_message_that_is_cut_off_anywhere_is_refused():
    data = memoryview(encode_bgr_image(Header(1, 2, "front"), PIXELS))
    for size in range(len(data)):
        with pytest.raises(BadFrameError, match="cut off"):
            read_image_message(data[:size], IMAGE)
