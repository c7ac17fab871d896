"""Our CDR against rclpy's serialiser and deserialiser."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.ros import image_message, values_of
from tkdnn_ros.detections import Attribute, Detections, Timing
from tkdnn_ros.messages import results
from tkdnn_ros.messages.results import DiagnosticLevel, Header

pytestmark = pytest.mark.ros

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
HEADERS = st.builds(Header, st.integers(-(2**31), 2**31 - 1), st.integers(0, 10**9 - 1), TEXTS)
BOXES = st.lists(
    st.tuples(st.tuples(*[st.floats(0, 8192, width=32)] * 4), st.floats(0, 1, width=32), TEXTS), max_size=5
)


def ros_header(header):
    from builtin_interfaces.msg import Time
    from std_msgs.msg import Header as RosHeader

    return RosHeader(stamp=Time(sec=header.sec, nanosec=header.nanosec), frame_id=header.frame_id)


def assert_encodes(ours, message):
    from rclpy.serialization import deserialize_message, serialize_message

    assert deserialize_message(ours, type(message)) == message
    # rclpy leaves padding as it finds it, and may overshoot the length.
    theirs = serialize_message(message)
    assert len(ours) <= len(theirs)
    assert all(our in (their, 0) for our, their in zip(ours, theirs, strict=False))


def detections_of(boxes, **stages):
    xyxy, scores, names = zip(*boxes, strict=True) if boxes else ((), (), ())
    columns = (np.array(xyxy, np.float32).reshape(-1, 4), np.array(scores, np.float32), np.arange(len(names)))
    return Detections(*columns, names, Timing(**stages))


@given(
    HEADERS,
    BOXES,
    st.none() | st.lists(st.just(-1) | st.integers(0, 2**40), min_size=5, max_size=5),
    st.none() | st.lists(st.none() | st.builds(Attribute, TEXTS, st.floats(0, 1)), min_size=5, max_size=5),
)
def test_detections(header, boxes, ids, attributes):
    from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

    expected = Detection2DArray(header=ros_header(header))
    for (x1, y1, x2, y2), score, name in boxes:
        entry = Detection2D(header=expected.header, results=[ObjectHypothesisWithPose()])
        entry.results[0].hypothesis.class_id, entry.results[0].hypothesis.score = name, score
        entry.bbox.center.position.x, entry.bbox.center.position.y = (x1 + x2) / 2, (y1 + y2) / 2
        entry.bbox.size_x, entry.bbox.size_y = x2 - x1, y2 - y1
        expected.detections.append(entry)
    detections = detections_of(boxes)
    if ids:
        detections = replace(detections, track_id=np.array(ids[: len(boxes)], np.int64))
        for entry, number in zip(expected.detections, ids, strict=False):
            entry.id = "" if number == -1 else f"{number}"
    if attributes:
        detections = replace(detections, attribute=np.array(attributes[: len(boxes)], object))
        for entry, attribute in zip(expected.detections, attributes, strict=False):
            if attribute:
                entry.results.append(ObjectHypothesisWithPose())
                entry.results[1].hypothesis.class_id = attribute.class_name
                entry.results[1].hypothesis.score = attribute.score
    assert_encodes(results.encode_detections(header, detections), expected)


@given(HEADERS, st.lists(TEXTS, max_size=5), st.floats(0, 1, width=32))
def test_label_info(header, labels, threshold):
    from vision_msgs.msg import LabelInfo, VisionClass

    classes = [VisionClass(class_id=number, class_name=name) for number, name in enumerate(labels)]
    expected = LabelInfo(header=ros_header(header), class_map=classes, threshold=threshold)
    assert_encodes(results.encode_label_info(header, labels, threshold), expected)


@given(
    HEADERS,
    st.lists(
        st.builds(
            results.DiagnosticStatus,
            TEXTS,
            st.dictionaries(TEXTS, TEXTS, max_size=3),
            st.sampled_from(DiagnosticLevel),
            TEXTS,
            TEXTS,
        )
    ),
)
def test_diagnostics(header, statuses):
    from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

    expected = [
        DiagnosticStatus(
            level=getattr(DiagnosticStatus, status.level.name),
            name=status.name,
            message=status.message,
            hardware_id=status.hardware_id,
            values=[KeyValue(key=key, value=value) for key, value in status.values.items()],
        )
        for status in statuses
    ]
    assert_encodes(
        results.encode_diagnostics(header, statuses), DiagnosticArray(header=ros_header(header), status=expected)
    )


@given(HEADERS, st.integers(1, 9), st.integers(1, 9))
def test_image(header, width, height):
    pixels = np.random.default_rng(0).integers(1, 256, (height, width, 3), np.uint8)
    assert_encodes(results.encode_bgr_image(header, pixels), image_message(pixels, header=ros_header(header)))


@given(HEADERS, TEXTS, st.floats(0, 1e6), st.integers(0, 10**6))
def test_timing_is_laid_out_as_any_diagnostics(header, name, total_ms, dropped):
    from diagnostic_msgs.msg import DiagnosticArray
    from rclpy.serialization import deserialize_message

    data = results.encode_timing(
        header, name, detections_of([]), queue_ms=0, total_ms=total_ms, age_ms=0, dropped=dropped
    )
    message = deserialize_message(data, DiagnosticArray)
    assert_encodes(data, message)
    (status,) = message.status
    assert (message.header, status.name, status.hardware_id) == (ros_header(header), name, "")
    assert (values_of(status)["total_ms"], values_of(status)["dropped"]) == (f"{total_ms:.3f}", str(dropped))


def test_timing_puts_each_figure_under_its_key():
    from diagnostic_msgs.msg import DiagnosticArray
    from rclpy.serialization import deserialize_message

    detections = detections_of([], upload_ms=2, preprocess_ms=3, inference_ms=4, postprocess_ms=5, batch_size=7)
    data = results.encode_timing(
        Header(1, 2, "a"), "front", detections, queue_ms=1, total_ms=6, age_ms=math.nan, dropped=8
    )
    (status,) = deserialize_message(data, DiagnosticArray).status
    stages = ("queue", "upload", "preprocess", "inference", "postprocess", "total")
    expected = {f"{stage}_ms": f"{number}.000" for number, stage in enumerate(stages, 1)}
    assert values_of(status) == expected | {
        "age_ms": "nan",
        "batch_size": "7",
        "dropped": "8",
        "level": 0,
        "message": "",
    }


@pytest.mark.parametrize(
    ("name", "upstream"),
    [
        ("Detection2DArray", "RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968"),
        ("LabelInfo", "RIHS01_3d37df4015cdf660cc851c51897f2acd957e1ca6205ba0a99aebffb9406b0783"),
    ],
)
def test_vision_msgs_has_the_type_hashes_of_upstream_4_1_1(name, upstream):
    from ament_index_python import get_package_share_directory

    description = Path(get_package_share_directory("vision_msgs")) / "msg" / f"{name}.json"
    if not description.parent.joinpath("Point2D.json").exists():
        pytest.skip("this release of ROS 2 has no type hashes")
    hashes = {entry["type_name"]: entry["hash_string"] for entry in json.loads(description.read_text())["type_hashes"]}
    assert hashes[f"vision_msgs/msg/{name}"] == upstream
