import numpy as np
import pytest

from support import bags, toy
from support.video import KEY_FRAME_PERIOD, video_entries
from tkdnn_ros.bags.cameras import find_cameras, image_messages
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.tools.replay import Job, replay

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


@pytest.fixture
def stamps_of(toy_model, tmp_path):
    """Replays the entries, checks each box against its stamp, and returns the stamps and the count of bad frames."""

    def run(entries, window=WHOLE):
        job = Job(bags.write_bag(tmp_path / "drive", entries), tmp_path / "out", window=window, with_images=True)
        summary = replay(job, {"model": toy_model, "backend": "cpu"})
        topics, stamps = bags.decode_with_mcap(job.output), []
        for _, array in topics["/detector/front/detections"]:
            (found,), index = array.detections, array.header.stamp.sec
            centre, (x1, y1, x2, y2) = found.bbox.center.position, toy.box(index % 8, index // 8)
            assert (centre.x, centre.y) == pytest.approx(((x1 + x2) / 2, (y1 + y2) / 2))
            stamps.append(index)
        assert {image.encoding for _, image in topics["/front/image_raw/ffmpeg"]} == {"bgr8"}
        return sorted(stamps), summary.cameras["front"].skipped

    return run


@pytest.mark.parametrize(
    ("recorder", "codec", "b_frames"),
    [("isaac", "h264", 0), ("ffmpeg", "h264", 2), ("ffmpeg", "h265", 0), ("foxglove", "h265", 2)],
)
def test_each_frame_of_a_video_stream_gets_its_own_box(stamps_of, recorder, codec, b_frames):
    assert stamps_of(video_entries(recorder, codec, 20, b_frames=b_frames)) == (list(range(20)), 0)


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_what_was_recorded_before_the_first_key_frame_is_counted(stamps_of, codec):
    entries = list(video_entries("foxglove", codec, 20))[3:]
    assert stamps_of(entries) == (list(range(KEY_FRAME_PERIOD, 20)), KEY_FRAME_PERIOD - 3)


def test_a_stretch_that_starts_between_key_frames_is_whole(stamps_of):
    assert stamps_of(video_entries("isaac", "h264", 20), Window(0.3, 1)) == (list(range(3, 13)), 0)


def test_frames_of_video_keep_their_places_among_the_other_messages(tmp_path):
    entries = [*video_entries("isaac", "h264", 20, b_frames=2), *bags.toy_drive(range(20), [bags.REAR])]
    with Bag(bags.write_bag(tmp_path / "drive", sorted(entries, key=lambda entry: entry[1]))) as bag:
        recorded = [message.topic for message in bag.messages(bag.topics)]
        messages = list(image_messages(bag, bag.topics))
    assert [message.topic for message in messages] == recorded
    assert [message.decode().header.sec for message in messages if message.video_frame] == list(range(20))
