import numpy as np
import pytest

from tkdnn_ros import Detections
from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.tools.shared.agreement import measure_agreement

SELECTION = Selection(0.3, 0.45, 100, np.zeros(1, np.int32))


def boxes(*rows):
    """Each row is left edge, width and score."""
    xyxy = np.array([[left, 0, left + width, 100] for left, width, _ in rows], np.float32).reshape(-1, 4)
    return Detections(xyxy, np.array([row[2] for row in rows], np.float32), np.zeros(len(rows), np.int32), ("cat",))


def test_the_figures_of_a_worked_example():
    reference, candidate = boxes((0, 100, 0.9), (200, 100, 0.8)), boxes((0, 80, 0.7), (400, 50, 0.6), (600, 50, 0.5))
    agreement = measure_agreement([(reference, candidate)], SELECTION)
    expected = {"recall": 1 / 2, "precision": 1 / 3, "iou": 0.8, "score_drift": 0.2, "loss": (3 + 2 * 0.2) / 5}
    assert agreement.to_json() == pytest.approx({"expected": 2, "reported": 3, **expected}, abs=1e-4)


def test_a_box_that_slips_under_the_threshold_is_drift_and_not_a_miss():
    agreement = measure_agreement([(boxes((0, 100, 0.31)), boxes((0, 100, 0.29), (300, 50, 0.2)))], SELECTION)
    assert (agreement.recall, agreement.precision) == (1, 1)
    assert agreement.score_drift == pytest.approx(0.02, abs=1e-6)


def test_finding_nothing_loses_everything():
    assert measure_agreement([(boxes((0, 100, 0.9)), boxes())], SELECTION).loss == 1
