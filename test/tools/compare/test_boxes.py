import cv2
import numpy as np
import pytest

from support.bags import detections_of
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.tools.compare.boxes import BoxFilter, compare_boxes
from tkdnn_ros.tools.compare.tolerances import Tolerances

FILTER = BoxFilter(threshold=0.3, nms_iou=0.45, max_detections=3)


def box(x=0, score=0.8, name="person", side=100):
    """Two of them that are 100 px wide and `x` apart have an IoU of (100 - x) / (100 + x)."""
    return name, score, (x, 0, x + side, side)


CASES = {
    "jitter": ([box()], [box(2, 0.77)], ["same"]),
    "darknet's spelling": ([box(name="sofa")], [box(name="couch")], ["same"]),
    "a pixel, in a tiny box": ([box(side=6)], [box(1, side=6)], ["same"]),
    "shifted": ([box()], [box(10)], ["moved"]),
    "new score": ([box()], [box(score=0.7)], ["rescored"]),
    "no score": ([box()], [box(score=float("nan"))], ["rescored"]),
    "gone": ([box()], [], ["missed"]),
    "elsewhere": ([box()], [box(60)], ["missed", "extra"]),
    "another class": ([box()], [box(name="dog")], ["missed", "extra"]),
    "crosses the threshold": ([box(score=0.34)], [], ["borderline"]),
    "well over the threshold": ([box(score=0.36)], [], ["missed"]),
    "NMS kept the rival": ([box()], [box(36, 0.79)], ["moved", "moved"]),
    "NMS just spared a second box": ([box(), box(39, 0.6)], [box()], ["same", "moved"]),
    "a weaker box suppresses none": ([box(score=0.5), box(39, 0.9)], [box(score=0.5)], ["same", "missed"]),
    "crosses max_detections": (
        [box(0), box(200), box(400, 0.6)],
        [box(0), box(200), box(600, 0.6)],
        ["same", "same", "borderline", "borderline"],
    ),
    "the last of a full frame, where the other has room": (
        [box(0), box(200), box(400, 0.6)],
        [box(0), box(200)],
        ["same", "same", "missed"],
    ),
    "a sure box in a full frame": (
        [box(0), box(200), box(400)],
        [box(0), box(200), box(600)],
        ["same", "same", "missed", "extra"],
    ),
}


@pytest.mark.parametrize(("reference", "candidate", "statuses"), CASES.values(), ids=CASES)
def test_each_boxs_status_and_its_mirror_image(reference, candidate, statuses):
    def judge(first, second):
        found = compare_boxes(detections_of(first), detections_of(second), (FILTER, FILTER), Tolerances())
        return [each.status.value for each in found]

    assert judge(reference, candidate) == statuses
    mirrored = [{"missed": "extra", "extra": "missed"}.get(status, status) for status in statuses]
    assert sorted(judge(candidate, reference)) == sorted(mirrored)


@pytest.mark.parametrize(
    ("own", "boxes"),
    [
        (BoxFilter(0.78, 0.45, 3), [box(300)]),
        (BoxFilter(0.3, 0.1, 3), [box(70)]),
        (BoxFilter(0.3, 0.45, 2), [box(300, 0.6)]),
    ],
    ids=["threshold", "nms_iou", "max_detections"],
)
def test_one_sides_own_settings_excuse_nothing_that_the_other_would_have_shown(own, boxes):
    for filters in ((own, FILTER), (FILTER, own)):
        found = compare_boxes(detections_of([box(), *boxes]), detections_of([box()]), filters, Tolerances())
        assert [each.status.value for each in found] == ["same", "missed"]


@pytest.mark.parametrize("value", [-0.1, 5, float("nan"), None, "1"])
def test_a_bad_tolerance_is_refused(value):
    with pytest.raises(TkdnnError, match="max_moved cannot be"):
        Tolerances(max_moved=value)


def test_rounding_before_nms_only_ever_moves_boxes():
    """In a crowd, one flip between near-equal boxes changes which weaker ones survive."""
    random = np.random.default_rng(0)
    limits = BoxFilter(threshold=0.3, nms_iou=0.45, max_detections=100)

    def detect(xywh, scores):
        xywh, scores = xywh + random.uniform(-0.3, 0.3, xywh.shape), scores + random.uniform(-0.01, 0.01, len(scores))
        kept = np.ravel(cv2.dnn.NMSBoxes(xywh.tolist(), scores.tolist(), limits.threshold, limits.nms_iou)).astype(int)
        return detections_of([("person", scores[at], (*xywh[at, :2], *(xywh[at, :2] + xywh[at, 2:]))) for at in kept])

    seen = set()
    for _ in range(600):
        crowd = np.hstack([random.uniform(0, 60, (25, 2)), random.uniform(60, 120, (25, 2))]), random.random(25)
        seen |= {
            each.status.value for each in compare_boxes(detect(*crowd), detect(*crowd), (limits, limits), Tolerances())
        }
    assert seen == {"same", "moved", "borderline"}
