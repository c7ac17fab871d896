"""Objects in metres from `replay` and `detect`, on the generated drive."""

import copy
import json

import cv2
import numpy as np
import pytest

from support import bags
from support.cli import assert_refused, tkdnn
from support.drive import changed_bag, entries, stamp_of, states_of, worst_errors
from tkdnn_ros.tools.drive import START_NS, truth


def replay(drive, output, *flags, bag=None, status=0):
    arguments = ("--params-file", drive / "params.yaml", "--backend=cpu", "-o", output, *flags)
    run = tkdnn("replay", drive / "model.yaml", bag or drive / "bag", *arguments)
    assert run.returncode == status, run.stderr
    return run, {topic: [each for _, each in found] for topic, found in bags.decode_with_mcap(output).items()}


@pytest.fixture(scope="module")
def topics(drive, tmp_path_factory):
    return replay(drive, tmp_path_factory.mktemp("objects") / "out", "--as-node")[1]


def test_with_depth_each_person_is_there_once_with_one_id_and_its_velocity(topics):
    assert (worst_errors(topics["/detector/object_states"]) < (0.3, 0.25)).all()


@pytest.mark.parametrize(
    ("flags", "limits"), [(["--locate=ground"], (0.6, 0.5)), (["--locate=cloud", "--cloud=/lidar/points"], (0.3, 0.25))]
)
def test_so_it_is_from_the_ground_and_from_a_lidar(drive, tmp_path, flags, limits):
    _, topics = replay(drive, tmp_path / "out", *flags)
    assert (worst_errors(topics["/detector/object_states"]) < limits).all()


def batches_with_a_scene(drive, start=0, end=99):
    """Frames share a batch if they are recorded within 5 ms. None has a scene before both cameras have looked."""
    frames = [(time_ns, topic) for topic, _, time_ns, _ in entries(drive / "bag") if topic.endswith("color/image_raw")]
    first_ns = entries(drive / "bag")[0][2]
    frames = [frame for frame in frames if start <= (frame[0] - first_ns) / 1e9 < end]
    both_ns = next(time_ns for time_ns, topic in frames if topic != frames[0][1])
    times = np.array([time_ns for time_ns, _ in frames if time_ns >= both_ns])
    return 1 + np.count_nonzero(np.diff(times) > 5_000_000)


def test_each_batch_gives_the_four_topics_which_agree_and_never_go_back_in_time(drive, topics):
    objects, states = topics["/detector/objects"], topics["/detector/object_states"]
    counts = {len(topics[f"/detector/{name}"]) for name in ("objects", "object_states", "obstacles", "markers")}
    assert counts == {batches_with_a_scene(drive)}
    for name in ("left", "right"):
        assert len(topics[f"/detector/{name}/located"]) == len(topics[f"/detector/{name}/detections"])
    assert list(map(stamp_of, objects)) == sorted(map(stamp_of, states))
    assert {each.header.frame_id for each in objects} == {"odom"}
    assert [int(each.id) for each in objects[-1].detections] == states_of(states[-1])["id"].tolist()
    assert {"/tf", "/tf_static", "/left/color/camera_info"} < set(topics)


def test_the_covariance_covers_the_error(topics):
    distances = []
    for message in topics["/detector/objects"]:
        for each in message.detections:
            centre, covariance = each.bbox.center.position, np.reshape(each.results[0].pose.covariance, (6, 6))[:3, :3]
            offsets = [np.array([centre.x, centre.y, centre.z]) - at for at, _ in truth(stamp_of(message)).values()]
            distances.append(min(offset @ np.linalg.solve(covariance, offset) for offset in offsets))
    assert np.mean(np.array(distances) < 7.81) > 0.9  # 95% of chi squared in three dimensions


def test_no_id_of_a_track_is_in_two_cameras(topics):
    left, right = (
        {box.id for each in topics[f"/detector/{name}/detections"] for box in each.detections}
        for name in ("left", "right")
    )
    assert left & right == {""} and len(left) > 2


def test_detect_prints_the_same_objects(drive, topics):
    run = tkdnn(
        "detect", drive / "model.yaml", drive / "bag", "--params-file", drive / "params.yaml", "--backend=cpu", "--json"
    )
    last, states = json.loads(run.stdout.splitlines()[-1]), states_of(topics["/detector/object_states"][-1])
    assert all("objects" in json.loads(line) for line in run.stdout.splitlines()[2:])
    assert [each["id"] for each in last["objects"]] == states["id"].tolist()
    assert np.allclose([each["velocity"] for each in last["objects"]], states["velocity"], atol=1e-3)
    assert all(2 < box["range_m"] < 9 and box["object_id"] in states["id"] for box in last["detections"])


def test_a_stretch_has_the_static_transforms_from_before_it(drive, tmp_path):
    _, topics = replay(drive, tmp_path / "out", "--as-node", "--start=4", "--duration=0.6")
    assert len(topics["/detector/objects"]) == batches_with_a_scene(drive, 4, 4.6)
    assert len(topics["/detector/objects"][-1].detections) == 2 and "/tf_static" in topics


def uncalibrated(topic, message):
    if topic.endswith("color/camera_info"):
        message.k, message.p = np.zeros(9), np.zeros(12)


def late_depth(topic, message):
    if topic.endswith("image_rect_raw"):
        message.header.stamp.sec -= 3


def looping_tree(topic, message):
    if topic == "/tf":
        message.transforms.append(copy.deepcopy(message.transforms[0]))
        message.transforms[0].header.frame_id = "lidar"
        message.transforms[1].child_frame_id = "dock"


def cut_depth(topic, message):
    if topic.endswith("image_rect_raw"):
        message.data = message.data[:100]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (uncalibrated, "calibrat"),
        (late_depth, "s older"),
        (looping_tree, "each other's parents"),
        (cut_depth, "depth"),
        (lambda topic, _: topic != "/tf", "odom"),
        (lambda topic, _: "color/camera_info" not in topic, "/left/color/camera_info"),
        (lambda topic, _: "image_rect_raw" not in topic, "the bag has no such topic"),
    ],
)
def test_bad_geometry_leaves_the_boxes_and_is_named(drive, tmp_path, change, words):
    bag = changed_bag(drive / "bag", tmp_path / "bad", change, 0.5)
    run, topics = replay(drive, tmp_path / "out", "--as-node", bag=bag, status=2)
    assert words in run.stderr and "gave no objects" in run.stderr
    assert topics["/detector/left/detections"][-1].detections and not topics.get("/detector/objects")


def test_depth_without_readings_gives_silence(drive, tmp_path):
    def blank(topic, message):
        if topic.endswith("image_rect_raw"):
            message.data = np.zeros_like(message.data)

    bag = changed_bag(drive / "bag", tmp_path / "bad", blank, 1)
    run, topics = replay(drive, tmp_path / "out", "--as-node", bag=bag, status=2)
    assert "no valid reading" in run.stderr
    assert topics["/detector/left/detections"][-1].detections
    assert not topics.get("/detector/objects") and not topics.get("/detector/obstacles")


def test_compressed_depth_gives_the_same_objects(drive, tmp_path, topics):
    def compress(topic, message):
        if topic.endswith("image_rect_raw"):
            png = cv2.imencode(".png", message.data.view("<u2").reshape(message.height, -1))[1].ravel()
            fields = message.header, "16UC1; compressedDepth png", np.concatenate([np.zeros(12, np.uint8), png])
            return f"{topic}/compressedDepth", bags.ROS2.types["sensor_msgs/msg/CompressedImage"](*fields)
        return None

    (tmp_path / "params.yaml").write_text(
        (drive / "params.yaml").read_text().replace("rect_raw", "rect_raw/compressedDepth")
    )
    bag = changed_bag(drive / "bag", tmp_path / "packed", compress, 0.8)
    _, found = replay(drive, tmp_path / "out", "--as-node", "--params-file", tmp_path / "params.yaml", bag=bag)
    assert found["/detector/object_states"][12].data == topics["/detector/object_states"][12].data != b""


def test_absurd_numbers_in_the_geometry_never_stop_the_boxes(drive, tmp_path):
    random = np.random.default_rng(0)

    def spoil(topic, message):
        number = random.choice([0, -1, 1e-300, 1e-9, 1e7, 1e30, 1e308, np.nan, np.inf])
        if topic.endswith("camera_info") and random.random() < 0.6:
            name = random.choice(["k", "p", "d", "r"])
            setattr(message, name, values := getattr(message, name).copy())
            values[random.integers(len(values))] = number
        elif topic == "/tf" and random.random() < 0.1:
            setattr(message.transforms[0].transform.translation, random.choice(list("xyz")), number)

    _, found = replay(drive, tmp_path / "out", "--as-node", bag=changed_bag(drive / "bag", tmp_path / "bad", spoil, 3))
    assert len(found["/detector/left/detections"]) == 45
    assert all(np.isfinite(states_of(each)["position"]).all() for each in found["/detector/object_states"])


@pytest.mark.parametrize("locate", ["ground", "depth"])
def test_black_frames_never_say_that_the_way_is_clear(drive, tmp_path, locate):
    def blacken(topic, message):
        if topic.endswith("color/image_raw") and stamp_of(message) > START_NS + 5e8:
            message.data = np.zeros_like(message.data)

    bag = changed_bag(drive / "bag", tmp_path / "bad", blacken, 2)
    run, topics = replay(drive, tmp_path / "out", "--as-node", f"--locate={locate}", bag=bag)
    assert [each.status[0].message for each in topics["/detector/left/timing"]][::20] == ["", "dark"]
    last = topics["/detector/obstacles"][-1]
    if locate == "ground":
        assert "the image is dark" in run.stderr and len(topics["/detector/objects"][-1].detections) == 2
        assert stamp_of(last) <= START_NS + 5e8
    else:  # the depth still shows whoever is within its 6 m
        assert stamp_of(last) > START_NS + 1.8e9
        points = np.frombuffer(bytes(last.data), "<f4").reshape(-1, 3)
        gaps = [np.linalg.norm(points[:, :2] - at[:2], axis=1).min() for at, _ in truth(stamp_of(last)).values()]
        assert min(gaps) < 0.4


@pytest.mark.parametrize(
    ("flags", "words"), [(["--locate=depth"], "has no such topic. Set depth"), (["--locate=lidar"], "depth or cloud")]
)
def test_settings_that_cannot_work_are_refused(drive, tmp_path, flags, words):
    assert_refused(tkdnn("replay", drive / "model.yaml", drive / "bag", "-o", tmp_path / "out", *flags), words)
