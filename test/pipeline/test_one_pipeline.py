"""A new step and a new output need one place each, and show up in the node, in `replay` and in `detect`."""

import json

import pytest

from support import bags, extra_output, toy
from support.cli import tkdnn
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, wait_for
from tkdnn_ros.pipeline.outputs import OUTPUTS
from tkdnn_ros.pipeline.steps import STEPS

PICTURE = toy.picture(("red", 0, 0), ("green", 3, 3), ("blue", 7, 7))


@pytest.fixture
def drive(tmp_path):
    STEPS.append(extra_output.without_green)
    OUTPUTS.append(extra_output.NAMES)
    stamp_ns = bags.EPOCH_NS + 123
    yield bags.write_bag(
        tmp_path / "drive", [(bags.FRONT, stamp_ns, bags.image_message(bags.FRONT, PICTURE, stamp_ns))]
    )
    STEPS.pop()
    OUTPUTS.pop()


def test_in_detect_with_the_frames_camera_and_stamp(toy_model, drive):
    line = json.loads(tkdnn("detect", toy_model, drive, "--backend=cpu", "--json").stdout)
    assert (line["names"], len(line["detections"])) == ("blue red", 2)
    assert (line["camera"], line["stamp_ns"], line["stamp"]) == ("front", bags.EPOCH_NS + 123, pytest.approx(1.7e9))


def test_in_replay(toy_model, drive, tmp_path):
    tkdnn("replay", toy_model, drive, "-o", tmp_path / "out", "--backend=cpu")
    assert [each.data for _, each in bags.decode_with_mcap(tmp_path / "out")["/detector/front/names"]] == ["blue red"]


@pytest.mark.ros
def test_in_the_node(toy_model):
    from std_msgs.msg import String

    entry = {"entry": ("-m", "support.extra_output"), "environment": {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY}/test"}}
    with Probe() as probe, NodeProcess(model=toy_model, backend="cpu", cameras=bags.FRONT, **entry):
        names, front = probe.listen(String, "/detector/front/names"), probe.camera(bags.FRONT, "/detector/front")
        assert len(front.detect(PICTURE).detections) == 2
        with front.streaming(PICTURE):
            wait_for(lambda: "blue red" in [each.data for each in names])
