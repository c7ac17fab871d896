"""`detect`, `replay` and `assert_no_regression` for each task, on the toy models whose answers are known."""

import json

import av
import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from support import bags, toy_tasks
from support.cli import assert_refused, tkdnn
from support.toy_onnx import scene
from support.toy_tasks import BOX_TASKS, FAR, NEAR, TASKS, write_task
from tkdnn_ros.bags.cameras import find_cameras
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.playback.player import geometry_topics
from tkdnn_ros.testing import assert_no_regression
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.verdict import failures

PICTURE, SQUARES = scene("yolov8", ("red", 1, 0), ("green", 4, 2), ("blue", 7, 3))
TOPICS = {
    "segment": {"instances", "classes"},
    "pose": {"keypoints"},
    "obb": set(),
    "semantic": {"classes", "confidence"},
    "depth": {"depth", "camera_info"},
}
FRAMES = 4
COMPARED = {
    "segment": {"instances": 3 * FRAMES},
    "pose": {"keypoints": 3 * FRAMES},
    "obb": {},
    "semantic": {"classes": FRAMES, "confidence": FRAMES},
    "depth": {"depth": FRAMES},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each task's model, the picture, and a bag of it with CameraInfo."""
    made, types = tmp_path_factory.mktemp("tasks"), bags.ROS2.types
    for task in TASKS:
        write_task(made, task)
    cv2.imwrite(str(made / "picture.png"), PICTURE)
    entries, k = [], np.array([200, 0, 127.5, 0, 200, 63.5, 0, 0, 1])
    for time_ns in range(bags.EPOCH_NS, bags.EPOCH_NS + FRAMES * bags.PERIOD_NS, bags.PERIOD_NS):
        image, roi = bags.image_message(bags.FRONT, PICTURE, time_ns), types["sensor_msgs/msg/RegionOfInterest"]
        numbers = (np.zeros(5), k, np.zeros(9), np.zeros(12), 0, 0, roi(0, 0, 0, 0, False))
        info = types["sensor_msgs/msg/CameraInfo"](image.header, 128, 256, "plumb_bob", *numbers)
        entries += [("/front/camera_info", time_ns, info), (bags.FRONT, time_ns, image)]
    bags.write_bag(made / "drive", entries)
    return made


def run(verb, folder, task, *arguments, status=0):
    result = tkdnn(verb, folder / f"{task}.onnx", *arguments, "--backend=cpu", f"--model-dir={folder}")
    assert result.returncode == status, result.stderr
    return result


@pytest.mark.parametrize(
    ("task", "words", "changed", "unchanged"),
    [
        ("segment", "mask of 512 px", (72, 144), (88, 144)),
        ("pose", "1 of 2 keypoints seen", (80, 144), (72, 136)),
        ("obb", "32.0 x 12.0 at 28.6 deg", (75, 147), (91, 129)),
        ("semantic", "%, red ", (88, 136), (100, 20)),
        ("depth", "depth in metres: min 2, median 10, max 10", (100, 20), None),
    ],
)
def test_detect_tells_and_draws_what_the_task_adds(folder, tmp_path, task, words, changed, unchanged):
    assert words in run("detect", folder, task, folder / "picture.png", "--draw", tmp_path).stdout
    apart = cv2.absdiff(cv2.imread(str(tmp_path / "picture.jpg")), PICTURE).max(axis=2)
    assert apart[changed] > 30 and (unchanged is None or apart[unchanged] < 30)


def test_detect_sums_a_map_up_in_json(folder):
    classes, depth, masks = (
        json.loads(run("detect", folder, task, folder / "picture.png", "--json").stdout)
        for task in ("semantic", "depth", "segment")
    )
    expected = {"background": 29 / 32, "red": 1 / 32, "green": 1 / 32, "blue": 1 / 32}
    assert classes["classes"] == pytest.approx(expected, abs=0.01) and classes["detections"] == []
    assert depth["depth"] == {"min": NEAR, "median": FAR, "max": FAR}
    assert list(masks) == ["source", "frame", "width", "height", "detections"]


@pytest.mark.parametrize("task", TASKS)
def test_replay_writes_the_tasks_topics_and_compare_reads_them(folder, tmp_path, task):
    run("replay", folder, task, folder / "drive", "-o", tmp_path / "out", "--video", tmp_path / "out.mp4")
    counts = {topic: len(messages) for topic, messages in bags.decode_with_mcap(tmp_path / "out").items()}
    expected = {f"/detector/front/{name}": FRAMES for name in {"detections", "timing", *TOPICS[task]}}
    assert counts == {**expected, "/detector/label_info": 1}
    with av.open(str(tmp_path / "out.mp4")) as video:
        assert cv2.absdiff(next(video.decode()).to_ndarray(format="bgr24"), PICTURE)[64:96, 128:160].mean() > 8
    comparison = compare(tmp_path / "out", tmp_path / "out")
    compared = {topic: each.compared for topic, each in comparison.cameras["front"].details.items()}
    assert failures(comparison) == [] and compared == COMPARED[task]


def test_a_model_that_has_lost_its_masks_is_a_regression(folder, tmp_path):
    run("replay", folder, "segment", folder / "drive", "-o", tmp_path / "out", "--with-images")
    arguments = (folder / "segment.onnx", tmp_path / "out", tmp_path / "out")
    with pytest.raises(AssertionError, match="only the reference has masks"):
        assert_no_regression(*arguments, task="detect", backend="cpu", model_dir=folder)
    with Bag(tmp_path / "out") as bag:  # its masks must not be taken for cameras
        assert [camera.topic for camera in find_cameras(bag)] == [bags.FRONT]


@pytest.fixture(scope="module")
def with_depth(folder):
    run("replay", folder, "depth", folder / "drive", "-o", folder / "with_depth", "--with-images")
    return folder / "with_depth"


@pytest.mark.parametrize("task", BOX_TASKS)
def test_a_depth_models_replay_locates_objects_which_keep_their_columns(folder, with_depth, task):
    flags = ("--locate=depth", "--depth=/detector/front/depth", "--target-frame=front", "--json")
    last = json.loads(run("detect", folder, task, with_depth, *flags).stdout.splitlines()[-1])
    boxes = sorted(last["detections"], key=lambda box: box["class_id"])
    assert len(last["objects"]) == len({box["track_id"] for box in boxes} - {None}) == 3
    assert all(NEAR < box["range_m"] < 1.3 * NEAR for box in boxes)
    if task == "segment":
        masks = [coco_mask.decode(box["mask"]) for box in boxes]
        np.testing.assert_array_equal(masks, toy_tasks.expected_masks(PICTURE, SQUARES))
    else:
        column = "keypoints" if task == "pose" else "xywhr"
        expected = getattr(toy_tasks, f"expected_{column}")(SQUARES)
        np.testing.assert_allclose([box[column] for box in boxes], expected, atol=1e-3)


def test_the_player_plays_a_depth_models_topics_to_any_other_node(with_depth):
    with Bag(with_depth) as bag:
        to_itself, to_another = (set(geometry_topics(bag, {}, node)) for node in ("/detector", "/second"))
    assert to_itself == {"/front/camera_info"}
    assert to_another - to_itself == {"/detector/front/depth", "/detector/front/camera_info"}


@pytest.mark.parametrize("flag", ["--track", "--locate=ground"])
def test_a_map_has_nothing_to_track(folder, flag):
    assert_refused(run("detect", folder, "semantic", folder / "drive", flag, status=2), "finds no objects to track")
