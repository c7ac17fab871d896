"""The example planner and the shipped rviz and DDS settings, against a real detector."""

import os
import sys
from pathlib import Path

import pytest
import yaml

from support import toy
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, Process, squares_of, wait_for

pytestmark = pytest.mark.ros

EMPTY_SCENE = toy.picture(*(("red", column, 0) for column in range(8))) // 4


@pytest.fixture
def probe():
    with Probe() as probe:
        yield probe


def test_the_planner_stops_for_a_near_person_for_silence_and_for_a_black_picture(probe, toy_model, tmp_path):
    from std_msgs.msg import Bool

    (tmp_path / "street.names").write_text("person\ncar\ndog\n")
    # The toy model's boxes are 1/64 of a frame, so a larger frame stands in for a nearer object.
    near, far = {"width": 640, "height": 480}, {"width": 320, "height": 240}
    arguments = ["-r", "detections:=/detector/image_raw/detections", "-p", "width:=200", "-p", "height:=150"]
    with (
        NodeProcess(model=toy_model, backend="cpu", labels=tmp_path / "street.names", frozen_s=0, late_ms=0),
        Process([sys.executable, REPOSITORY / "examples" / "planner.py", "--ros-args", *arguments]) as planner,
    ):
        stops = probe.listen(Bool, "/stop")
        camera = probe.camera("/image_raw", "/detector/image_raw")

        def settles_on(stop, picture=None):
            since = len(stops)

            def has_settled():
                if picture is not None:
                    camera.detect(picture)
                return [message.data for message in stops[since:][-6:]] == [stop] * 6

            wait_for(has_settled, f"stop to be {stop}")

        settles_on(True)
        settles_on(False, toy.picture(("red", 3, 3), **far))
        settles_on(True, toy.picture(("red", 3, 3), **near))
        settles_on(False, toy.picture(("green", 3, 3), **near))
        settles_on(True)
        settles_on(False, EMPTY_SCENE)
        settles_on(True, toy.picture())
        assert not camera.detect(EMPTY_SCENE).detections
        settles_on(False, EMPTY_SCENE)
        assert planner.stop()[0] == 0
    assert "stop: the image is dark" in planner.log


def test_the_rviz_config_shows_a_topic_that_a_default_detector_publishes(probe, toy_model):
    from sensor_msgs.msg import Image

    config = yaml.safe_load((REPOSITORY / "config" / "detector.rviz").read_text())
    (display,) = (each for each in config["Visualization Manager"]["Displays"] if each["Class"].endswith("/Image"))
    with NodeProcess(model=toy_model, backend="cpu"):
        shown = probe.listen(Image, display["Topic"]["Value"])
        camera = probe.camera("/image_raw", "/detector/image_raw")
        wait_for(lambda: camera.detect(toy.picture(("red", 1, 1))) and shown, "an annotated picture")
    assert (shown[-1].width, shown[-1].height) == (320, 240)


def test_fast_dds_takes_the_profile_for_large_images(probe, toy_model):
    import rclpy

    if "fastrtps" not in rclpy.get_rmw_implementation_identifier() or os.environ.get("ROS_DISTRO") == "humble":
        pytest.skip("needs Fast DDS, and a ROS that keeps a profile's own transports on loopback")
    profile = {"FASTRTPS_DEFAULT_PROFILES_FILE": str(REPOSITORY / "config" / "fastdds_large_images.xml")}
    with NodeProcess(model=toy_model, backend="cpu", environment=profile) as node:
        found = probe.camera("/image_raw", "/detector/image_raw").detect(
            toy.picture(("red", 1, 2), width=1920, height=1080)
        )
        maps = Path(f"/proc/{node.popen.pid}/maps").read_text().splitlines()
        segments = [Path(line.split()[-1]) for line in maps if "/dev/shm/fast" in line]
        assert max(segment.stat().st_size for segment in segments if segment.exists()) >= 128 << 20
    assert squares_of(found, 1920, 1080) == [("red", 1, 2)]
    assert "XMLPARSER" not in node.log
