import numpy as np
import pytest

from tkdnn_ros import Detections
from tkdnn_ros.perception.matching import match_boxes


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
