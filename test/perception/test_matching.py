"""The matching of boxes, and oriented boxes against OpenCV's polygon clipping."""

import cv2
import numpy as np
import pytest

from tkdnn_ros import Detections
from tkdnn_ros.perception.matching import bounds, corners, folded, match_boxes, oriented_iou, pairwise_shared_area


def random_boxes(seed, count, reach=100):
    random = np.random.default_rng(seed)
    columns = (random.uniform(0, reach, (count, 2)), random.uniform(2, 60, (count, 2)), random.uniform(-7, 7, count))
    return np.column_stack(columns).astype(np.float32)


def polygon(box):
    x, y, width, height, radians = box.tolist()
    return cv2.boxPoints(((x, y), (width, height), np.degrees(radians)))


def test_shared_areas_are_opencvs():
    first, second = random_boxes(0, 40), random_boxes(1, 50)
    expected = [[cv2.intersectConvexConvex(polygon(one), polygon(other))[0] for other in second] for one in first]
    assert 0.1 < np.mean(np.array(expected) > 0) < 0.9
    np.testing.assert_allclose(pairwise_shared_area(first, second), expected, atol=0.05)


def test_corners_and_bounds_are_opencvs_at_any_folding_of_the_angle():
    boxes = random_boxes(2, 50)
    expected = np.array([polygon(box) for box in boxes])
    boxes[:, 4] = folded(boxes[:, 4])
    assert np.abs(boxes[:, 4]).max() <= np.pi / 2
    assert np.linalg.norm(corners(boxes)[:, :, None] - expected[:, None], axis=-1).min(axis=1).max() < 1e-3
    np.testing.assert_allclose(bounds(boxes), np.hstack([expected.min(axis=1), expected.max(axis=1)]), atol=1e-3)


@pytest.mark.parametrize(
    ("other", "iou"),
    [
        ((4000, 3000, 40, 10, 0), 1),
        ((4000, 3000, 10, 40, np.pi / 2), 1),
        ((4000, 3000, 40, 10, np.pi / 2), 100 / 700),
        ((4020, 3000, 40, 10, 1e-7), 1 / 3),
        ((4000, 3010, 40, 10, 0), 0),
        ((4001, 3001, 2, 2, 0.7), 4 / 400),
        ((4000, 3000, 0, 0, 0.7), 0),
    ],
)
def test_shared_edges_and_corners_give_the_exact_iou(other, iou):
    box, other = np.float32([4000, 3000, 40, 10, 0]), np.float32(other)
    assert [oriented_iou(box, other), oriented_iou(other, box)] == pytest.approx([iou, iou], abs=1e-5)


def test_boxes_that_are_apart_share_nothing_at_all():
    # With nms_iou at 0, what rounding left over would suppress a box.
    assert not oriented_iou(random_boxes(3, 2000, 10), random_boxes(4, 2000, 10) + np.float32([100, 0, 0, 0, 0])).any()


def boxes(*rows):
    labels = tuple(name for name, _ in rows)
    xyxy = np.array([box for _, box in rows], np.float32).reshape(-1, 4)
    return Detections(xyxy, np.ones(len(rows), np.float32), np.arange(len(rows), dtype=np.int32), labels)


def test_each_box_pairs_once_with_the_best_of_its_class():
    reference = boxes(("sofa", (0, 0, 10, 10)), ("cat", (0, 0, 10, 10)), ("cat", (50, 0, 50, 9)))
    candidate = boxes(
        ("couch", (0, 0, 10, 6)), ("couch", (0, 0, 10, 8)), ("dog", (0, 0, 10, 10)), ("cat", (50, 0, 50, 9))
    )
    matches = match_boxes(reference, candidate)
    assert matches.pairs == [(0, 1, pytest.approx(0.8, abs=1e-3)), (2, 3, pytest.approx(1))]
    assert (matches.missed, matches.extra) == ([1], [0, 2])


def test_an_empty_side_pairs_nothing():
    one = boxes(("cat", (0, 0, 1, 1)))
    assert (match_boxes(one, boxes()).missed, match_boxes(boxes(), one).extra) == ([0], [0])
