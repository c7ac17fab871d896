import numpy as np
import pytest

from support import bags, toy
from tkdnn_ros.bags.cameras import find_cameras
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.errors import TkdnnError

DEPTH = "/zed/depth/image_raw"


def bag_of(folder, *topics):
    def message(topic):
        if topic.startswith(DEPTH):
            return bags.image_message(topic, np.zeros((4, 4), np.uint16), 0, encoding="16UC1")
        if "mono16" in topic:
            return bags.image_message(topic, np.zeros((4, 4), np.uint16), 0, encoding="mono16")
        if topic == "/chatter":
            return bags.ROS2.types["std_msgs/msg/String"]("hello")
        return bags.image_message(topic, toy.picture(width=8, height=8), 0)

    return Bag(bags.write_bag(folder / "drive", [(topic, at, message(topic)) for at, topic in enumerate(topics)]))


@pytest.mark.parametrize(
    ("topics", "expected"),
    [
        ([bags.FRONT, bags.REAR, "/chatter"], {"front": bags.FRONT, "rear": bags.REAR}),
        (["/a/image", "/a/image/compressed"], {"a": "/a/image"}),
        (["/zed/left/image", DEPTH, DEPTH + "/compressedDepth"], {"zed/left": "/zed/left/image"}),
        (["/a/raw", "/a/rect", "/b/raw"], {"a/raw": "/a/raw", "a/rect": "/a/rect", "b": "/b/raw"}),
        (["/mono16/Depth_0/image/data", "/mono16/aligned_depth_to_color/raw", "/b/raw"], {"b": "/b/raw"}),
        (["/mono16/depth_camera/ir/image"], {"mono16/depth_camera/ir": "/mono16/depth_camera/ir/image"}),
        (["/coloured/depth/image_raw", "/depth_camera/image"], {"depth_camera": "/depth_camera/image"}),
        (["/b/raw"] * 300 + [DEPTH], {"b": "/b/raw"}),
        (["/a/image"] + ["/a/image/compressed"] * 5, {"a": "/a/image/compressed"}),
        (["/a/image"] * 19 + ["/a/image/compressed"] * 20, {"a": "/a/image"}),
        (["/cam-1/0/image"], {"cam_1/_0": "/cam-1/0/image"}),
    ],
)
def test_each_camera_is_found_once(tmp_path, topics, expected):
    assert {camera.name: camera.topic for camera in find_cameras(bag_of(tmp_path, *topics))} == expected


def test_depth_is_not_said_to_be_left_out_since_locate_uses_it(tmp_path, caplog):
    with caplog.at_level("INFO", "tkdnn_ros"):
        find_cameras(bag_of(tmp_path, "/a/image", "/a/image/compressed", DEPTH))
    assert "Leaving out /a/image/compressed" in caplog.text
    assert DEPTH not in caplog.text


def test_given_topics_and_names_hold(tmp_path):
    (camera,) = find_cameras(bag_of(tmp_path, "/a/image", "/a/image/compressed"), ["a/image/compressed"], ["left"])
    assert (camera.name, camera.topic) == ("left", "/a/image/compressed")


@pytest.mark.parametrize(
    ("topics", "given", "message"),
    [
        (["/chatter"], [], r"(?s)holds no images.*/chatter \(std_msgs/msg/String, 1 messages"),
        ([], [], "holds no images.*It has no topics"),
        ([DEPTH], [], "no colour or grey"),
        ([bags.FRONT], ["/front/image_row"], "Did you mean '/front/image_raw'"),
        ([bags.FRONT], [bags.FRONT, bags.FRONT], "twice"),
    ],
)
def test_errors_say_what_the_bag_has(tmp_path, topics, given, message):
    with pytest.raises(TkdnnError, match=message):
        find_cameras(bag_of(tmp_path, *topics), given)
