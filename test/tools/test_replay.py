import json
import math
import signal
import subprocess
import sys

import cv2
import numpy as np
import psutil
import pytest
import yaml

from support import bags, toy
from support.bags import EPOCH_NS, FRONT, PERIOD_NS, REAR
from support.cli import assert_refused, flags, tkdnn
from support.ros import wait_for
from tkdnn_ros.bags import results_writer
from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.topics import DETECTIONS, LABEL_INFO
from tkdnn_ros.tools.replay import Job, replay


@pytest.fixture
def run(toy_model):
    return lambda *job, **flags: replay(Job(*job, **flags), {"model": toy_model, "backend": "cpu", "max_batch": 4})


@pytest.fixture
def drive(tmp_path):
    return bags.write_bag(tmp_path / "drive", bags.toy_drive(range(5)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["out", "out.mcap"])
def test_an_independent_reader_finds_each_frames_box_under_its_header(run, drive, tmp_path, name):
    run(drive, tmp_path / name)
    topics = bags.decode_with_mcap(tmp_path / name)
    results = {f"/detector/{camera}/{kind}" for camera in ("front", "rear") for kind in ("detections", "timing")}
    assert set(topics) == {"/detector/label_info", *results}
    assert [each.class_name for each in topics["/detector/label_info"][0][1].class_map] == list(toy.LABELS)
    for camera, topic in (("front", FRONT), ("rear", REAR)):
        assert len(topics[f"/detector/{camera}/detections"]) == len(topics[f"/detector/{camera}/timing"]) == 5
        for index, (time_ns, array) in enumerate(topics[f"/detector/{camera}/detections"]):
            stamp, (detection,) = array.header.stamp, array.detections
            assert stamp.sec * 10**9 + stamp.nanosec == time_ns - 5_000_000 == EPOCH_NS + index * PERIOD_NS
            assert array.header.frame_id == camera
            colour, column, row = bags.toy_square(topic, index)
            box = detection.bbox
            assert detection.results[0].hypothesis.class_id == colour
            found = (box.center.position.x, box.center.position.y, box.size_x, box.size_y)
            assert found == pytest.approx((40 * column + 20, 30 * row + 15, 40, 30), abs=0.01)
    timing = {pair.key: float(pair.value) for pair in topics["/detector/front/timing"][0][1].status[0].values}
    assert timing["batch_size"] == 4 and timing["total_ms"] >= timing["inference_ms"] > 0
    assert math.isnan(timing["age_ms"])


def test_the_embedded_types_are_those_of_vision_msgs_4():
    assert (
        typestore().hash_rihs01(DETECTIONS).endswith("214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968")
    )
    assert (
        typestore().hash_rihs01(LABEL_INFO).endswith("3d37df4015cdf660cc851c51897f2acd957e1ca6205ba0a99aebffb9406b0783")
    )


@pytest.mark.parametrize("name", ["out", "out.mcap"])
def test_the_output_tells_what_made_it(run, drive, tmp_path, name, monkeypatch):
    run(drive, tmp_path / name, cameras=[REAR], camera_names=["back"], window=Window(0.1, 0.2))
    made = results_writer.read_provenance(Bag(tmp_path / name))
    assert f"tkdnn {made.package_version}\n" == tkdnn("--version").stdout
    assert (made.source, made.cameras, made.start, made.duration) == (str(drive), {"back": REAR}, 0.1, 0.2)
    assert (made.identity["model"], made.identity["precision"], made.options["threshold"]) == ("toy", "fp32", 0.3)
    assert Bag(tmp_path / name).topics["/detector/back/detections"].count == 2
    monkeypatch.setattr(results_writer, "FORMAT_VERSION", 0)
    with pytest.raises(TkdnnError, match="Upgrade tkdnn_ros"):
        results_writer.read_provenance(Bag(tmp_path / name))


def test_humble_can_read_the_metadata(run, drive, tmp_path):
    run(drive, tmp_path / "out")
    info = yaml.safe_load((tmp_path / "out/metadata.yaml").read_text())["rosbag2_bagfile_information"]
    topics = {each["topic_metadata"]["name"]: each["topic_metadata"] for each in info["topics_with_message_count"]}
    (profile,) = yaml.safe_load(topics["/detector/label_info"]["offered_qos_profiles"])  # text, and not a list
    assert profile["durability"] == 1  # transient local


def test_images_are_copied_along_as_ros2_messages_even_from_ros1(run, tmp_path):
    run(
        bags.write_bag(tmp_path / "old.bag", bags.toy_drive(range(3), store=bags.ROS1)),
        tmp_path / "out",
        with_images=True,
    )
    topics = bags.decode_with_mcap(tmp_path / "out")
    assert len(topics[FRONT]) == len(topics[REAR]) == 3
    assert bytes(topics[FRONT][2][1].data) == toy.picture(bags.toy_square(FRONT, 2)).tobytes()


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "cpu"},
        *(pytest.param({"frame_memory": each}, marks=pytest.mark.gpu) for each in ("device", "mapped")),
    ],
    ids=str,
)
def test_in_a_long_bag_of_changing_sizes_each_picture_keeps_its_box(toy_model, gpu_options, tmp_path, options):
    rng, entries, expected = np.random.default_rng(0), [], []
    for number in range(400):
        size = {"width": 160 * rng.integers(1, 3 + number // 100), "height": 80 * rng.integers(2, 6)}
        cell, topic = (number % 8, number // 8 % 8), (FRONT, REAR)[number % 2]
        entries.append((topic, number, bags.image_message(topic, toy.picture(("red", *cell), **size), number)))
        expected.append(toy.box(*cell, **size))
    job = Job(bags.write_bag(tmp_path / "drive", entries), tmp_path / "out", with_images=True)
    replay(job, {**gpu_options, **options, "model": toy_model, "max_batch": 4})
    topics = bags.decode_with_mcap(job.output)
    for topic, number, message in entries:
        assert bytes(topics[topic][number // 2][1].data) == message.data.tobytes()
        (found,) = topics[f"/detector/{message.header.frame_id}/detections"][number // 2][1].detections
        (x1, y1, x2, y2), box = expected[number], found.bbox
        assert (box.center.position.x, box.center.position.y) == pytest.approx(((x1 + x2) / 2, (y1 + y2) / 2), abs=0.5)
    printed = tkdnn("detect", toy_model, job.bag, "--json", *flags({**gpu_options, **options, "max_batch": 4})).stdout
    boxes = [box["xyxy"] for line in printed.splitlines() for box in json.loads(line)["detections"]]
    np.testing.assert_allclose(boxes, expected, atol=0.5)


def test_a_bad_frame_is_counted_and_skipped(run, tmp_path):
    entries = list(bags.toy_drive(range(3)))
    for _, _, message in entries[2:4]:
        message.data = message.data[:30]
    summary = run(bags.write_bag(tmp_path / "drive", entries), tmp_path / "out")
    assert [(each.frames, each.skipped) for each in summary.cameras.values()] == [(2, 1), (2, 1)]
    assert "frame 1: the data holds 30 bytes" in summary.cameras["front"].skip_reason
    timings = bags.decode_with_mcap(tmp_path / "out")["/detector/rear/timing"]
    assert [message.status[0].values[-1].value for _, message in timings] == ["0", "1"]


@pytest.mark.parametrize("name", ["boxes.mp4", "boxes.avi"])
def test_the_video_shows_each_frame_of_each_camera_with_its_box(run, drive, tmp_path, name):
    run(drive, tmp_path / "out", video=tmp_path / name)
    video = cv2.VideoCapture(str(tmp_path / name))
    assert video.get(cv2.CAP_PROP_FPS) == pytest.approx(10)
    for index in range(5):
        picture = video.read()[1]
        for tile, topic in zip(np.hsplit(picture, 2), (FRONT, REAR), strict=True):
            colour, column, row = bags.toy_square(topic, index)
            assert tile[30 * row + 15, 40 * column + 20] == pytest.approx(toy.BGR[colour], abs=40)
            assert tile[30 * row - 12 : 30 * row - 2, 40 * column : 40 * column + 40].mean() > 60  # the caption
    assert not video.read()[0]


def test_nothing_is_overwritten_unasked_and_never_what_is_no_output(run, drive, tmp_path):
    run(drive, tmp_path / "out", video=tmp_path / "boxes.avi")
    before = contents(tmp_path)
    refused = [
        ({"output": tmp_path / "out"}, "exists already"),
        ({"output": tmp_path / "new", "video": tmp_path / "boxes.avi"}, "exists already"),
        ({"output": tmp_path / "new", "video": tmp_path / "new/boxes.avi"}, "part of the bag"),
        ({"output": tmp_path / "new", "video": tmp_path / "boxes.gif"}, "cannot be a video"),
        ({"output": drive, "overwrite": True}, "being read"),
        ({"output": drive / "drive.mcap", "overwrite": True}, "being read"),
        ({"output": tmp_path, "overwrite": True}, "being read"),
        ({"output": tmp_path.parent, "overwrite": True}, "more than a bag"),
        ({"output": tmp_path / "out", "overwrite": True, "window": Window(99)}, "no frames"),
    ]
    for job, message in refused:
        with pytest.raises(TkdnnError, match=message):
            run(drive, **job)
        assert contents(tmp_path) == before
    run(drive, tmp_path / "out", cameras=[FRONT], overwrite=True)
    assert "/detector/rear/detections" not in Bag(tmp_path / "out").topics
    assert sorted(each.name for each in tmp_path.iterdir()) == ["boxes.avi", "drive", "out"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(
    toy_model, tmp_path, tmp_path_factory, monkeypatch, number
):
    message = bags.image_message(REAR, toy.picture(width=2000, height=2000), 0)
    drive = bags.write_bag(tmp_path / "drive", ((REAR, time_ns, message) for time_ns in range(1000)))
    # Under `python -m`, an interrupt that passes through an `exec` ends the process by the signal, even once handled.
    script = "import sys; from tkdnn_ros.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "replay", toy_model, drive, "-o", tmp_path / "out", "--backend=cpu"]
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(scratch))
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_for(lambda: list(tmp_path.glob(".out*/out/*.mcap")), "the output to be begun")
        (reader,) = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert process.wait(60) == (-9 if number == signal.SIGKILL else 130)
    wait_for(lambda: has_ended(reader), "the reader to end")
    assert not list(scratch.glob("tkdnn*"))
    assert not (tmp_path / "out").exists()
    assert list(tmp_path.rglob("metadata.yaml")) == [drive / "metadata.yaml"]
    assert number == signal.SIGKILL or list(tmp_path.iterdir()) == [drive]


def test_the_command(toy_model, drive, tmp_path):
    command = ("replay", toy_model, drive, "-o", tmp_path / "out", "--backend=cpu", "--start=0.1", "--duration=0.3")
    summary = json.loads(tkdnn(*command, "--json").stdout)
    assert {name: camera["boxes"] for name, camera in summary["cameras"].items()} == {"front": 3, "rear": 3}
    assert results_writer.read_provenance(Bag(tmp_path / "out")).options["max_batch"] == 2  # the node's engine serves
    assert_refused(tkdnn(*command), "--overwrite")
    (tmp_path / "robot.yaml").write_text("detector: {ros__parameters: {model: yolo4, threshold: 0.6, qos: auto}}")
    assert "6 frames" in tkdnn(*command, "--overwrite", "--params-file", tmp_path / "robot.yaml").stdout
    assert results_writer.read_provenance(Bag(tmp_path / "out")).options["threshold"] == 0.6


@pytest.mark.parametrize(("name", "frames"), [("tiny-mono8", 3), ("ros1-profile.mcap", 7)])
def test_odd_bags_that_hold_frames(run, data, tmp_path, name, frames):
    summary = run(data / "bags" / name, tmp_path / "out")
    assert (summary.frames, summary.warnings) == (frames, [])


@pytest.mark.parametrize("name", ["short-data-mcap", "short-data-sqlite3"])
def test_odd_bags_that_hold_none(run, data, tmp_path, name):
    with pytest.raises(TkdnnError, match=r"(?s)none of its 4 frames.*no image.*holds 30 bytes"):
        run(data / "bags" / name, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
