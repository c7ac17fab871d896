"""How MobileNetV2-SSD-Lite is fed, and its priors."""

import math

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import IGNORED, Activation, Head, Level, View
from tkdnn_ros.models.preprocess import Preprocess

PRIORS_PER_CELL = 6
_MAP_SIDES = {300: (19, 10, 5, 3, 2, 1), 512: (32, 16, 8, 4, 2, 1)}
_STEPS = (16, 32, 64, 100, 150, 300)
_SIZES = (60, 105, 150, 195, 240, 285, 330)
_CENTRE_VARIANCE, _SIZE_VARIANCE = 0.1, 0.2


def ssd_preprocess(size: tuple[int, int]) -> Preprocess:
    return Preprocess(*size, resize="stretch", channels="rgb", scale=1.0, mean=(127.0,), std=(128.0,))


def map_sides(size: tuple[int, int]) -> tuple[int, ...]:
    width, height = size
    if width != height or width not in _MAP_SIDES:
        raise TkdnnError(f"MobileNetV2-SSD-Lite has no priors for {width}x{height}. Use 300x300 or 512x512.")
    return _MAP_SIDES[width]


def output_names(level: int) -> tuple[str, str]:
    """Of the scores and the boxes, in the graph that is built from tkDNN's exported weights."""
    return f"scores{level}", f"boxes{level}"


def ssd_head(size: tuple[int, int], classes: int) -> Head:
    """For the twelve convolutions as they are, which spares the network any transposing."""
    levels = []
    for level, priors in enumerate(_priors(size)):
        cells = priors.shape[1]
        scores, boxes = (
            View(name, channel_stride=cells, anchor_stride=channels * cells)
            for name, channels in zip(output_names(level), (classes + 1, 4), strict=True)
        )
        levels.append(Level(priors.reshape(-1, 6), boxes, scores, anchors=PRIORS_PER_CELL))
    return _head(levels, classes, Activation.SOFTMAX)


def ssd_export_head(scores: str, locations: str, size: tuple[int, int], classes: int, activated: bool) -> Head:
    """For an export with scores [B, N, 1 + classes] and undecoded locations [B, N, 4]."""
    priors = np.concatenate([level.swapaxes(0, 1).reshape(-1, 6) for level in _priors(size)])
    level = Level(priors, View(locations, cell_stride=4), View(scores, cell_stride=classes + 1))
    return _head([level], classes, Activation.NONE if activated else Activation.SOFTMAX)


def _head(levels: list[Level], classes: int, score_activation: Activation) -> Head:
    return Head(
        tuple(levels),
        (IGNORED, *range(classes)),
        size_activation=Activation.EXP,
        size_gain=_SIZE_VARIANCE,
        score_activation=score_activation,
    )


def _priors(size: tuple[int, int]) -> list[NDArray[np.float32]]:
    """For each map: (priors of a cell, cells, 6)."""
    levels = []
    for side, step, small, large in zip(map_sides(size), _STEPS, _SIZES, _SIZES[1:], strict=False):
        shapes = [(small, small), (math.sqrt(small * large),) * 2]
        for root in (math.sqrt(2), math.sqrt(3)):
            shapes += [(small * root, small / root), (small / root, small * root)]
        bases = np.minimum(shapes, size[0])[:, None]
        row, column = np.divmod(np.arange(side * side), side)
        priors = np.empty((PRIORS_PER_CELL, side * side, 6), np.float32)
        priors[..., 0:2] = np.minimum((np.column_stack([column, row]) + 0.5) * step, size[0])
        priors[..., 2:4] = bases * _CENTRE_VARIANCE
        priors[..., 4:6] = bases
        levels.append(priors)
    return levels
