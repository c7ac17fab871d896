"""The messages of objects, as rclpy and rosbags read them."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from support.random_objects import random_objects
from tkdnn_ros import Detections
from tkdnn_ros.bags.results_writer import writing_bag
from tkdnn_ros.messages import topics
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.results import (
    encode_located,
    encode_markers,
    encode_object_states,
    encode_objects,
    encode_obstacles,
)
from tkdnn_ros.perception.objects import LocatedBoxes, Scene

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)


def with_unknown(count, seed, labels):
    """Every third object has no class, and each has its own `speed_std` and `unseen_s`."""
    objects = random_objects(count, seed, labels)
    rows = np.arange(count)
    class_id = np.where(rows % 3 == 1, -1, objects.class_id).astype(np.int32)
    return replace(objects, class_id=class_id, speed_std=0.1 + rows / 7, unseen_s=rows / 3)


OBJECTS = st.builds(with_unknown, st.integers(0, 5), st.integers(0, 99), st.tuples(TEXTS, TEXTS))
POINTS = st.integers(0, 9).map(lambda count: np.arange(3 * count, dtype=np.float32).reshape(-1, 3))
SCENES = st.builds(Scene, st.integers(0, 2 * 10**18), TEXTS, OBJECTS, obstacles=POINTS)
ENCODERS = {
    encode_objects: topics.OBJECTS,
    encode_object_states: topics.CLOUD,
    encode_obstacles: topics.CLOUD,
    encode_markers: topics.MARKERS,
}


def received(encode, scene):
    from rclpy.serialization import deserialize_message

    package, _, name = ENCODERS[encode].split("/")
    return deserialize_message(encode(scene), getattr(importlib.import_module(f"{package}.msg"), name))


def assert_stamped(header, scene):
    assert (header.stamp.sec * 10**9 + header.stamp.nanosec, header.frame_id) == (scene.stamp_ns, scene.frame_id)


def xyz(vector):
    return [vector.x, vector.y, vector.z]


def assert_posed(pose, position, heading):
    assert xyz(pose.position) == position.tolist()
    forward = Rotation.from_quat([*xyz(pose.orientation), pose.orientation.w]).apply([1, 0, 0])
    np.testing.assert_allclose(forward, [np.cos(heading), np.sin(heading), 0], atol=1e-12)


def points_of(cloud):
    """Reads a cloud by what it says of itself."""
    formats = {cloud.fields[0].FLOAT32: "<f4", cloud.fields[0].UINT32: "<u4"}
    layout = {each.name: (formats[each.datatype], each.offset) for each in cloud.fields}
    assert np.dtype(layout).itemsize == cloud.point_step and {each.count for each in cloud.fields} == {1}
    assert (cloud.height, cloud.is_bigendian, cloud.is_dense) == (1, False, True)
    assert cloud.row_step == len(cloud.data) == cloud.width * cloud.point_step
    return np.frombuffer(bytes(cloud.data), layout)


@pytest.mark.ros
@given(SCENES)
def test_objects(scene):
    message, objects = received(encode_objects, scene), scene.objects
    assert_stamped(message.header, scene)
    assert [entry.id for entry in message.detections] == [f"{number}" for number in objects.id]
    for row, entry in enumerate(message.detections):
        (result,) = entry.results
        assert entry.header == message.header
        assert result.hypothesis.class_id == ("unknown" if row % 3 == 1 else objects.labels[objects.class_id[row]])
        assert result.hypothesis.score == objects.score[row]
        assert_posed(entry.bbox.center, objects.position[row], objects.heading[row])
        assert result.pose.pose == entry.bbox.center
        assert xyz(entry.bbox.size) == objects.size[row].tolist()
        np.testing.assert_array_equal(result.pose.covariance.reshape(6, 6), np.pad(objects.covariance[row], (0, 3)))


@pytest.mark.ros
@given(SCENES)
def test_object_states(scene):
    message, objects = received(encode_object_states, scene), scene.objects
    assert_stamped(message.header, scene)
    points = points_of(message)
    assert " ".join(points.dtype.names) == "x y z vx vy vz size_x size_y size_z score id class_id speed_std unseen_s"
    floats = np.float32([*objects.position.T, *objects.velocity.T, *objects.size.T, objects.score])
    class_ids = [4294967295 if number < 0 else number for number in objects.class_id.tolist()]
    columns = [*floats, objects.id, class_ids, *np.float32([objects.speed_std, objects.unseen_s])]
    for name, expected in zip(points.dtype.names, columns, strict=True):
        np.testing.assert_array_equal(points[name], expected)


@pytest.mark.ros
@given(st.integers(0, 5), TEXTS, st.tuples(TEXTS, TEXTS))
def test_located(count, frame_id, labels):
    from rclpy.serialization import deserialize_message
    from vision_msgs.msg import Detection2DArray

    objects = random_objects(count, labels=labels)
    corners = np.float32([[10, 20, 40, 80]] * count).reshape(-1, 4) + np.float32(np.arange(count))[:, None]
    boxes = Detections(corners, objects.score.astype(np.float32), objects.class_id, labels)
    ids = np.where(np.arange(count) == 1, -1, objects.id)
    position = np.where(np.arange(count)[:, None] == 2, np.nan, objects.position)
    located = LocatedBoxes(frame_id, ids, position, objects.covariance, np.zeros(count))
    message = deserialize_message(encode_located(12_500_000_000, boxes, located), Detection2DArray)
    assert_stamped(message.header, Scene(12_500_000_000, frame_id, objects))
    assert [entry.id for entry in message.detections] == ["" if number < 0 else f"{number}" for number in ids]
    for row, entry in enumerate(message.detections):
        (result,) = entry.results
        box = entry.bbox
        assert entry.header == message.header
        assert (result.hypothesis.class_id, result.hypothesis.score) == (boxes.class_name[row], boxes.score[row])
        assert (box.center.position.x, box.center.position.y, box.size_x, box.size_y) == (25 + row, 50 + row, 30, 60)
        np.testing.assert_array_equal(xyz(result.pose.pose.position), position[row])
        assert result.pose.pose.orientation.w == 1
        np.testing.assert_array_equal(result.pose.covariance.reshape(6, 6), np.pad(objects.covariance[row], (0, 3)))


@pytest.mark.ros
@given(SCENES)
def test_obstacles(scene):
    message = received(encode_obstacles, scene)
    assert_stamped(message.header, scene)
    expected = scene.obstacles
    np.testing.assert_array_equal(np.column_stack([points_of(message)[axis] for axis in "xyz"]), expected)


@pytest.mark.ros
@given(SCENES)
def test_markers_replace_the_last_ones_and_expire(scene):
    (clear, *shown), objects = received(encode_markers, scene).markers, scene.objects
    assert (clear.action, clear.ns) == (clear.DELETEALL, "")
    by_key = {(marker.ns, marker.id): marker for marker in shown}
    assert len(by_key) == len(shown) == 2 * len(objects) + objects.velocity.any(axis=1).sum()
    for marker in shown:
        assert_stamped(marker.header, scene)
        assert (marker.action, marker.lifetime.sec) == (marker.ADD, 1) and marker.color.a > 0
    for row, number in enumerate(objects.id.tolist()):
        box, label = by_key["boxes", number], by_key["labels", number]
        assert (box.type, xyz(box.scale)) == (box.CUBE, objects.size[row].tolist())
        assert_posed(box.pose, objects.position[row], objects.heading[row])
        assert (label.type, label.text) == (label.TEXT_VIEW_FACING, f"{objects.class_name[row]} #{number}")
        assert label.pose.position.z > box.pose.position.z + box.scale.z / 2 and label.scale.z > 0
        if objects.velocity[row].any():
            arrow = by_key["velocities", number]
            assert_posed(arrow.pose, objects.position[row], 0)
            assert (arrow.type, *map(xyz, arrow.points)) == (arrow.ARROW, [0, 0, 0], objects.velocity[row].tolist())


@pytest.mark.parametrize("encode", ENCODERS)
@pytest.mark.parametrize("count", [0, 4])
def test_a_bag_describes_each_message_fully(tmp_path, encode, count):
    """Read by the bag's own definitions, as Foxglove does, and written again, it is the same to the byte."""
    from rosbags.highlevel import AnyReader

    data = encode(Scene(12_500_000_000, "odom", random_objects(count), obstacles=np.ones((count, 3), np.float32)))
    with writing_bag(tmp_path / "bag") as bag:
        bag.add_topic("/topic", ENCODERS[encode])
        bag.write("/topic", 1, data)
    with AnyReader([tmp_path / "bag"]) as reader:
        ((connection, _, stored),) = reader.messages()
        message = reader.deserialize(stored, connection.msgtype)
        assert bytes(reader.typestore.serialize_cdr(message, connection.msgtype)) == data


@pytest.mark.ros
@pytest.mark.parametrize("name", [topics.OBJECTS, topics.CLOUD, topics.MARKERS, topics.TRANSFORMS, topics.CAMERA_INFO])
def test_bags_have_the_type_hashes_of_the_installed_messages(name):
    from ament_index_python import get_package_share_directory

    package, rest = name.split("/", 1)
    description = Path(get_package_share_directory(package)) / f"{rest}.json"
    if not description.exists():
        pytest.skip("this release of ROS 2 has no type hashes")
    hashes = {entry["type_name"]: entry["hash_string"] for entry in json.loads(description.read_text())["type_hashes"]}
    assert typestore().hash_rihs01(name) == hashes[name]
