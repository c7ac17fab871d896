"""Masks, class maps and depth in a frame's pixels, against `cv2.resize` of the part that is not padding."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from support import heads
from tkdnn_ros.backends.cpu import postprocess
from tkdnn_ros.backends.engine_check import measure_mismatch
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.model import Preprocess

WIDTH, HEIGHT = 300, 150
FRAME = Frame.from_array(np.zeros((HEIGHT, WIDTH), np.uint8))


def result_of(model, outputs, resize="stretch", **options):
    model = heads.model_of(model.head, Preprocess(heads.SIDE, heads.SIDE, resize))
    return postprocess(outputs, model, heads.select(model, **options), FRAME)


def resized(planes, interpolation=cv2.INTER_LINEAR):
    return np.stack([cv2.resize(plane, (WIDTH, HEIGHT), interpolation=interpolation) for plane in planes])


@pytest.mark.parametrize("make", [heads.class_logits, heads.one_class_logits, heads.class_probabilities_last])
def test_scores_are_resized_before_the_best_class_is_chosen(make):
    model, outputs = heads.sample(make)
    layout, found = model.head.map, result_of(model, outputs)
    likelihood = resized(outputs["map"].transpose(2, 0, 1) if layout.is_channels_last else outputs["map"])
    if make is heads.class_logits:
        likelihood = np.exp(likelihood) / np.exp(likelihood).sum(axis=0)
    elif make is heads.one_class_logits:
        likelihood = 1 / (1 + np.exp([likelihood[0], -likelihood[0]]))
    assert (found.class_map != likelihood.argmax(axis=0)).mean() < 1e-4
    np.testing.assert_allclose(found.confidence, 255 * likelihood.max(axis=0), atol=0.51)


def test_class_numbers_are_never_blended():
    model, outputs = heads.sample(heads.class_numbers)
    found = result_of(model, outputs)
    np.testing.assert_array_equal(found.class_map, outputs["map"][0].repeat(3, axis=0).repeat(5, axis=1))
    assert found.confidence is None


def test_the_padding_of_a_letterbox_never_reaches_the_depth():
    model, outputs = heads.sample(heads.inverse_depth)
    outputs["map"][:, :16] = outputs["map"][:, 48:] = np.nan
    inverse = resized(outputs["map"][:, 16:48])[0] * 9.99 + 0.01
    found = result_of(model, outputs, "letterbox")
    np.testing.assert_allclose(1 / found.depth, inverse.clip(0), atol=1e-3)
    assert np.isinf(found.depth).any() and not found.depth_is_metric and not found.non_finite


def test_a_mask_is_where_its_resized_logits_are_positive_inside_its_box():
    model, outputs = heads.sample(heads.prototype_masks)
    outputs["out"][4:9] = 0
    outputs["out"][4, :8] = np.linspace(0.9, 0.5, 8)
    found = result_of(model, outputs, nms_iou=1.0)
    logits = resized(np.einsum("cn,chw->nhw", outputs["out"][9:, :8], outputs["map"]))
    (y, x), (x1, y1, x2, y2) = np.indices((HEIGHT, WIDTH)), found.xyxy.T[..., None, None]
    is_wrong = np.asarray(found.mask) != (logits > 0) & (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
    assert len(found) == 8 and (np.abs(logits[is_wrong]) < 1e-3).all()


@pytest.mark.parametrize("make", heads.TASKS)
def test_what_is_not_finite_is_left_out_and_counted(make):
    model, outputs = heads.sample(make)
    assert not result_of(model, outputs).non_finite
    heads.spoil({"map": outputs["map"]} if "map" in outputs else {"extras": outputs["out"][9:]})
    found = result_of(model, outputs, max_detections=300)
    assert found.non_finite
    assert all(np.isfinite(column).all() for column in (found.xyxy, found.keypoints, found.xywhr) if column is not None)
    if found.class_map is not None:
        assert (found.class_map == 255).sum() >= found.non_finite
    if found.depth is not None:
        assert np.isnan(found.depth).sum() >= found.non_finite


def test_an_engines_class_numbers_are_judged_by_how_many_differ_and_not_by_how_much():
    model, outputs = heads.sample(heads.class_numbers)
    head, numbers = replace(model.head, class_ids=tuple(range(200))), np.full_like(outputs["map"], 100)
    few = numbers.copy()
    few[:, :5] = 0
    assert not measure_mismatch([{"map": few}], [{"map": numbers}], head, False).fault()
    assert "output map" in measure_mismatch([{"map": numbers + 1}], [{"map": numbers}], head, False).fault()
