"""Reads a network's outputs as its `Head` describes them, in numpy."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.models.head import Activation, Head, Level, Map, View

Floats = NDArray[np.float32]


def read_view(
    outputs: Mapping[str, Floats], level: Level, view: View, rows: NDArray[np.intp], channels: int = 1
) -> Floats:
    """The first `channels` values of some rows of one frame."""
    anchor, cell = np.divmod(rows, level.cells)
    start = view.offset + anchor * view.anchor_stride + cell * view.cell_stride
    indices = start[:, None] + np.arange(channels) * view.channel_stride
    return outputs[view.output].reshape(-1)[indices].astype(np.float32, copy=False)


def read_map(outputs: Mapping[str, Floats], layout: Map) -> Floats:
    """One frame's map, as (channels, height, width)."""
    values = outputs[layout.output].astype(np.float32, copy=False)
    if layout.is_channels_last:
        return values.reshape(layout.height, layout.width, layout.channels).transpose(2, 0, 1)
    return values.reshape(layout.channels, layout.height, layout.width)


def decode_boxes(values: Floats, priors: Floats, head: Head) -> Floats:
    """Corners in the pixels of the network's input, from each row's four box values."""
    origin = priors[:, 0:2]
    step = priors[:, 2:4]
    base = priors[:, 4:6]
    if head.corners:
        return np.hstack([origin + step * values[:, :2], origin + step * values[:, 2:]])
    centre = origin + step * activate(head.centre_activation, values[:, :2])
    half = base * activate(head.size_activation, np.float32(head.size_gain) * values[:, 2:]) / 2
    return np.hstack([centre - half, centre + half])


def activate(activation: Activation, values: Floats) -> Floats:
    """Applies an activation to rows of values."""
    match activation:
        case Activation.SIGMOID:
            return 1 / (1 + np.exp(-values))
        case Activation.EXP:
            return np.exp(values)
        case Activation.SQUARE:
            return values * values
        case Activation.SOFTMAX:
            powers = np.exp(values - values.max(axis=1, keepdims=True))
            return powers / powers.sum(axis=1, keepdims=True)
    return values
