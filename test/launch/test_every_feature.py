"""One launch with tracks, depth, tiles, a turn, a crop, a mask, class thresholds, JPEG and a reload."""

import cv2
import numpy as np
import pytest
import yaml

from support import bags
from support.cli import tkdnn
from support.drive import changed_bag, worst_errors
from support.launching import Launch, install, needs_launch
from support.ros import Probe, wait_for

pytestmark = [pytest.mark.ros, needs_launch]

LEFT, RIGHT = "/left/color/image_raw", "/right/color/image_raw"


def with_red_bumpers(topic, message):
    """Red is a person to the drive's model, so the figures are lost unless the crop hides it. The left one is JPEG."""
    if topic in (LEFT, RIGHT):
        picture = message.data.reshape(message.height, message.width, 3)
        picture = np.array(picture[:, :, :: -1 if message.encoding == "rgb8" else 1])
        picture[224:] = (0, 0, 255)
        topic += "/compressed" * (topic == LEFT)
        changed = bags.image_message(topic, picture, 0, suffix=".jpg")
        changed.header = message.header
        return topic, changed
    return None


def test_it_finds_the_true_objects_and_agrees_with_replay(drive, tmp_path):
    from std_srvs.srv import Trigger
    from vision_msgs.msg import Detection2DArray

    bag = changed_bag(drive / "bag", tmp_path / "bag", with_red_bumpers, seconds=7)
    mask = np.zeros((240, 424), np.uint8)
    mask[:, 200:] = 255
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    robot = yaml.safe_load((drive / "params.yaml").read_text())
    robot["/**"]["ros__parameters"] |= {
        "backend": "cpu",
        "cameras": [f"{LEFT}/compressed", RIGHT],
        "track": True,
        "crop": "0,0,424,220",
        "threshold": 0.95,  # which no figure reaches
        "class_thresholds": "person=0.3",
        "camera.left.rotate": 180,
        "camera.right.tiles": "2x1",
        "camera.right.ignore": str(tmp_path / "mask.png"),
    }
    (tmp_path / "robot.yaml").write_text(yaml.safe_dump(robot))
    files = {"bag": bag, "params_file": tmp_path / "robot.yaml", "record": tmp_path / "live"}
    package = install(tmp_path / "install", player="tkdnn_ros.playback.player")
    with Probe() as probe:
        heard = probe.listen(Detection2DArray, "/detector/left/detections")
        with Launch(package, "replay.launch.py", rate=0, **files) as launch:
            wait_for(lambda: heard, "the first boxes")
            assert probe.call(Trigger, "/detector/reload").success
            before_the_swap = len(heard)
            assert launch.wait() == 0
    assert "no effect" not in launch.log and "Did you mean" not in launch.log

    live = {topic: [each for _, each in messages] for topic, messages in bags.decode_with_mcap(files["record"]).items()}
    assert before_the_swap < len(live["/detector/left/detections"]) == 90
    assert len(live["/detector/right/detections"]) == 72
    assert len(live["/detector/objects"]) == 90 + 72 - 1, "the first frame comes before the other camera has looked"
    assert not live["/detector/right/detections"][0].detections, "the walker starts under the mask"
    assert (worst_errors(live["/detector/object_states"]) < 0.3).all()

    offline = ("--params-file", files["params_file"], "--as-node", "-o", tmp_path / "offline")
    assert tkdnn("replay", drive / "model.yaml", bag, *offline).returncode == 0
    # A busy node may place two cameras' frames in the other order, and one list then has another stamp.
    limits = ("--max-moved=0", "--max-rescored=0", "--max-id-changes=0", "--max-missing-frames=0.1")
    result = tkdnn("compare", tmp_path / "offline", files["record"], *limits)
    assert result.returncode == 0, result.stdout
