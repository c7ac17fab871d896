"""A DETR's empty queries may wander, and nothing else may."""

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


@pytest.mark.parametrize("fault", [move_empty, move_found, wake_empty, lose_found, spoil_empty])
def test_only_a_finite_change_in_an_empty_query_passes(tmp_path, fault):
    path = write_export(tmp_path, "detr")
    model, options = load_model({"model": path, "family": "detr", "model_dir": tmp_path})
    picture, _ = scene("detr", ("red", 1, 0), ("blue", 6, 3))
    reference = model_reference(model, options, [Frame.from_array(picture)])

    class Faulty(CpuRunner):
        def run(self, inputs):
            outputs = super().run(inputs)
            logits, boxes = outputs["logits"][0], outputs["pred_boxes"][0]
            fault(logits, boxes, logits.argmax(axis=1) == logits.shape[1] - 1)
            return outputs

    cell = Cell("detr", "fp16", 1)
    check_cells([cell], Faulty(model.network, options), None, reference)
    assert cell.status == ("pass" if fault is move_empty else "fail"), cell.reason
