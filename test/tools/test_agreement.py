from dataclasses import replace

import numpy as np
import pytest

from tkdnn_ros import Detections
from tkdnn_ros.backends.interface import NmsConfig
from tkdnn_ros.images.masks import Masks, Patch
from tkdnn_ros.tools.agreement import measure_agreement

SELECTION = NmsConfig(0.3, 0.45, 100, np.zeros(1, np.int32))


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


def agreement_of(boxed, **columns):
    """Each column is a pair: the reference's, and the candidate's."""
    pair = tuple(replace(boxed, **{name: both[side] for name, both in columns.items()}) for side in (0, 1))
    return measure_agreement([pair], SELECTION)


def test_masks_that_overlap_less_than_their_boxes_set_the_loss():
    masks = [Masks([Patch.of(np.ones((10, 40), bool), left, 5)], 100, 100) for left in (0, 10)]
    figures = agreement_of(boxes((0, 100, 0.9)), mask=masks).to_json()
    assert (figures["iou"], figures["mask_iou"], figures["loss"]) == pytest.approx((1, 30 / 50, 20 / 50))


def test_a_keypoint_costs_its_shift_over_half_the_box_unless_it_is_unseen():
    points = np.array([[[[10, 10, 1], [50, 50, 1], [0, 0, 0]]], [[[16, 18, 1], [50, 50, 0.7], [90, 90, 0]]]], "f4")
    assert agreement_of(boxes((0, 100, 0.9)), keypoints=points).likeness == pytest.approx(1 - (10 / 50 + 0.3) / 2)


def test_a_lost_class_of_one_per_cent_costs_far_more_than_its_pixels():
    maps = np.zeros((2, 10, 10), np.uint8)
    maps[0, 0, 0] = 5
    figures = agreement_of(boxes(), class_map=maps, confidence=[maps[1], maps[1] + 51]).to_json()
    assert figures == pytest.approx({"class_iou": 0.9, "loss": 0.1, "score_drift": 0.2})


def test_depth_is_compared_by_ratio_and_a_hole_on_one_side_counts_in_full():
    depth = np.array([[[1, 10, np.nan, np.nan]], [[2, 8, 3, np.nan]]], np.float32)
    assert agreement_of(boxes(), depth=depth).likeness == pytest.approx((0.5 + 0.8 + 0 + 1) / 4)
