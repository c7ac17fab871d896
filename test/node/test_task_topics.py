"""The topics of masks, keypoints, oriented boxes, class maps and depth, through the real node."""

import sys
import time

import cv2
import numpy as np
import pytest
import yaml

from support import bags, toy_tasks
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, Process, boxes_of, wait_for
from support.toy import LABELS
from support.toy_onnx import scene
from support.toy_tasks import CLASSES, FAR, NEAR, TASKS, write_task
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.verdict import failures
from tkdnn_ros.tools.replay import Job, replay

pytestmark = pytest.mark.ros

PICTURE, SQUARES = scene("yolov8", ("red", 1, 0), ("green", 4, 2), ("blue", 7, 3))
HEIGHT, WIDTH = PICTURE.shape[:2]
OF_EVERY_MODEL = {"detections", "timing", "annotated", "annotated/compressed", "overlay"}
CAMERA, RESULTS = "/front/image_rect", "/mono/front"
FOCAL, CENTRE = 200.0, (127.5, 63.5)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "bare").mkdir()
    return {task: write_task(folder, task) for task in TASKS} | {
        "bare": write_task(folder / "bare", "depth", metadata={})
    }


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def probe(request, toy_model, gpu_options, tmp_path_factory):
    options = {**gpu_options, "backend": request.param, "precision": "fp32", "frozen_s": 0}
    options |= {"model_dir": tmp_path_factory.mktemp("models"), "cameras": CAMERA}
    with Probe() as made, NodeProcess(name="mono", model=toy_model, **options) as node:
        node.wait_for_log("Active.", 300)
        made.front, made.process, made.options = made.camera(CAMERA, RESULTS).connect(), node, options
        yield made
        assert node.stop()[0] == 0 and "Traceback" not in node.log


def reload(probe, model, topics, task="none"):
    """Changes the model, and waits until the camera has just these topics beside those of every model."""
    from std_srvs.srv import Trigger

    assert all(probe.set_parameter(*each, node="/mono").successful for each in (("model", str(model)), ("task", task)))
    done = probe.call(Trigger, "/mono/reload", timeout=300)
    assert done.success, done.message

    def offered():
        names = (name for name, _ in probe.node.get_publisher_names_and_types_by_node("mono", "/"))
        return {name.removeprefix(RESULTS + "/") for name in names if name.startswith(RESULTS)} - OF_EVERY_MODEL

    wait_for(lambda: offered() == set(topics), f"just the topics {topics}")


def one_frame(probe, picture=PICTURE, **types):
    """One frame's boxes, and its message on each of the topics."""
    heard = [probe.listen(kind, f"{RESULTS}/{name}") for name, kind in types.items()]

    def answers():  # discovery loses the first frames
        boxes = probe.front.detect(picture)
        time.sleep(0.1)
        found = [each for messages in heard for each in messages if each.header == boxes.header]
        return len(found) == len(heard) and (boxes, *found)

    return wait_for(answers, f"a frame on each of {list(types)}")


def pixels_of(image, encoding):
    kind = np.dtype({"mono8": "u1", "mono16": "<u2", "32FC1": "<f4", "bgr8": "3u1"}[encoding])
    assert (image.encoding, image.height, image.width, image.is_bigendian) == (encoding, HEIGHT, WIDTH, 0)
    assert image.step == WIDTH * kind.itemsize
    return np.frombuffer(image.data, kind).reshape(HEIGHT, WIDTH, *kind.shape)


def calibration():
    """The picture is rectified, so only `p` describes it."""
    from sensor_msgs.msg import CameraInfo

    info = CameraInfo(height=HEIGHT, width=WIDTH, distortion_model="plumb_bob", d=[-0.3, 0.1, 0.0, 0.0, 0.0])
    info.k, info.r = [300.0, 0.0, 100.0, 0.0, 300.0, 80.0, 0.0, 0.0, 1.0], np.eye(3).ravel()
    info.p = [FOCAL, 0.0, CENTRE[0], 0.0, 0.0, FOCAL, CENTRE[1], 0.0, 0.0, 0.0, 1.0, 0.0]
    return info


def test_masks_come_as_instances_and_classes_and_are_drawn(probe, models):
    from sensor_msgs.msg import Image

    reload(probe, models["segment"], ["instances", "classes"])
    boxes, instances, classes, drawn = one_frame(probe, instances=Image, classes=Image, annotated=Image)
    class_id = boxes_of(boxes, LABELS).class_id
    masks = toy_tasks.expected_masks(PICTURE, SQUARES)[class_id]
    assert sorted(class_id) == [0, 1, 2]
    np.testing.assert_array_equal(pixels_of(instances, "mono16"), np.tensordot([1, 2, 3], masks, 1))
    np.testing.assert_array_equal(pixels_of(classes, "mono8"), 255 - np.tensordot(255 - class_id, masks, 1))
    is_tinted = (pixels_of(drawn, "bgr8") != PICTURE).any(axis=2)
    assert is_tinted[72, 144] and not is_tinted[88, 144]  # the green square's two halves
    _, instances, classes = one_frame(probe, PICTURE * 0, instances=Image, classes=Image)
    assert not pixels_of(instances, "mono16").any() and (pixels_of(classes, "mono8") == 255).all()


def test_keypoints_come_as_a_cloud_with_a_row_for_each_detection(probe, models):
    from sensor_msgs.msg import PointCloud2, PointField

    reload(probe, models["pose"], ["keypoints"])
    boxes, cloud = one_frame(probe, keypoints=PointCloud2)
    fields = [(each.name, each.offset, each.datatype, each.count) for each in cloud.fields]
    assert fields == [(name, 4 * at, PointField.FLOAT32, 1) for at, name in enumerate(("x", "y", "z", "score"))]
    assert (cloud.height, cloud.width, cloud.point_step, cloud.row_step) == (3, 2, 16, 32)
    points = np.frombuffer(cloud.data, "<f4").reshape(3, 2, 4)
    expected = toy_tasks.expected_keypoints(SQUARES)[boxes_of(boxes, LABELS).class_id]
    np.testing.assert_allclose(points[..., [0, 1, 3]], expected, atol=1e-3)
    assert not points[..., 2].any()
    _, cloud = one_frame(probe, PICTURE * 0, keypoints=PointCloud2)
    assert (cloud.height, cloud.width, len(cloud.data)) == (0, 2, 0)


def test_an_oriented_box_has_its_angle_and_its_own_sides(probe, models):
    from visualization_msgs.msg import ImageMarker

    reload(probe, models["obb"], [])
    boxes, overlay = one_frame(probe, overlay=ImageMarker)
    expected = toy_tasks.expected_xywhr(SQUARES)[boxes_of(boxes, LABELS).class_id]
    found = [
        (box.center.position.x, box.center.position.y, box.size_x, box.size_y, box.center.theta)
        for box in (each.bbox for each in boxes.detections)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    x, y, width, height, theta = expected[0]
    corners = cv2.boxPoints(((x, y), (width, height), np.degrees(theta)))
    ends = [(each.x, each.y) for each in overlay.points[:8]]
    np.testing.assert_allclose(sorted(ends)[::2], sorted(corners.tolist()), atol=1e-2)


def test_the_recorder_takes_the_tasks_topics_which_match_a_replays(probe, models, tmp_path):
    reload(probe, models["segment"], ["instances", "classes"])
    frames = [(CAMERA, at, bags.image_message(CAMERA, PICTURE, at)) for at in range(10**9, 13 * 10**8, 10**8)]
    drive = bags.write_bag(tmp_path / "drive", frames)
    replay(Job(drive, tmp_path / "offline"), {"model": models["segment"], "backend": "cpu", "model_dir": tmp_path})
    flags = ("--rate=0", "--detector=/mono", f"--record={tmp_path / 'live'}")
    with Process([sys.executable, "-m", "tkdnn_ros.playback.player", drive, *flags]) as player:
        assert player.wait() == 0
    comparison = compare(tmp_path / "offline", tmp_path / "live")
    assert failures(comparison) == [] and comparison.cameras["front"].details["instances"].compared == 9
    with Bag(tmp_path / "offline") as offline, Bag(tmp_path / "live") as live:
        assert [name.replace("/mono", "/detector") for name in live.topics] == list(offline.topics)


def test_a_class_map_comes_on_the_topics_of_the_file_for_nav2(probe, models):
    from sensor_msgs.msg import Image
    from vision_msgs.msg import LabelInfo

    tree = yaml.safe_load((REPOSITORY / "config/nav2/semantic_layer.yaml").read_text())
    source = tree["local_costmap"]["local_costmap"]["ros__parameters"]["semantic_layer"]["front"]
    names = [source[f"{key}_topic"].removeprefix("/detector/front/") for key in ("segmentation", "confidence")]
    reload(probe, models["semantic"], names)
    boxes, classes, confidence = one_frame(probe, **dict.fromkeys(names, Image))
    is_wrong = pixels_of(classes, "mono8") != toy_tasks.expected_class_map(PICTURE)
    assert is_wrong.mean() < 0.02 and not boxes.detections
    assert pixels_of(confidence, "mono8")[16, 48] == round(255 / (1 + np.exp(-2)))
    latched = probe.listen(LabelInfo, source["labels_topic"].replace("/detector", "/mono"), latched=True)
    [labels] = wait_for(lambda: latched, "label_info")
    assert [(each.class_id, each.class_name) for each in labels.class_map] == list(enumerate(CLASSES))


def test_depth_of_unknown_scale_has_its_own_topic_and_its_task_does_not_outlast_it(probe, models, toy_model):
    from sensor_msgs.msg import Image

    reload(probe, models["bare"], ["relative_depth"], task="depth")
    _, depth = one_frame(probe, relative_depth=Image)
    np.testing.assert_allclose(pixels_of(depth, "32FC1")[[16, 100], [48, 20]], [NEAR, FAR], atol=1e-3)
    assert not probe.node.count_subscribers("/front/camera_info")
    reload(probe, toy_model, [], task="depth")
    probe.process.wait_for_log("task depth has no effect")


def test_depth_in_metres_ranges_a_second_nodes_objects(probe, models):
    from sensor_msgs.msg import CameraInfo, Image
    from vision_msgs.msg import Detection3DArray

    reload(probe, models["depth"], ["depth", "camera_info"])
    _, depth = one_frame(probe, depth=Image)  # with no CameraInfo yet
    np.testing.assert_allclose(pixels_of(depth, "32FC1")[[16, 100], [48, 20]], [NEAR, FAR], atol=1e-3)

    infos, info = probe.publisher(CameraInfo, "/front/camera_info"), calibration()
    timer = probe.node.create_timer(0.1, lambda: infos.publish(info))
    _, _, beside = one_frame(probe, depth=Image, camera_info=CameraInfo)
    assert list(beside.k) == [FOCAL, 0, CENTRE[0], 0, FOCAL, CENTRE[1], 0, 0, 1] and not any(beside.d)
    assert list(beside.p) == list(info.p) and (beside.height, beside.width) == (HEIGHT, WIDTH)

    # Nothing else could range a square: its class has no size, and there is no ground.
    options = {"locate": "depth", "depth": f"{RESULTS}/depth", "target_frame": probe.front.frame_id}
    picture, squares = scene("yolov8", ("red", 1, 1), ("green", 4, 2), ("blue", 6, 1))  # clear of the border
    objects = probe.listen(Detection3DArray, "/detector/objects")
    with NodeProcess(model=models["segment"], **probe.options, **options) as second:
        second.wait_for_log("Active.", 300)
        with probe.front.streaming(picture):
            found = wait_for(lambda: [each for each in objects if len(each.detections) == 3], "three objects")[0]
    timer.cancel()
    for each in found.detections:
        box, at = squares.xyxy[LABELS.index(each.results[0].hypothesis.class_id)], each.bbox.center.position
        assert NEAR < at.z < NEAR + 0.3  # a square is 0.32 m wide, and taken to be as deep
        np.testing.assert_allclose(np.array([at.x, at.y]) / at.z * FOCAL + CENTRE, (box[:2] + box[2:]) / 2, atol=3)

    reload(probe, models["pose"], ["keypoints"])
    wait_for(lambda: not infos.get_subscription_count(), "the end of the subscription to CameraInfo")
