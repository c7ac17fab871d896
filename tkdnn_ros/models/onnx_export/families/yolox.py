"""YOLOX: a row for each cell of each stride, with activated scores."""

from dataclasses import replace

import numpy as np

from tkdnn_ros.models.head import Activation, Head, grid_priors
from tkdnn_ros.models.onnx_export.families import yolov5
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.tables import best_class_head
from tkdnn_ros.models.preprocess import Preprocess

_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))


def _head(export: Export) -> Head | None:
    table, decoded = export.table(), yolov5.objectness_head(export)
    if table is None or decoded is None:
        return None
    width, height = export.size
    for strides in _STRIDE_SETS:
        grids = [grid_priors(-(-width // step), -(-height // step), (step, step), [(step, step)]) for step in strides]
        if sum(map(len, grids)) == decoded.rows:
            # Exported with --decode_in_inference, x is in pixels. Otherwise it is an offset of a cell or two.
            if table.first_column_peak > width / 2 or table.spans_fractions:
                return decoded
            level = replace(decoded.levels[0], priors=np.concatenate(grids))
            return replace(decoded, levels=(level,), size_activation=Activation.EXP, corners=False)
    return None


def _preprocess(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, resize="letterbox_top_left", channels="bgr", scale=1.0)


FAMILY = Family(
    ("yolox",),
    "[N, 5+C], with a row for each cell at strides 8, 16 and 32",
    _preprocess,
    lambda export: best_class_head(export) or _head(export),
)
