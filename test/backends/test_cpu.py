"""The numpy twins of the kernels, against the rules written out one number at a time."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest

from support import heads
from tkdnn_ros.backends.cpu import best_boxes, decode, postprocess, preprocess_frame
from tkdnn_ros.backends.engine_check import measure_mismatch
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.head import Activation, Nms
from tkdnn_ros.models.model import Preprocess

IMAGE = np.random.default_rng(0).integers(0, 256, (75, 131, 3), np.uint8)


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_stretch_equals_opencvs_blob(channels):
    preprocess = Preprocess(64, 48, channels=channels, scale=1.0, mean=(10, 20, 30), std=(128,))
    blob = cv2.dnn.blobFromImage(IMAGE, 1 / 128, (64, 48), (10, 20, 30), swapRB=channels == "rgb")
    np.testing.assert_allclose(preprocess_frame(Frame.from_array(IMAGE), preprocess), blob[0], atol=1e-6)


@pytest.mark.parametrize(
    ("resize", "size", "inside"),
    [
        ("letterbox", (131, 75), np.s_[13:50, :]),  # 36.6 rows round to 37, and 13.5 above floor to 13
        ("letterbox", (75, 131), np.s_[:, 13:50]),
        ("letterbox_top_left", (131, 75), np.s_[:36, :]),
        ("letterbox", (4000, 1), np.s_[31:32, :]),
    ],
)
def test_letterbox_keeps_the_shape_and_pads_the_rest(resize, size, inside):
    white = Frame.from_array(np.full(size[::-1], 255, np.uint8))
    expected = np.full((64, 64), 114.0)
    expected[inside] = 255
    np.testing.assert_array_equal(preprocess_frame(white, Preprocess(64, 64, resize, "gray", scale=1.0)), [expected])


def test_a_half_precision_target_gets_the_rounded_values():
    frame, preprocess = Frame.from_array(IMAGE), Preprocess(64, 64, "letterbox")
    half = preprocess_frame(frame, preprocess, out=np.empty(preprocess.shape, np.float16))
    np.testing.assert_array_equal(half, preprocess_frame(frame, preprocess).astype(np.float16))


FUNCTIONS = {
    Activation.NONE: lambda value: value,
    Activation.SIGMOID: lambda value: 1 / (1 + math.exp(-value)),
    Activation.EXP: math.exp,
    Activation.SQUARE: lambda value: value**2,
}
WIDE = Frame.from_array(np.zeros((128, 256), np.uint8))  # halved, with 32 px of padding above


def every_candidate(head, outputs):
    for level in head.levels:
        for row, (x, y, step_x, step_y, base_w, base_h) in enumerate(level.priors.tolist()):

            def at(view, channel=0, place=divmod(row, level.cells)):  # noqa: B008
                index = place[0] * view.anchor_stride + place[1] * view.cell_stride + channel * view.channel_stride
                return float(outputs[view.output].flat[view.offset + index])

            t = [at(level.boxes, channel) for channel in range(4)]
            if head.corners:
                box = (x + step_x * t[0], y + step_y * t[1], x + step_x * max(t[0::2]), y + step_y * max(t[1::2]))
            else:
                centre, size = FUNCTIONS[head.centre_activation], FUNCTIONS[head.size_activation]
                x, y = x + step_x * centre(t[0]), y + step_y * centre(t[1])
                w, h = base_w * size(head.size_gain * t[2]), base_h * size(head.size_gain * t[3])
                box = (x - w / 2, y - h / 2, x + w / 2, y + h / 2)
            if level.class_index:
                yield at(level.scores), head.class_ids[int(at(level.class_index))], box
                continue
            objectness = FUNCTIONS[head.objectness_activation](at(level.objectness)) if level.objectness else 1
            raw = [at(level.scores, channel) for channel in range(len(head.class_ids))]
            for class_id, value in zip(head.class_ids, raw, strict=True):
                if head.score_activation is Activation.SOFTMAX:
                    yield objectness * math.exp(value) / sum(map(math.exp, raw)), class_id, box
                else:
                    yield objectness * FUNCTIONS[head.score_activation](value), class_id, box


def overlap(a, b, head):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    iou = shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)
    distance = math.hypot(a[0] + a[2] - b[0] - b[2], a[1] + a[3] - b[1] - b[3]) / 2
    diagonal = math.hypot(max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1]))
    return {Nms.NONE: 0, Nms.IOU: iou, Nms.DIOU: iou - (distance / diagonal) ** (2 * head.nms_beta)}[head.nms]


@pytest.mark.parametrize("make", heads.ALL)
def test_boxes_follow_the_description(make):
    model, outputs = heads.sample(make)
    passing = [found for found in every_candidate(model.head, outputs) if found[0] >= 0.4 and found[1] >= 0]
    kept = []
    for score, class_id, box in sorted(passing, key=lambda found: -found[0])[: model.head.max_candidates]:
        if not any(other[1] == class_id and overlap(other[2], box, model.head) > 0.45 for other in kept):
            kept.append((score, class_id, box))
    scores, class_ids, boxes = zip(*kept[:100], strict=True)

    result = postprocess(outputs, model, heads.select(model, threshold=0.4), WIDE)

    assert result.class_id.tolist() == list(class_ids)
    np.testing.assert_allclose(result.score, scores, atol=1e-6)
    in_source = np.clip((np.array(boxes) - [0, 32, 0, 32]) * 2, 0, [256, 128, 256, 128])
    np.testing.assert_allclose(result.xyxy, in_source, atol=1e-3)


def test_nms_agrees_with_opencv():
    model, outputs = heads.sample(heads.planar, classes=3)
    nms_config = heads.select(model, threshold=0.05, max_detections=1000)
    found = decode(outputs, model.head, nms_config)
    xywh = np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]])
    expected = set()
    for class_id in range(3):
        own = np.flatnonzero(found.class_id == class_id)
        expected |= set(own[np.ravel(cv2.dnn.NMSBoxes(xywh[own].tolist(), found.score[own].tolist(), 0, 0.45))])
    assert 100 < len(expected) < len(found.score) - 100
    assert set(best_boxes(found, model.head, nms_config)) == expected


def test_classes_apply_before_max_detections():
    model, outputs = heads.sample(heads.planar)
    result = postprocess(outputs, model, heads.select(model, classes=("class7",), max_detections=5), WIDE)
    assert result.class_name == ["class7"] * 5


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("channel", [2, 4, 6], ids=["box", "objectness", "score"])
def test_a_non_finite_prediction_is_dropped_and_counted(channel, value):
    model, outputs = heads.sample(heads.planar, classes=2, grids=(2,))
    outputs["grid2"][:] = 0
    outputs["grid2"][0, channel, 0, 0] = value
    result = postprocess(outputs, model, heads.select(model, threshold=0.2, nms_iou=1), WIDE)
    assert (len(result), result.non_finite) == (2 * 11, 1)
    assert np.isfinite(result.xyxy).all()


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
