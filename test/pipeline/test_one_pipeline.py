"""A new source, stage and topic need one entry each, and show up in the node, in `replay` and in `detect`."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from support import bags, extra_output, toy
from support.cli import tkdnn
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, wait_for
from tkdnn_ros.pipeline.batch import Stage
from tkdnn_ros.pipeline.stages import STAGES
from tkdnn_ros.tools.detect import detect, detect_camera, to_json

PICTURE = toy.picture(("red", 0, 0), ("green", 3, 3), ("blue", 7, 7))


@pytest.fixture
def drive(tmp_path):
    extra_output.add()
    stamp_ns = bags.EPOCH_NS + 123
    yield bags.write_bag(
        tmp_path / "drive", [(bags.FRONT, stamp_ns, bags.image_message(bags.FRONT, PICTURE, stamp_ns))]
    )
    extra_output.remove()


def test_in_detect_with_the_frames_camera_and_stamp(toy_model, drive):
    line = json.loads(tkdnn("detect", toy_model, drive, "--backend=cpu", "--json").stdout)
    assert (line["names"], len(line["detections"])) == ("blue red", 2)
    assert (line["camera"], line["stamp_ns"], line["stamp"]) == ("front", bags.EPOCH_NS + 123, pytest.approx(1.7e9))


def test_in_replay(toy_model, drive, tmp_path):
    tkdnn("replay", toy_model, drive, "-o", tmp_path / "out", "--backend=cpu")
    assert [each.data for _, each in bags.decode_with_mcap(tmp_path / "out")["/detector/front/names"]] == ["blue red"]


def test_a_late_stage_cannot_change_the_boxes_that_went_out_before_it(toy_model, drive, tmp_path):
    class Demote(Stage):
        def process(self, batch):
            for result in batch.results:
                result.detections = replace(result.detections, score=result.detections.score * 0)

    STAGES.append(lambda _: Demote())
    try:
        tkdnn("replay", toy_model, drive, "-o", tmp_path / "out", "--backend=cpu")
        line = json.loads(tkdnn("detect", toy_model, drive, "--backend=cpu", "--json").stdout)
    finally:
        STAGES.pop()
    ((_, message),) = bags.decode_with_mcap(tmp_path / "out")["/detector/front/detections"]
    assert [box.results[0].hypothesis.score > 0.5 for box in message.detections] == [True, True]
    assert [box["score"] for box in line["detections"]] == [0, 0]


def test_a_new_source_in_detect(toy_model, drive, tmp_path):
    with closing(detect([tmp_path / "red.pattern"], {"model": toy_model, "backend": "cpu"})) as frames:
        assert [to_json(next(frames))["names"] for _ in range(2)] == ["red", "red"]
    with closing(detect_camera("pattern://blue", {"model": toy_model, "backend": "cpu", "frame_id": "eye"})) as frames:
        first = next(frames)
        assert (to_json(first)["names"], first.result.frame.header.frame_id) == ("blue", "eye")


@pytest.mark.ros
def test_in_the_node(toy_model):
    from sensor_msgs.msg import Image
    from std_msgs.msg import String

    entry = {"entry": ("-m", "support.extra_output"), "environment": {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY}/test"}}
    cameras = {"cameras": f"{bags.FRONT},/rear/image_raw", "camera.rear.source": "pattern://red"}
    with Probe() as probe, NodeProcess(model=toy_model, backend="cpu", **cameras, **entry) as node:
        names = probe.listen(String, "/detector/front/names")
        of_pattern = probe.listen(String, "/detector/rear/names")
        front = probe.camera(bags.FRONT, "/detector/front")
        assert len(front.detect(PICTURE).detections) == 2
        with front.streaming(PICTURE):
            wait_for(lambda: "blue red" in [each.data for each in names])
        assert wait_for(lambda: of_pattern)[0].data == "red"
        images = probe.listen(Image, "/rear/image_raw")
        assert wait_for(lambda: images)[0].header.frame_id == "rear_optical_frame"
        probe.diagnostic("/detector: camera rear", lambda status: int(status["processed"]) > 0)
        assert probe.transition("deactivate") and probe.transition("activate")
        before = len(of_pattern)
        wait_for(lambda: len(of_pattern) > before + 2, "the source to be opened again")
        assert node.stop()[0] == 0 and "Traceback" not in node.log
