import os
import re
import signal
import subprocess

import pytest

from support import toy
from support.launching import ROS2, Launch, install, needs_launch
from support.ros import Probe, squares_of, wait_for
from tkdnn_ros.options import PARAMETERS

pytestmark = [pytest.mark.ros, needs_launch]

PICTURE = toy.picture(("red", 1, 2), ("green", 4, 4), ("blue", 6, 0))


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


@pytest.fixture
def probe():
    with Probe() as probe:
        yield probe


def parameters(probe, node, *names):
    wait_for(lambda: probe.state(node) == "active", "the node to activate")
    return {name: probe.get_parameter(name, node) for name in names}


def test_two_cameras_with_values_as_people_type_them(package, probe, toy_model):
    typed = {"precision": "FP32", "nms_iou": "1", "input_size": "64x64", "classes": "red, blue", "camera_names": "y,n"}
    typed["task"] = "Detect"
    cameras = "/front/image_raw, /rear/image_raw"
    with Launch(package, model=toy_model, backend="cpu", cameras=cameras, treshold=0.5, **typed) as launch:
        front, rear = probe.camera("/front/image_raw", "/detector/y"), probe.camera("/rear/image_raw", "/detector/n")
        assert squares_of(front.detect(PICTURE)) == [("blue", 6, 0), ("red", 1, 2)]
        assert squares_of(rear.detect(toy.picture(("red", 7, 7)))) == [("red", 7, 7)]
        assert parameters(probe, "/detector", *typed, "max_batch") == {
            "precision": "fp32",
            "nms_iou": 1.0,
            "input_size": "64x64",
            "classes": ["red", "blue"],
            "camera_names": ["y", "n"],
            "task": "detect",
            "max_batch": 2,
        }
        assert launch.stop()[0] == 0
    assert "no argument 'treshold'. Did you mean 'threshold'?" in launch.log
    assert "process has finished cleanly" in launch.log and "Traceback" not in launch.log


def test_an_argument_beats_the_parameter_file_which_beats_the_model_file(package, probe, toy_model, tmp_path):
    (tmp_path / "model.yaml").write_text(
        f"version: 1\nfamily: darknet\nfiles: {{cfg: {toy_model}}}\nlabels: [red, green, blue]\n"
        "defaults: {threshold: 0.11, nms_iou: 0.11, max_detections: 11}\n"
    )
    # rcl would let the later sections of such a file beat what launch_ros passes on.
    (tmp_path / "robot.yaml").write_text(
        "/**:\n  ros__parameters: {threshold: 0.22, backend: cpu, classes: [red]}\n"
        "/robot/eyes:\n  ros__parameters: {threshold: 0.22, nms_iou: 0.22}\n"
        "/**/eyes:\n  ros__parameters: {threshold: 0.22}\n"
    )
    files = {"model": tmp_path / "model.yaml", "params_file": tmp_path / "robot.yaml"}
    with Launch(package, name="eyes", namespace="robot", threshold=0.33, classes="none", use_sim_time=True, **files):
        found = parameters(probe, "/robot/eyes", "threshold", "nms_iou", "max_detections", "use_sim_time")
        assert found == {"threshold": 0.33, "nms_iou": 0.22, "max_detections": 11, "use_sim_time": True}
        assert len(probe.camera("/robot/image_raw", "/robot/eyes/image_raw").detect(PICTURE).detections) == 3


def test_a_robots_own_launch_file_starts_two_detectors_in_its_namespace(package, probe, toy_model, tmp_path):
    pytest.importorskip("launch_xml")
    groups = "".join(
        f"""<group>
          <push-ros-namespace namespace="robot"/>
          <include file="$(find-pkg-share tkdnn_ros)/launch/detect.launch.py">
            <arg name="model" value="{toy_model}"/> <arg name="backend" value="cpu"/> <arg name="name" value="{name}"/>
            {extra}
          </include>
        </group>"""
        for name, extra in {"picky": '<arg name="classes" value="green"/>', "all": ""}.items()
    )
    (tmp_path / "robot.launch.xml").write_text(f"<launch>{groups}</launch>")
    with Launch(package, tmp_path / "robot.launch.xml"):
        assert squares_of(probe.camera("/robot/image_raw", "/robot/picky/image_raw").detect(PICTURE)) == [
            ("green", 4, 4)
        ]
        assert len(probe.camera("/robot/image_raw", "/robot/all/image_raw").detect(PICTURE).detections) == 3


def test_respawn_brings_a_killed_node_back(package, probe, toy_model):
    with Launch(package, model=toy_model, backend="cpu", classes="red", respawn="True") as launch:
        camera = probe.camera("/image_raw", "/detector/image_raw").connect()
        os.kill(int(re.search(r"process started with pid \[(\d+)\]", launch.log)[1]), signal.SIGKILL)
        wait_for(lambda: launch.log.count("process started with pid") == 2, "a second start")
        assert squares_of(camera.connect().detect(PICTURE)) == [("red", 1, 2)]


@pytest.mark.parametrize(("level", "logs_info"), [("info", True), ("WARN", False)])
def test_log_level(package, probe, toy_model, level, logs_info):
    with Launch(package, model=toy_model, backend="cpu", namespace="/logs", log_level=level) as launch:
        probe.camera("/logs/image_raw", "/logs/detector/image_raw").connect()
    assert bool(re.search(r"\[INFO\] .*\[logs\.detector\]", launch.log)) == logs_info


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp8"}, "precision cannot be 'fp8': give fp32 or fp16 or int8."),
        ({"params_file": "/no/such.yaml"}, "/no/such.yaml: cannot read the parameter file"),
        ({"log_level": "loud"}, "log_level cannot be 'loud'"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_starts(package, arguments, message):
    with Launch(package, **arguments) as launch:
        assert launch.wait() != 0
    assert message in launch.log
    assert "process started" not in launch.log and "Traceback" not in launch.log


def test_show_args_explains_every_argument(package):
    pytest.importorskip("ros2launch")
    command = [*ROS2, "launch", "tkdnn_ros", "detect.launch.py", "--show-args"]
    shown = subprocess.run(command, env={**os.environ, **package}, capture_output=True, text=True, check=True).stdout
    for name, option in PARAMETERS.items():
        assert f"'{name}':\n        {option.help}" in shown
    for name in ("name", "namespace", "params_file", "respawn", "log_level", "use_sim_time"):
        assert f"'{name}':" in shown
    assert "no description given" not in shown
