"""The real node opens a file, a pipeline and an RTSP camera, beside a topic and a camera that is not plugged in."""

import json
import re
import time
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from support import bags, toy, video
from support.cameras import CALIBRATION, PASSWORD, USER, RtspCamera, needs_gstreamer, needs_rtsp
from support.cli import tkdnn
from support.ros import NodeProcess, Probe, squares_of, wait_for
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.geometry import read_header

pytestmark = [pytest.mark.ros, needs_gstreamer]

ERROR = 2
TOPICS = {
    "file": "/file/image_raw",
    "jpeg": "/jpeg/image_raw/compressed",
    "net": "/net/image_raw",
    "usb": "/usb/image_raw",
    "topic": "/topic/image_raw",
}
BLUE_AT_THE_LEFT = "videotestsrc is-live=true pattern=blue ! video/x-raw,width=40,height=240 ! videobox right=-280"


@pytest.fixture
def robot(toy_model, tmp_path):
    (tmp_path / "net.yaml").write_text(CALIBRATION)
    with RtspCamera(tmp_path, toy.picture(("green", 3, 6))) as server, Probe() as probe:
        parameters = {
            "model": str(toy_model),
            "backend": "cpu",
            "cameras": list(TOPICS.values()),
            "frozen_s": 0.0,
            "target_frame": "base_link",
            "camera.file.source": f"file://{video.write_video(tmp_path / 'clip.avi', 8)}",
            "camera.jpeg.source": f"gst:{BLUE_AT_THE_LEFT} ! jpegenc",
            "camera.jpeg.source_rate_hz": 10,
            "camera.jpeg.crop": "0,0,320,120",
            "camera.net.source": f"rtsp://{USER}:{PASSWORD}@{server.place}",
            "camera.net.camera_info_url": f"file://{tmp_path}/net.yaml",
            "camera.net.frame_id": "eye",
            "camera.net.locate": "ground",
            "camera.net.max_rate_hz": 10.0,
            "camera.usb.source": f"v4l2://{tmp_path}/${{DEVICE}}",
        }
        params_file = tmp_path / "robot.yaml"
        params_file.write_text(yaml.safe_dump({"/**": {"ros__parameters": parameters}}))
        from rcl_interfaces.msg import Log, ParameterEvent

        said = [probe.listen(ParameterEvent, "/parameter_events"), probe.listen(Log, "/rosout"), probe.diagnostics]
        with NodeProcess("--params-file", params_file, environment={"DEVICE": "hunter2"}) as node:
            node.wait_for_log("Active.", 300)
            yield SimpleNamespace(server=server, probe=probe, node=node, params_file=params_file, folder=tmp_path)
            assert node.stop()[0] == 0 and not re.search("Traceback|CRITICAL", node.log)
            assert all(said) and "hunter2" not in f"{node.log} {said}"


def status(robot, camera, condition):
    return robot.probe.diagnostic(f"/detector: camera {camera}", condition)


def fresh(messages):
    count = len(messages)
    return wait_for(lambda: messages[count:], "a new message")[-1]


def mount(probe):
    """The camera `eye` looks ahead from 1 m above the ground."""
    from geometry_msgs.msg import Quaternion, TransformStamped
    from rclpy.qos import DurabilityPolicy, QoSProfile
    from tf2_msgs.msg import TFMessage

    pose = TransformStamped(child_frame_id="eye")
    pose.header.frame_id = "base_link"
    pose.transform.translation.z = 1.0
    pose.transform.rotation = Quaternion(x=-0.5, y=0.5, z=-0.5, w=0.5)
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    probe.publisher(TFMessage, "/tf_static", latched).publish(TFMessage(transforms=[pose]))


@needs_rtsp
def test_opened_cameras(robot, toy_model):
    """One node serves all the checks, since it takes seconds to start."""
    from vision_msgs.msg import Detection2DArray, Detection3DArray

    probe = robot.probe
    mount(probe)
    robot.boxes = {name: probe.listen(Detection2DArray, f"/detector/{name}/detections") for name in TOPICS}
    robot.objects = probe.listen(Detection3DArray, "/detector/objects")
    check_each_camera(robot)
    check_source_cannot_be_set(robot)
    check_a_dead_server(robot)
    check_pause_and_lifecycle(robot)
    check_a_recording(robot, toy_model)


def check_each_camera(robot):
    topic = robot.probe.camera(TOPICS["topic"], "/detector/topic")
    assert squares_of(topic.detect(toy.picture(("red", 4, 4)))) == [("red", 4, 4)]
    assert squares_of(fresh(robot.boxes["net"])) == [("green", 3, 6)]
    boxes = fresh(robot.boxes["file"])
    assert boxes.header.frame_id == "file_optical_frame" and abs(boxes.header.stamp.sec - time.time()) < 30
    assert max(each.bbox.center.position.y for each in fresh(robot.boxes["jpeg"]).detections) < 120  # its crop
    assert status(robot, "file", lambda each: int(each["received"]) > 8)["reconnects"] == "0"  # it begins again
    assert status(robot, "net", lambda each: int(each["dropped_rate"]) > 0)["source"].startswith("rtsp://viewer:***@")
    unplugged = status(robot, "usb", lambda each: each["level"] == ERROR)
    assert unplugged["cause"] == "no_device" and "Plug the camera in" in unplugged["message"]

    (found,) = wait_for(lambda: robot.objects and robot.objects[-1].detections, "an object")
    near_side = found.bbox.center.position.x - max(found.bbox.size.x, found.bbox.size.y) / 2
    assert near_side == pytest.approx(301.5 / (210 - 119.75), abs=0.3)
    assert robot.probe.node.count_subscribers("/net/camera_info") == 0


def check_source_cannot_be_set(robot):
    from rcl_interfaces.srv import SetParametersAtomically
    from rclpy.parameter import Parameter

    probe = robot.probe
    writer = f"gst:videotestsrc ! tee name=t ! filesink location={robot.folder}/written t. ! queue password=hunter2"
    for name in ("source", "camera.net.source", "camera.topic.source", "camera.new.source"):
        result = probe.set_parameter(name, writer)
        assert not result.successful and "only at start-up" in result.reason and "hunter2" not in result.reason
        both = [Parameter(each, value=value).to_parameter_msg() for each, value in (("threshold", 0.4), (name, writer))]
        assert not probe.call(
            SetParametersAtomically, "/detector/set_parameters_atomically", parameters=both
        ).result.successful
    assert not probe.set_parameter("cameras", writer).successful
    assert not probe.set_parameter("camera.net.source", None).successful
    assert not probe.set_parameter("camera.net.source", "none").successful
    shown = probe.get_parameter("camera.net.source")
    assert shown == f"rtsp://viewer:***@{robot.server.place}"
    assert probe.set_parameter("camera.net.source", shown).successful  # as `ros2 param load` does with a dump


def check_a_dead_server(robot):
    robot.server.kill()
    dead = status(robot, "net", lambda each: each["level"] == ERROR)
    assert robot.server.place in dead["message"] and "can be reached" in dead["message"]
    robot.probe.diagnostic("/detector: objects", lambda each: each["missing"] == "net")
    published = len(robot.objects)
    fresh(robot.boxes["file"])
    fresh(robot.boxes["jpeg"])
    assert len(robot.objects) == published
    robot.server.start()
    fresh(robot.objects)
    status(robot, "net", lambda each: each["level"] != ERROR and int(each["reconnects"]) >= 1)


def check_pause_and_lifecycle(robot):
    from std_srvs.srv import Trigger

    probe = robot.probe
    assert probe.set_parameter("camera.jpeg.enabled", False).successful
    received = status(robot, "jpeg", lambda each: "paused" in each["message"])["received"]
    assert status(robot, "jpeg", lambda _: True)["received"] == received
    assert probe.set_parameter("camera.jpeg.enabled", True).successful
    fresh(robot.boxes["jpeg"])
    assert probe.call(Trigger, "/detector/reload").success
    fresh(robot.objects)
    assert probe.transition("deactivate") and probe.transition("cleanup")
    wait_for(lambda: probe.node.count_publishers(TOPICS["net"]) == 0, "the topic to go")
    assert probe.transition("configure") and probe.transition("activate")
    fresh(robot.objects)
    assert not (robot.folder / "written").exists()


def check_a_recording(robot, toy_model):
    from sensor_msgs.msg import CameraInfo, CompressedImage, Image
    from tf2_msgs.msg import TFMessage

    types = {TOPICS["file"]: Image, TOPICS["jpeg"]: CompressedImage, TOPICS["net"]: Image}
    types |= {"/net/camera_info": CameraInfo, "/tf_static": TFMessage}
    heard = {topic: robot.probe.listen(kind, topic, topic == "/tf_static", raw=True) for topic, kind in types.items()}
    wait_for(lambda: heard["/tf_static"] and all(len(heard[topic]) > 8 for topic in list(types)[:4]), "the images")
    entries = []
    for topic, kind in types.items():
        name = f"{kind.__module__.partition('.')[0]}/msg/{kind.__name__}"
        for cdr in heard[topic][:]:
            time_ns = read_header(heard["/net/camera_info"][0] if topic == "/tf_static" else cdr).stamp_ns
            entries.append((topic, time_ns, bags.ROS2.deserialize_cdr(cdr, name)))
    info = next(message for topic, _, message in entries if topic == "/net/camera_info")
    assert (info.header.frame_id, info.width, info.k[0], info.d[2], info.p[5]) == ("eye", 320, 300.5, 1e-5, 299)
    bag = bags.write_bag(robot.folder / "bag", sorted(entries, key=lambda entry: entry[1]))

    run = tkdnn("replay", toy_model, bag, "--params-file", robot.params_file, "-o", robot.folder / "out", "--json")
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["cameras"].keys() == {"file", "jpeg", "net"}
    replayed = bags.decode_with_mcap(robot.folder / "out")
    for name in ("file", "jpeg", "net"):
        live = dict(map(summary, robot.boxes[name]))
        again = dict(summary(message) for _, message in replayed[f"/detector/{name}/detections"])
        shared = live.keys() & again.keys()
        assert len(shared) >= 2
        for stamp in shared:
            np.testing.assert_allclose(again[stamp], live[stamp], rtol=1e-5)
    assert any(message.detections for _, message in replayed["/detector/objects"])
    assert not any(b"hunter2" in each.read_bytes() for each in (robot.folder / "out").iterdir())
    assert "hunter2" not in run.stdout + run.stderr


def summary(boxes):
    found = [
        (each.bbox.center.position.x, each.bbox.size_y, each.results[0].hypothesis.score) for each in boxes.detections
    ]
    return (boxes.header.stamp.sec, boxes.header.stamp.nanosec), found


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("camera_matrix", "matrix", "has no camera_matrix"),
        ("300.5, ", "", "camera_matrix has 8 numbers, not 9"),
        ("300.5", "wide", "no number"),
        ("300.5", "0", "no focal length"),
        ("image_width: 320", "image_width: -320", "no size"),
        ("plumb_bob", "wobbly", "wobbly"),
    ],
)
def test_a_bad_calibration_is_refused(tmp_path, old, new, words):
    from tkdnn_ros.node.opened_camera import read_calibration

    (tmp_path / "eye.yaml").write_text(CALIBRATION.replace(old, new))
    with pytest.raises(TkdnnError, match=f"eye.yaml: .*{words}"):
        read_calibration(str(tmp_path / "eye.yaml"), "eye")
