"""The real node on the generated drive, with real messages on /tf and /tf_static."""

import numpy as np
import pytest

from support import bags
from support.cli import tkdnn
from support.drive import Robot, stamp_of, states_of, worst_errors
from support.ros import NodeProcess, Probe, wait_for
from tkdnn_ros.tools.drive import START_NS

pytestmark = pytest.mark.ros


@pytest.fixture(params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def robot(drive, request, gpu_options):
    with Probe() as probe:
        made = Robot(probe, drive)  # before the node, which must get the static transforms all the same
        options = {**gpu_options, "backend": request.param, "batch_timeout_ms": 0}
        with NodeProcess("--params-file", drive / "params.yaml", **options) as node:
            node.wait_for_log("Active.", 300)
            made.connect()
            made.probe = probe
            yield made
            assert node.stop()[0] == 0 and "Traceback" not in node.log


def test_it_finds_both_people_as_replay_does(robot, drive, tmp_path):
    robot.play(0, 7)
    flags = ("--params-file", drive / "params.yaml", "--backend=cpu", "-o", tmp_path / "out")
    tkdnn("replay", drive / "model.yaml", drive / "bag", *flags)
    offline = [each for _, each in bags.decode_with_mcap(tmp_path / "out")["/detector/object_states"]]
    wait_for(lambda: stamp_of(robot.states[-1]) == stamp_of(offline[-1]), "the last frame's objects")
    assert (worst_errors(robot.states) < (0.3, 0.25)).all()
    live, replayed = states_of(robot.states[-1]), states_of(offline[-1])
    assert live["id"].tolist() == replayed["id"].tolist()
    assert all(np.allclose(live[name], replayed[name], atol=0.03) for name in ("position", "velocity", "size"))


def test_without_geometry_the_boxes_go_on_and_the_cause_is_named_until_it_is_back(robot):
    def expect(cause, words):
        status = robot.probe.diagnostic("/detector: camera left", lambda status: status["cause"] == cause, since=since)
        assert words in status["message"]

    depth = ["/left/depth/image_rect_raw", "/right/depth/image_rect_raw"]
    since = len(robot.probe.diagnostics)
    robot.play(0, 0.5, without=["/left/color/camera_info", "/right/color/camera_info"])
    expect("no_camera_info", "/left/color/camera_info")
    robot.play(0.5, 1, without=depth)
    expect("out_of_step", "/left/depth/image_rect_raw")
    assert robot.boxes["left"][-1].detections[0].id and all(stamp_of(each) < START_NS + 0.7e9 for each in robot.states)
    robot.play(1, 2)
    wait_for(lambda: robot.states and stamp_of(robot.states[-1]) > START_NS + 1.8e9, "objects again")
    first_ids = set(states_of(robot.states[-1])["id"])
    robot.play(0, 0.9)  # the bag loops
    wait_for(lambda: START_NS + 0.7e9 < stamp_of(robot.states[-1]) < START_NS + 1e9, "objects after the jump")
    again = set(states_of(robot.states[-1])["id"])
    assert len(first_ids) == len(again) == 2 and not first_ids & again
