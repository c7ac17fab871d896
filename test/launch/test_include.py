"""The manual's launch forms, parameter file and commands, run as they stand."""

import time

import numpy as np
import pytest

from support import bags, manual, toy
from support.cli import tkdnn
from support.data import REPOSITORY
from support.launching import Launch, install, needs_launch
from support.ros import Probe, squares_of, wait_for

pytestmark = [pytest.mark.ros, needs_launch]

DOCS = REPOSITORY / "docs"
PICTURE = toy.picture(("red", 1, 2), ("green", 4, 4))
# Each would stop the detector, or change it, if it leaked in.
PARENTS = {"model": "robot.urdf", "params_file": "nav2.yaml", "name": "r2", "namespace": "base", "depth": "10"}
PARENTS |= {"enabled": "false", "crop": "wheat"}
AFTERWARDS = "parent: $(var model) $(var name) $(var threshold unset) $(var tkdnn.name unset)"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


def xml_parent(folder):
    """It gives sim time with `set_parameter`."""
    pytest.importorskip("launch_xml")
    [include] = manual.blocks(DOCS / "node.md", "xml")
    picky = include.replace('"eyes"/>', '"picky"/><arg name="tkdnn.classes" value="green"/>')
    (folder / "robot.launch.xml").write_text(
        f"""<launch>
          <push-ros-namespace namespace="robot"/>
          <set_parameter name="use_sim_time" value="true"/>
          <set_remap from="front/image_raw" to="/lens/image_raw"/>
          {picky}{include}
          <log message="{AFTERWARDS}"/>
        </launch>"""
    )
    return folder / "robot.launch.xml"


def python_parent(folder):
    """It gives sim time as an argument."""
    [include] = manual.blocks(DOCS / "node.md", "python")
    picky = include.replace('"eyes"', '"picky", "tkdnn.classes": "green"').replace("detector =", "picky =")
    (folder / "robot.launch.py").write_text(
        f"""from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription, LogInfo
from launch.frontend.parse_substitution import parse_substitution
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import PushRosNamespace, SetRemap
from launch_ros.substitutions import FindPackageShare
{picky}{include}
before = [DeclareLaunchArgument("use_sim_time", default_value="true"), PushRosNamespace("robot")]
before += [SetRemap("front/image_raw", "/lens/image_raw")]
def generate_launch_description():
    return LaunchDescription([*before, picky, detector, LogInfo(msg=parse_substitution("{AFTERWARDS}"))])
"""
    )
    return folder / "robot.launch.py"


@pytest.mark.parametrize("parent", [xml_parent, python_parent])
def test_two_includes_keep_the_namespace_and_sim_time_and_leak_nothing(package, toy_model, tmp_path, parent):
    file = parent(tmp_path)
    with Probe() as probe, Launch(package, file, network=toy_model, **PARENTS) as launch:
        launch.wait_for_log("parent: robot.urdf r2 unset unset")
        for name, squares in {"picky": [("green", 4, 4)], "eyes": [("green", 4, 4), ("red", 1, 2)]}.items():
            camera = probe.camera("/lens/image_raw", f"/robot/{name}/front")
            assert sorted(squares_of(camera.detect(PICTURE))) == squares
            assert probe.get_parameter("use_sim_time", f"/robot/{name}") is True
            assert probe.get_parameter("depth", f"/robot/{name}") == "none"


@pytest.mark.parametrize("prefix", ["", "tkdnn."])
def test_an_include_with_no_group_leaves_the_next_its_own_defaults(package, toy_model, tmp_path, prefix):
    pytest.importorskip("launch_xml")
    (tmp_path / "nav2.launch.xml").write_text(
        """<launch>
          <arg name="params_file" default="nav2.yaml"/> <arg name="autostart" default="true"/>
          <arg name="use_sim_time" default="false"/> <arg name="name" default="nav"/>
          <log message="next: $(var params_file) $(var autostart) $(var use_sim_time) $(var name)"/>
          <log message="left: $(var tkdnn.model unset) $(var model unset) $(var precision unset) $(var nms_iou)"/>
        </launch>"""
    )
    (tmp_path / "robot.launch.xml").write_text(
        f"""<launch>
          <arg name="threshold" default="0.7"/> <arg name="nms_iou" default="parents"/>
          <include file="$(find-pkg-share tkdnn_ros)/launch/detect.launch.py">
            <arg name="{prefix}model" value="{toy_model}"/> <arg name="{prefix}backend" value="cpu"/>
            <arg name="{prefix}params_file" value="{tmp_path}/eyes.yaml"/> <arg name="{prefix}nms_iou" value="0.6"/>
          </include>
          <include file="{tmp_path}/nav2.launch.xml"/>
        </launch>"""
    )
    (tmp_path / "eyes.yaml").write_text("/**:\n  ros__parameters: {max_detections: 7}\n")
    with Launch(package, tmp_path / "robot.launch.xml") as launch:
        launch.wait_for_log("Active.")
    assert "next: nav2.yaml true false nav\n" in launch.log and "left: unset unset unset parents\n" in launch.log
    inherited = "" if prefix else " threshold:=0.7"
    given = f"model:={toy_model} backend:=cpu{inherited} nms_iou:=0.6 params_file:={tmp_path}/eyes.yaml"
    assert f"/detector takes these launch arguments: {given}\n" in launch.log


def test_a_misspelt_prefixed_argument_is_refused(package):
    with Launch(package, **{"tkdnn.modle": "yolo4"}) as launch:
        assert launch.wait() != 0
    assert "Did you mean 'model'" in launch.log and "process started" not in launch.log


def test_views_and_tracks_as_arguments(package, toy_model):
    typed = {"crop": "0,0,640,480", "tiles": "2x2", "tile_overlap": 0, "class_thresholds": "green=1"}
    with Probe() as probe, Launch(package, model=toy_model, backend="cpu", locate="off", track="true", **typed):
        camera, frame = probe.camera("/image_raw", "/detector/image_raw"), np.pad(PICTURE, ((0, 300), (0, 400), (0, 0)))
        camera.connect(frame)
        found = wait_for(lambda: (boxes := camera.detect(frame)).detections[0].id and boxes, "a track")
        assert squares_of(found) == [("red", 1, 2)]
        assert [probe.get_parameter(name) for name in ("locate", "max_batch")] == ["off", 5]


def test_the_camera_pages_file_gives_the_same_boxes_in_the_node_and_in_replay(package, toy_model, tmp_path):
    text = manual.blocks(DOCS / "cameras.md", "yaml")[0]
    robot, labels = tmp_path / "robot.yaml", tmp_path / "street.names"
    robot.write_text(text)
    labels.write_text("person\ncar\ndog\n")
    frames = {"front": PICTURE, "mast": np.zeros((2160, 3840, 3), np.uint8)}
    frames["mast"][:540] = toy.BGR["blue"]  # outside the crop
    frames["mast"][540:653, :142] = toy.BGR["red"]  # one cell of the first tile
    expected = {"front": ["car", "person"], "mast": ["person"]}

    def names(message):
        return sorted(each.results[0].hypothesis.class_id for each in message.detections)

    with Probe() as probe, Launch(package, params_file=robot, model=toy_model, labels=labels, backend="cpu") as launch:
        for name, frame in frames.items():
            camera = probe.camera(f"/{name}/image_raw", f"/detector/{name}").connect(frame)
            time.sleep(0.2)  # max_rate_hz
            assert names(camera.detect(frame)) == expected[name]
        assert probe.get_parameter("camera.front.rotate") == 180
    assert "no effect" not in launch.log

    entries = [(f"/{name}/image_raw", 1, bags.image_message(name, frame, 1)) for name, frame in frames.items()]
    flags = ("-o", tmp_path / "out", "--params-file", robot, "--as-node", "--labels", labels, "--backend=cpu")
    assert tkdnn("replay", toy_model, bags.write_bag(tmp_path / "bag", entries), *flags).returncode == 0
    topics = bags.decode_with_mcap(tmp_path / "out")
    assert {name: names(topics[f"/detector/{name}/detections"][0][1]) for name in frames} == expected
