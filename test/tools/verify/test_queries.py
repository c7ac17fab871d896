"""A DETR's empty queries may wander, whole queries may change places, and nothing else may change."""

import numpy as np
import pytest

from support.toy_onnx import scene, write_export
from tkdnn_ros.backends.cpu.runner import CpuRunner
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.load import load_model
from tkdnn_ros.tools.verify.cell import Cell
from tkdnn_ros.tools.verify.checks import check_cells
from tkdnn_ros.tools.verify.reference import model_reference


def move_empty(logits, boxes, empty):
    boxes[empty] += 0.3


def move_found(logits, boxes, empty):
    boxes[~empty] += 0.3


def wake_empty(logits, boxes, empty):
    logits[empty, 0] = logits.max() + 5


def lose_found(logits, boxes, empty):
    logits[~empty, -1] = logits.max() + 5


def spoil_empty(logits, boxes, empty):
    boxes[empty] = np.nan


def hand_over(logits, boxes, empty):
    pair = [np.argmin(empty), np.argmax(empty)]
    logits[pair], boxes[pair] = logits[pair[::-1]], boxes[pair[::-1]]


def hand_over_and_move(logits, boxes, empty):
    hand_over(logits, boxes, empty)
    boxes[np.argmax(empty)] += 0.3


def swap_only_boxes(logits, boxes, empty):
    boxes[~empty] = boxes[~empty][::-1]


def find_twice(logits, boxes, empty):
    found, spare = np.argmin(empty), np.argmax(empty)
    logits[spare], boxes[spare] = logits[found], boxes[found]


HARMLESS = [move_empty, hand_over]
FAULTS = [move_found, wake_empty, lose_found, spoil_empty, hand_over_and_move, swap_only_boxes, find_twice]


@pytest.mark.parametrize("change", HARMLESS + FAULTS)
def test_only_a_change_that_leaves_the_detections_alone_passes(tmp_path, change):
    path = write_export(tmp_path, "detr")
    model, options = load_model({"model": path, "family": "detr", "model_dir": tmp_path})
    picture, _ = scene("detr", ("red", 1, 0), ("blue", 6, 3))
    reference = model_reference(model, options, [Frame.from_array(picture)])

    class Faulty(CpuRunner):
        def run(self, inputs):
            outputs = super().run(inputs)
            logits, boxes = outputs["logits"][0], outputs["pred_boxes"][0]
            change(logits, boxes, logits.argmax(axis=1) == logits.shape[1] - 1)
            return outputs

    cell = Cell("detr", "fp16", 1)
    check_cells([cell], Faulty(model.network, options), None, reference)
    assert cell.status == ("pass" if change in HARMLESS else "fail"), cell.reason
