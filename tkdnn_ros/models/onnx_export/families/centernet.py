"""CenterNet: maps of heat, sizes and offsets, in which the graph is made to find the peaks."""

import re
from typing import TYPE_CHECKING

from tkdnn_ros.models.centernet.head import STRIDE, centernet_head, centernet_preprocess
from tkdnn_ros.models.head import Head
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.survey import Output

if TYPE_CHECKING:
    import onnx

_PEAKS_OPSET = 11
_NAMES = ("hm|heat", "wh|size", "reg|off")
"""Sizes and offsets have one shape, so only their names tell them apart."""


def _maps(export: Export) -> list[Output]:
    """Heat, size and offset; or nothing."""
    grid = (export.size[1] // STRIDE, export.size[0] // STRIDE)
    maps = [output for output in export.outputs if output.shape[1:] == grid]
    named = [[output for output in maps if re.search(name, output.name, re.IGNORECASE)] for name in _NAMES]
    if len(export.outputs) != 3 or any(len(found) != 1 for found in named):
        return []
    heat, size, offset = (found[0] for found in named)
    return [heat, size, offset] if size.shape[0] == offset.shape[0] == 2 else []


def _head(export: Export) -> Head | None:
    maps = _maps(export)
    return centernet_head(export.size, maps[0].shape[0]) if maps else None


def _find_peaks(model: "onnx.ModelProto", export: Export) -> None:
    from tkdnn_ros.models.centernet.peaks import append_peaks
    from tkdnn_ros.models.onnx_export.opset import raise_opset

    raise_opset(model, _PEAKS_OPSET, "the search for peaks")
    heat, size, offset = _maps(export)
    classes, rows, columns = heat.shape
    append_peaks(model, heat.name, size.name, offset.name, (classes, rows, columns), heat.is_activated)


FAMILY = Family(
    ("centernet",),
    "three maps at stride 4, named hm [C, H, W], wh [2, H, W] and reg [2, H, W]",
    lambda width, height: centernet_preprocess((width, height)),
    _head,
    _find_peaks,
)
