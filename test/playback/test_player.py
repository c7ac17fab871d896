"""The bag player: its cameras, and what it plays beside them."""

import json
import os
import sys

import numpy as np
import pytest

from support import bags, toy
from support.ros import NodeProcess, Probe, Process, wait_for
from tkdnn_ros.bags.cameras import find_cameras
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.playback.player import geometry_topics, playback_messages, why_not_ros2_bag
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.verdict import failures
from tkdnn_ros.tools.drive import START_NS, truth, write_drive
from tkdnn_ros.tools.replay import Job, replay

SECOND = 10**9


def play(bag, *flags):
    return Process([sys.executable, "-m", "tkdnn_ros.playback.player", bag, *flags])


@pytest.mark.ros
@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_a_raw_and_a_jpeg_camera_give_the_same_boxes_offline_and_live(data, gpu_options, tmp_path, backend):
    drive = bags.write_bag(tmp_path / "drive", bags.video_drive(data / "video/vtest.avi", 20, step=10))
    options = {**gpu_options, "model": data / "models/yolo-fastest-1.1.cfg", "backend": backend, "precision": "fp32"}
    replay(Job(drive, tmp_path / "offline"), options)
    with play(drive, "--rate=0", f"--record={tmp_path / 'live'}") as player:
        player.wait_for_log("Waiting for /detector")  # and it loses nothing by being first
        with NodeProcess(cameras=f"{bags.FRONT},{bags.REAR}", **options):
            assert player.wait(120) == 0

    comparison = compare(tmp_path / "offline", tmp_path / "live", Tolerances(0.999, 1e-4, max_moved=0))
    assert failures(comparison) == []
    for camera in comparison.cameras.values():
        assert camera.paired_frames == 20
        assert camera.boxes.matched == camera.boxes.reference == camera.boxes.candidate > 100


@pytest.mark.ros
def test_a_ros1_bag_plays_at_its_own_pace_under_its_own_clock(toy_model, tmp_path):
    recorded = "/cam/compressed_image"  # the detector would take this name for a raw image's
    drive = bags.write_bag(tmp_path / "old.bag", bags.toy_drive(range(0, 21, 4), [recorded], bags.ROS1))
    with play(drive, "--plan") as plan:
        assert plan.wait() == 0
    assert plan.log.strip() == f'{{"cam": "{recorded}/compressed"}}'
    node = NodeProcess(model=toy_model, backend="cpu", cameras=f"{recorded}/compressed", use_sim_time=True)
    with node, play(drive, "--rate=0.8", f"--record={tmp_path / 'live.mcap'}") as player:
        assert player.wait() == 0

    topics = bags.decode_with_mcap(tmp_path / "live.mcap")
    results = topics["/detector/cam/detections"]
    assert results[-1][1].detections[0].results[0].hypothesis.class_id == "blue"
    assert (results[-1][0] - results[0][0]) / 1e9 > 1  # 2.5 s, less any delay of the first
    values = {pair.key: pair.value for pair in topics["/detector/cam/timing"][-1][1].status[0].values}
    assert abs(float(values["age_ms"])) < 2500


def test_ros2_bag_is_chosen_only_where_it_can_play_the_bag(tmp_path, monkeypatch):
    drive = bags.write_bag(tmp_path / "drive", [(bags.FRONT, 0, bags.image_message(bags.FRONT, toy.picture(), 0))])
    packages = tmp_path / "share/ament_index/resource_index/packages"
    packages.mkdir(parents=True)
    (tmp_path / "ros2").touch(0o755)
    for name, value in {
        "PATH": tmp_path,
        "AMENT_PREFIX_PATH": f"{os.pathsep}{tmp_path}",
        "ROS_DISTRO": "jazzy",
    }.items():
        monkeypatch.setenv(name, str(value))

    def why_not(path=drive, rate=1):
        return why_not_ros2_bag(Bag(path), rate)

    assert why_not() == "ros2 bag is not installed"
    (packages / "ros2bag").touch()
    assert why_not() == "rosbag2_storage_mcap is not installed"
    (packages / "rosbag2_storage_mcap").touch()
    assert why_not() == ""
    assert "in step" in why_not(rate=0)
    assert "not the folder" in why_not(drive / "drive.mcap")
    monkeypatch.setenv("ROS_DISTRO", "humble")
    assert "Humble" in why_not()


def played_messages(path, in_step, detector="/detector"):
    with Bag(path) as bag:
        cameras = {camera: camera for camera in find_cameras(bag)}
        played = playback_messages(bag, cameras, geometry_topics(bag, cameras, detector), in_step)
        return [(message.source.topic, message.time_ns) for message in played]


def transforms(*children, store=bags.ROS2):
    def new(name, *fields):
        return store.types[name](*fields)

    header = bags.image_message("/base_link", toy.picture(), 0, store).header
    shift, turn = new("geometry_msgs/msg/Vector3", 1, 2, 3), new("geometry_msgs/msg/Quaternion", 0, 0, 0, 1)
    move = new("geometry_msgs/msg/Transform", shift, turn)
    return new(
        "tf2_msgs/msg/TFMessage", [new("geometry_msgs/msg/TransformStamped", header, each, move) for each in children]
    )


@pytest.fixture
def robot_bag(tmp_path):
    """Static transforms from two publishers, an hour before the frames, and an earlier detector's results."""
    header = bags.image_message("/lidar", toy.picture(), 0).header
    cloud = bags.ROS2.types["sensor_msgs/msg/PointCloud2"](header, 1, 0, [], False, 12, 0, np.zeros(0, np.uint8), True)
    early = [("/robot/tf_static", transforms("camera")), ("/robot/tf_static", transforms("lidar")), ("/points", cloud)]
    late = [("/robot/tf", transforms("wheel")), ("/points", cloud), ("/old/obstacles", cloud), ("/old/objects", header)]
    entries = [(topic, bags.EPOCH_NS - 3600 * SECOND, message) for topic, message in early]
    entries += [(topic, bags.EPOCH_NS, message) for topic, message in late]
    return bags.write_bag(tmp_path / "robot", [*entries, *bags.toy_drive(range(2), [bags.FRONT])])


@pytest.mark.parametrize("in_step", [False, True])
def test_old_static_transforms_come_first_and_old_results_never(robot_bag, in_step):
    played = played_messages(robot_bag, in_step, "/robot/detector")
    assert [topic for topic, _ in played] == ["/tf_static", "/tf_static", "/tf", "/points", bags.FRONT, bags.FRONT]
    assert played[4][1] - played[0][1] == SECOND


def test_every_message_of_the_drive_is_played_and_in_step_no_frame_comes_before_its_geometry(drive):
    recorded = [(topic, time) for topic, entries in bags.decode_with_mcap(drive / "bag").items() for time, _ in entries]
    paced = played_messages(drive / "bag", in_step=False)
    assert sorted(paced) == sorted(recorded) and paced == sorted(paced, key=lambda message: message[1])
    newest, frames = {}, []
    for topic, time in played_messages(drive / "bag", in_step=True):
        newest[topic] = time
        if topic.endswith("image_raw"):
            frames.append((topic, time))
            depth = topic.replace("color/image_raw", "depth/image_rect_raw")
            assert time > START_NS + 5.9 * SECOND or min(newest["/tf"], newest[depth]) > time
    assert frames == [message for message in paced if message[0].endswith("image_raw")]


def test_a_parameter_file_names_the_cameras_only_if_it_has_settings_for_single_ones(drive, tmp_path):
    def names(*flags):
        with play(drive / "bag", "--plan", *flags) as plan:
            assert plan.wait() == 0
        return list(json.loads(plan.log))

    own, plain = drive / "params.yaml", tmp_path / "plain.yaml"
    plain.write_text(own.read_text().partition("    camera.")[0])
    assert names(f"--params-file={own}") == ["left", "right"]
    assert names(f"--params-file={plain}") == ["left/color", "right/color"]


@pytest.mark.ros
def test_a_late_subscriber_gets_all_static_transforms_and_no_objects_at_all_is_an_error(robot_bag, toy_model):
    from tf2_msgs.msg import TFMessage

    node = NodeProcess(model=toy_model, backend="cpu", cameras=bags.FRONT, locate="ground")
    with node, Probe() as probe, play(robot_bag, "--rate=0") as player:
        moving = probe.listen(TFMessage, "/robot/tf")
        wait_for(lambda: moving, "the transform that follows the static ones")
        static = probe.listen(TFMessage, "/robot/tf_static", latched=True)
        wait_for(lambda: static, "the latched message")
        assert player.wait() == 2
    assert [each.child_frame_id for each in static[0].transforms] == ["camera", "lidar"]
    assert "gave no objects for any frame" in player.log


@pytest.mark.ros
def test_in_step_each_frame_gives_objects_and_all_are_recorded(tmp_path):
    write_drive(tmp_path, seconds=1.5)
    parameters = tmp_path / "params.yaml"
    flags = ("--rate=0", f"--params-file={parameters}", f"--record={tmp_path / 'live'}")
    with NodeProcess("--params-file", parameters, backend="cpu"), play(tmp_path / "bag", *flags) as player:
        assert player.wait() == 0
    topics = bags.decode_with_mcap(tmp_path / "live")
    frames = len(topics["/detector/left/detections"]) + len(topics["/detector/right/detections"])
    counts = [len(topics[f"/detector/{name}"]) for name in ("objects", "object_states", "obstacles", "markers")]
    assert counts == [frames - 1] * 4 == [40] * 4  # at the first frame, the other camera has not looked yet
    last = topics["/detector/objects"][-1][1]
    found = [[getattr(each.bbox.center.position, axis) for axis in "xyz"] for each in last.detections]
    people = truth(last.header.stamp.sec * SECOND + last.header.stamp.nanosec)
    assert np.allclose(sorted(found), sorted(position.tolist() for position, _ in people.values()), atol=0.3)
