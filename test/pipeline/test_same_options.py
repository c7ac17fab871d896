"""One parameter file, with a value of its own for every option, means the same to the node, `replay` and `detect`."""

import json

import cv2
import numpy as np
import pytest
import yaml

from support import bags, option_spy, toy, toy_crops
from support.cli import tkdnn
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, compressed_message, wait_for
from tkdnn_ros.options import PARAMETERS
from tkdnn_ros.pipeline import pipeline

TOPIC = "/front/image_raw/compressed"
IMAGE = toy.picture(("red", 1, 1), ("green", 3, 3), ("blue", 5, 6), width=1280, height=960)
AS_DEFAULT = {"family", "task", "calibration", "dla_core", "enabled", "autostart", "max_batch"}
"""No other value of the first six runs this model on a CPU. The default of `max_batch` is itself under test."""
TESTED_ELSEWHERE = {
    "source",
    "source_size",
    "source_rate_hz",
    "frame_id",
    "camera_info_url",
}
"""These replace the camera."""


def values(model, folder):
    mask = np.zeros((96, 128), np.uint8)
    mask[:4, -4:] = 255
    cv2.imwrite(str(folder / "mask.png"), mask)
    (folder / "sizes.yaml").write_text("red: [0.5, 0.5, 1.7]\n")
    return {
        "model": str(model),
        "weights": str(model.with_suffix(".weights")),
        "labels": str(model.with_suffix(".names")),
        "input_size": "64x64",
        "precision": "fp32",
        "backend": "cpu",
        "threshold": 0.4,
        "nms_iou": 0.5,
        "max_detections": 7,
        "classes": "red,blue",
        "model_dir": str(folder / "models"),
        "engine_dir": str(folder / "engines"),
        "allow_build": False,
        "device": 1,
        "optimization_level": 1,
        "frame_memory": "mapped",
        "agnostic_nms": True,
        "class_thresholds": "blue=0.6",
        "rotate": 180,
        "crop": "0,0,1280,952",
        "tiles": "2x1",
        "tile_overlap": 0.1,
        "ignore": str(folder / "mask.png"),
        "jpeg_decoder": "cpu_scaled",
        "cameras": TOPIC,
        "camera_names": "eye",
        "batch_timeout_ms": 2.0,
        "max_rate_hz": 500.0,
        "max_frame_age_ms": 600_000.0,
        "qos": "reliable",
        "diagnostics_period_s": 0.4,
        "late_ms": 5000.0,
        "future_ms": 300.0,
        "annotated_width": 200,
        "annotated_rate_hz": 3.0,
        "track": True,
        "locate": "depth",
        "depth": "range/image",
        "cloud": "/points",
        "camera_info": "/calibration",
        "depth_info": "/range_calibration",
        "rectified": "true",
        "required": False,
        "target_frame": "map",
        "ground_frame": "base_footprint",
        "ground_height": -0.1,
        "class_sizes": str(folder / "sizes.yaml"),
        "obstacle_horizon_s": 0.5,
        "obstacle_source": "objects",
        "obstacle_min_height": 0.2,
        "obstacle_max_height": 1.5,
        "obstacle_range_m": 4.0,
        "object_lifetime_s": 2.0,
        "track_lifetime_s": 4.0,
        "dark_level": 5,
        "bright_level": 250,
        "min_contrast": 3,
        "frozen_s": 9.0,
        "reid_model": str(toy_crops.write_embedder(folder)),
        "classifier": str(toy_crops.write_classifier(folder)),
        "reid_classes": "red",
        "reid_memory_s": 12.0,
        "classifier_classes": "blue",
    }


@pytest.fixture(scope="module", params=["shared", "for the camera"])
def robot(request, toy_model, tmp_path_factory):
    """A folder with the parameter file and a bag of one frame, and the options that the file means."""
    folder = tmp_path_factory.mktemp("options")
    given = values(toy_model, folder)
    is_own = request.param == "for the camera"
    names = {name: f"camera.eye.{name}" if is_own and PARAMETERS[name].per_camera else name for name in given}
    parameters = {names[name]: value for name, value in given.items()}
    (folder / "params.yaml").write_text(yaml.safe_dump({"/**": {"ros__parameters": parameters}}))
    message = bags.image_message(TOPIC, IMAGE, bags.EPOCH_NS, suffix=".jpg")
    bags.write_bag(folder / "bag", [(TOPIC, bags.EPOCH_NS, message)])
    parsed = {name: PARAMETERS[name].parse(value) for name, value in given.items()}
    return folder, json.loads(json.dumps(parsed, default=str)), message


def offline(verb, folder, monkeypatch, *flags):
    monkeypatch.setattr(pipeline, "STAGES", option_spy.with_spy())
    monkeypatch.setenv("SPY_FILE", str(folder / f"{verb}.json"))
    model = yaml.safe_load((folder / "params.yaml").read_text())["/**"]["ros__parameters"]["model"]
    run = tkdnn(verb, model, folder / "bag", "--params-file", folder / "params.yaml", *flags)
    assert "/calibration" in run.stderr  # the bag has no geometry, which is named once the boxes are out
    return json.loads((folder / f"{verb}.json").read_text())


def test_every_option_has_a_value_here_that_is_not_its_default(toy_model, tmp_path):
    given = values(toy_model, tmp_path)
    assert given.keys() | AS_DEFAULT | TESTED_ELSEWHERE == PARAMETERS.keys()
    assert [name for name, value in given.items() if PARAMETERS[name].parse(value) == PARAMETERS[name].default] == []


def test_replay_and_detect(robot, monkeypatch):
    folder, expected, _ = robot
    seen = offline("detect", folder, monkeypatch)
    assert offline("replay", folder, monkeypatch, "-o", folder / "out") == seen
    assert {name: seen["options"][name] for name in expected} == expected
    assert seen["options"]["max_batch"] == 3
    assert {box["class_name"] for box in seen["boxes"]} == {"red", "blue"}
    assert seen["identity"]["jpeg_decoder"] == "cpu_scaled"


@pytest.mark.ros
def test_the_node(robot, monkeypatch):
    folder, _, recorded = robot
    file = folder / "node.json"
    environment = {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY}/test", "SPY_FILE": str(file)}
    arguments = ("--params-file", folder / "params.yaml")
    with Probe() as probe, NodeProcess(*arguments, entry=("-m", "support.option_spy"), environment=environment):
        camera = probe.camera(TOPIC)
        wait_for(camera.publisher.get_subscription_count, "the node", 300)
        message = compressed_message(IMAGE)
        message.format = recorded.format
        message.data = recorded.data.tobytes()
        with camera.streaming(message, period_s=0.5):
            seen = json.loads(wait_for(lambda: file.exists() and file.read_text()))
    expected = offline("detect", folder, monkeypatch)
    for each in (seen, expected):
        del each["options"]["cameras"]  # the node has taken its cameras from there already
        for box in each["boxes"]:
            del box["track_id"], box["attribute"]  # a later frame has them
    assert seen == expected
