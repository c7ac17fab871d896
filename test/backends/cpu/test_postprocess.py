"""The numpy decoder and NMS, against the rules written out one number at a time."""

import math

import cv2
import numpy as np
import pytest

from support import heads
from tkdnn_ros.backends.cpu import best_boxes, decode, postprocess
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.head import Activation, Nms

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
