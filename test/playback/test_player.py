import os
import sys

import pytest

from support import bags, toy
from support.ros import NodeProcess, Process
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.playback.player import why_not_ros2_bag
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.verdict import failures
from tkdnn_ros.tools.replay import Job, replay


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
