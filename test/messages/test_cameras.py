import pytest

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import name_cameras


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
