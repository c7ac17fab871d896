"""Our reader of boxes, against rosbags' serialiser."""

import numpy as np
import pytest

from tkdnn_ros.bags.results_reader import read_boxes
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.topics import DETECTIONS


def new(name, *fields):
    return typestore().types[name.replace("/", "/msg/")](*fields)


def header(frame_id):
    return new("std_msgs/Header", new("builtin_interfaces/Time", 7, 9), frame_id)


def detection(x, track, *results):
    place = new("geometry_msgs/Point", 1, 2, 3)
    pose = new("geometry_msgs/Pose", place, new("geometry_msgs/Quaternion", 0, 0, 0, 1))
    placed = new("geometry_msgs/PoseWithCovariance", pose, np.ones(36))
    hypotheses = [new("vision_msgs/ObjectHypothesis", *each) for each in results]
    centre = new("vision_msgs/Pose2D", new("vision_msgs/Point2D", x, 20), 0)
    return new(
        "vision_msgs/Detection2D",
        header("f" * x),  # which shifts what follows through each alignment
        [new("vision_msgs/ObjectHypothesisWithPose", each, placed) for each in hypotheses],
        new("vision_msgs/BoundingBox2D", centre, 2, 10),
        track,
    )


def serialised(is_little_endian=True):
    detections = [
        detection(1, "", ("cat", 0.25), ("dog", 0.5)),
        detection(2, "12", ("person", 0.5), ("helmet", 0.75)),
        detection(4, ""),
        detection(7, "3", ("vélo", 1.0)),
    ]
    array = new("vision_msgs/Detection2DArray", header("eye"), detections)
    return bytes(typestore().serialize_cdr(array, DETECTIONS, little_endian=is_little_endian))


@pytest.mark.parametrize("is_little_endian", [True, False])
def test_it_reads_what_rosbags_wrote(is_little_endian):
    found_header, found, ids = read_boxes(memoryview(serialised(is_little_endian)))
    assert (found_header.stamp_ns, found_header.frame_id, ids) == (7_000_000_009, "eye", ("", "12", "", "3"))
    assert found.class_name == ["dog", "person", "", "vélo"]
    assert found.score.tolist() == [0.5, 0.5, 1, 1]
    assert found.xyxy.tolist() == [[x - 1, 15, x + 1, 25] for x in (1, 2, 4, 7)]
    assert [each and each.class_name for each in found.attribute] == [None, "helmet", None, None]


def test_a_message_that_is_cut_off_or_goes_on_is_refused():
    whole = serialised()
    for broken in (*(whole[:length] for length in range(len(whole))), whole + bytes(4)):
        with pytest.raises(BadFrameError, match="no valid vision_msgs"):
            read_boxes(memoryview(broken))
