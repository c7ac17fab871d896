"""Parameters as people type them, at the start and while the node runs."""

from types import SimpleNamespace

import pytest

from support import toy
from support.ros import NodeProcess, Probe, squares_of, wait_for
from tkdnn_ros.options import PARAMETERS

pytestmark = pytest.mark.ros

OPTIONS = PARAMETERS
SQUARES = [("blue", 6, 1), ("green", 3, 5), ("red", 0, 7)]
PICTURE = toy.picture(*SQUARES)


@pytest.fixture(scope="module")
def rig(toy_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parameters")
    (folder / "robot.yaml").write_text(
        f"version: 1\nfamily: darknet\nfiles: {{cfg: {toy_model}, weights: {toy_model.with_suffix('.weights')}}}\n"
        "labels: [red, green, blue]\ndefaults: {threshold: 0.6, max_detections: 7}\n"
    )
    (folder / "params.yaml").write_text("/**:\n  ros__parameters:\n    classes: []\n    input_size: [64, 64]\n")
    typed = {
        "model": folder / "robot.yaml",
        "backend": "CPU",
        "precision": "FP16",
        "nms_iou": 1,
        "max_detections": "'9'",
        "cameras": "[/cam/left, ignored/image]",
        "camera_names": "left,  right",
        "engine_dir": "engines",
        "treshold": 0.1,
    }
    arguments = ("--params-file", folder / "params.yaml", "-r", "ignored/image:=/cam/right/compressed")
    with Probe() as probe, NodeProcess(*arguments, **typed) as node:
        yield SimpleNamespace(probe=probe, node=node, camera=probe.camera("/cam/left", "/detector/left").connect())


def test_given_values_beat_the_model_file_and_all_read_back_as_they_are_in_force(rig):
    expected = {
        "precision": "fp16",
        "nms_iou": 1.0,
        "max_detections": 9,
        "threshold": 0.6,
        "max_batch": 2,
        "input_size": "64x64",
        "camera_names": ["left", "right"],
    }
    assert {name: rig.probe.get_parameter(name) for name in expected} == expected


def test_a_misspelt_parameter_is_pointed_out(rig):
    assert "no parameter 'treshold', so it has no effect. Did you mean 'threshold'?" in rig.node.log


def test_a_camera_can_be_remapped_to_a_compressed_topic(rig):
    assert squares_of(rig.probe.camera("/cam/right/compressed", "/detector/right").detect(PICTURE)) == SQUARES


def test_every_parameter_has_a_description_and_its_range(rig):
    from rcl_interfaces.srv import DescribeParameters

    answer = rig.probe.call(DescribeParameters, "/detector/describe_parameters", names=list(OPTIONS))
    for option, descriptor in zip(OPTIONS.values(), answer.descriptors, strict=True):
        assert option.help in descriptor.description
        ranges = [
            (each.from_value, each.to_value) for each in (*descriptor.integer_range, *descriptor.floating_point_range)
        ]
        assert ranges == ([option.kind.limits] if option.kind.limits else [])


@pytest.mark.parametrize(
    ("name", "value", "count", "undo"),
    [
        ("threshold", 1, 0, 0.6),
        ("max_detections", 2.0, 2, 9),
        ("classes", "red,  blue", 2, ""),
        ("classes", ["green"], 1, []),
    ],
)
def test_a_live_parameter_changes_the_next_result(rig, name, value, count, undo):
    assert rig.probe.set_parameter(name, value).successful
    assert len(rig.camera.detect(PICTURE).detections) == count
    assert rig.probe.set_parameter(name, undo).successful
    assert squares_of(rig.camera.detect(PICTURE)) == SQUARES


def test_label_info_is_latched_and_follows_the_threshold(rig):
    from vision_msgs.msg import LabelInfo

    messages = rig.probe.listen(LabelInfo, "/detector/label_info", latched=True)
    first = wait_for(lambda: messages)[0]
    assert [(entry.class_id, entry.class_name) for entry in first.class_map] == list(enumerate(toy.LABELS))
    assert first.threshold == pytest.approx(0.6)
    rig.probe.set_parameter("threshold", 0.5)
    wait_for(lambda: messages[-1].threshold == 0.5)
    rig.probe.set_parameter("threshold", 0.6)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("threshold", 1.5, "out of range"),
        ("threshold", 30, "from 0 to 1"),
        ("threshold", "high", "from 0 to 1"),
        ("threshold", None, "cannot be deleted"),
        ("max_detections", 2.5, "whole number"),
        ("classes", "red, gren", "Did you mean 'green'"),
        ("precision", "fp8", "fp32 or fp16 or int8"),
        ("qos", True, "auto or reliable"),
    ],
)
def test_a_bad_value_is_refused_with_a_reason_and_the_old_one_stays(rig, name, value, reason):
    before = rig.probe.get_parameter(name)
    result = rig.probe.set_parameter(name, value)
    assert not result.successful and reason in result.reason
    assert rig.probe.get_parameter(name) == before
    assert squares_of(rig.camera.detect(PICTURE)) == SQUARES


def test_a_value_that_waits_for_configure_says_so(rig):
    assert rig.probe.set_parameter("precision", "fp32").successful
    rig.node.wait_for_log("The new precision takes effect after deactivate, cleanup and configure.")
    assert "precision" in rig.probe.diagnostic("/detector: engine", lambda status: status["level"] == 1)["message"]
    assert rig.probe.set_parameter("precision", "FP16").successful


def test_a_dump_of_all_parameters_can_be_loaded_again(rig):
    for name in OPTIONS:
        result = rig.probe.set_parameter(name, rig.probe.get_parameter(name))
        assert result.successful, result.reason
    assert rig.probe.diagnostic("/detector: engine", lambda status: status["level"] == 0)["message"] == "active"
