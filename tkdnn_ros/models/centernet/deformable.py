"""Modulated deformable convolution (DCNv2) in standard operators."""

import numpy as np

from tkdnn_ros.models.exported import Floats
from tkdnn_ros.models.exported_graph import ExportedGraph, Map

_TAPS = 9


def deformable(graph: ExportedGraph, name: str, source: Map, filters: int) -> Map:
    """3x3, with its batch norm and ReLU: one GridSample reads all nine taps, and a 1x1 convolution weighs them."""
    _, channels, height, width = source
    guide = f"{name}-conv_offset_mask"
    kernel, bias = graph.weights(guide, (3 * _TAPS, channels, 3, 3), norm=False, bias=True)
    # The file has a (y, x) for each tap and then the masks. GridSample takes (x, y).
    order = np.concatenate([np.arange(2 * _TAPS) ^ 1, np.arange(2 * _TAPS, 3 * _TAPS)])
    graph.conv(guide, source.name, kernel[order], bias[order], pads=[1] * 4)

    shifts = graph.channels(f"{name}/shifts", guide, 0, 2 * _TAPS)
    shifts = graph.reshape(f"{name}/by_tap", shifts, _TAPS, 2, height * width)
    shifts = graph.node("Transpose", f"{name}/pairs", shifts, perm=[0, 1, 3, 2])
    shifts = graph.reshape(f"{name}/stacked", shifts, _TAPS * height, width, 2)
    pixel = graph.constant(f"{name}/pixel", np.array([2 / width, 2 / height], np.float32))
    shifts = graph.node("Mul", f"{name}/scaled", shifts, pixel)
    grid = graph.node("Add", f"{name}/grid", shifts, graph.constant(f"{name}/taps", _resting_grid(height, width)))
    samples = graph.node(
        "GridSample", f"{name}/samples", source.name, grid, mode="bilinear", padding_mode="zeros", align_corners=0
    )

    mask = graph.node("Sigmoid", f"{name}/mask", graph.channels(f"{name}/gates", guide, 2 * _TAPS, 3 * _TAPS))
    mask = graph.reshape(f"{name}/mask_stacked", mask, 1, _TAPS * height, width)
    samples = graph.node("Mul", f"{name}/masked", samples, mask)
    columns = graph.reshape(f"{name}/columns", samples, channels * _TAPS, height, width)
    kernel, bias = graph.weights(name, (filters, channels, 3, 3), norm=True, bias=True)
    graph.conv(name, columns, kernel.reshape(filters, -1, 1, 1), bias)
    return graph.relu(Map(name, filters, height, width))


def _resting_grid(height: int, width: int) -> Floats:
    """Where each tap of an ordinary convolution reads, from -1 to 1: (1, taps * height, width, 2)."""
    tap_row, tap_column, row, column = np.indices((3, 3, height, width))
    x = (2 * (column + tap_column - 1) + 1) / width - 1
    y = (2 * (row + tap_row - 1) + 1) / height - 1
    return np.stack([x, y], axis=-1).reshape(1, _TAPS * height, width, 2).astype(np.float32)
