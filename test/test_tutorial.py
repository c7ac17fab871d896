"""docs/tutorial.md, run as it stands. test/cli/test_demo.py runs its demo, which needs a download, on a toy model."""

import importlib.util
import sys
from pathlib import Path

import cv2
import pytest
import yaml

from support import bags, manual
from support.cli import tkdnn
from support.data import REPOSITORY
from support.launching import ROS2, install
from support.ros import Probe, Process, wait_for
from support.toy_onnx import scene, write_export

PAGE = REPOSITORY / "docs" / "tutorial.md"
DRIVE, EXPORT, MODEL_FILE, VIDEO, BASELINE, CROPPED, COMPARE = (words[1:] for words in manual.commands(PAGE, "tkdnn"))
DETECTOR, ECHO, CAMERA, REPLAY = (words[1:] for words in manual.commands(PAGE, "ros2"))
MESSAGE, MINE = manual.blocks(PAGE, "yaml")
BOXES, VERDICT = manual.blocks(PAGE, "text")

needs_ros2 = pytest.mark.skipif(not importlib.util.find_spec("ros2launch"), reason="needs `ros2`: source ROS 2")


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tutorial"))
        assert tkdnn(*DRIVE).returncode == 0
        yield


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"), player="tkdnn_ros.playback.player")


def run(*words):
    result = tkdnn(*words, "--backend=cpu")
    assert result.returncode == 0, result.stderr
    return result.stdout


def part_of(real, shown):
    """The fields of a message that the page shows, rounded as they are there."""
    if isinstance(shown, dict):
        fields = real if isinstance(real, dict) else {name: getattr(real, name) for name in shown}
        return {name: part_of(fields[name], value) for name, value in shown.items()}
    if isinstance(shown, list):
        return [part_of(*pair) for pair in zip(real, shown, strict=True)]
    return round(real, 2) if isinstance(real, float) else real


@pytest.mark.ros
@needs_ros2
def test_a_camera_gives_the_message_that_is_shown(package):
    topic = ECHO[-2]
    with Probe() as probe, Process([*ROS2, *DETECTOR, "backend:=cpu"], package) as detector:
        detector.wait_for_log("Active.")
        with Process([*ROS2, *ECHO, "--no-daemon"], package) as echo:
            wait_for(lambda: probe.node.count_subscribers(topic), "echo to subscribe")
            with Process([*ROS2, *CAMERA], package) as camera:
                assert echo.wait() == camera.wait() == 0
    shown = yaml.safe_load(MESSAGE)
    assert part_of(next(yaml.safe_load_all(echo.log)), shown) == shown


def test_an_export_and_a_model_file_give_their_boxes():
    write_export(Path(), "yolov8").rename("best.onnx")
    cv2.imwrite("street.jpg", scene("yolov8", ("green", 2, 1))[0])
    assert "green" in run(*EXPORT) and Path("boxes/street.jpg").exists()
    Path("mine.yaml").write_text(MINE)
    assert run(*MODEL_FILE).startswith(BOXES)


@pytest.mark.ros
@needs_ros2
def test_rviz_would_get_the_markers_and_obstacles_that_it_subscribes_to(package):
    from sensor_msgs.msg import PointCloud2
    from visualization_msgs.msg import MarkerArray

    [[_, _, path]] = manual.commands(PAGE, "rviz2")
    shell = f'ros2() {{ "{sys.executable}" -c "{ROS2[-1]}" "$@"; }}; cat "{path}"'
    with Process(["bash", "-c", shell], package) as reader:
        assert reader.wait() == 0
    view = yaml.safe_load(reader.log)["Visualization Manager"]
    topics = {each["Class"].partition("/")[2]: each["Topic"]["Value"] for each in view["Displays"] if "Topic" in each}
    with Probe() as probe:
        heard = probe.listen(MarkerArray, topics["MarkerArray"])
        clouds = probe.listen(PointCloud2, topics["PointCloud2"])
        with Process([*ROS2, *REPLAY, "backend:=cpu"], package) as launch:
            assert launch.wait() == 0
    boxes = [marker for marker in heard[-1].markers if marker.type == marker.CUBE]
    assert [box.header.frame_id for box in boxes] == [view["Global Options"]["Fixed Frame"]] * 2
    assert clouds[-1].header.frame_id == boxes[0].header.frame_id and clouds[-1].width > 0


def test_replay_gives_objects_and_a_video():
    run(*VIDEO, "--duration=1")
    assert len(bags.decode_with_mcap(Path("objects"))["/detector/objects"][-1][1].detections) == 2
    assert cv2.VideoCapture("walk.mp4").read()[0]


def test_the_crop_is_a_regression_and_the_baseline_has_the_message_that_is_shown():
    run(*BASELINE), run(*CROPPED)
    result = tkdnn(*COMPARE)
    assert result.returncode == 1 and result.stdout.endswith(VERDICT)
    assert "REGRESSION" in Path("report.html").read_text().upper()
    shown = yaml.safe_load(MESSAGE)
    assert part_of(bags.decode_with_mcap(Path("baseline"))[ECHO[-2]][0][1], shown) == shown
