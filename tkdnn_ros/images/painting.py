"""Paints regions, depth and keypoints over a BGR image. A map of another size is scaled to fit it."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.frame import Pixels
from tkdnn_ros.images.captions import Caption, line_width

SEEN = 0.5
"""The score from which a keypoint counts as seen."""

_COCO_POINTS = 17
# Chains of COCO's points: ear to ear, wrist to wrist, ankle to ankle, and each side from shoulder to hip.
_COCO_CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_REGION_OPACITY = 0.5
_DEPTH_OPACITY = 0.8
_DEPTH_COLOURS = cv2.applyColorMap(np.linspace(230, 40, 256).astype(np.uint8), cv2.COLORMAP_TURBO)[:, 0]
_LEAST_NAMED_SHARE = 0.002
_COARSE_SIDE = 160


def tint_regions(canvas: Pixels, numbers: NDArray[Any], colours: Mapping[int, tuple[int, ...]]) -> NDArray[Any]:
    """Tints and outlines the pixels of each number that has a colour. Returns the numbers at the canvas's size."""
    numbers = _fitted(numbers, canvas)
    palette = np.zeros((np.iinfo(numbers.dtype).max + 1, 4), np.uint8)
    for number, colour in colours.items():
        palette[number] = (*colour, 1)
    paint = palette.view(np.uint32).take(numbers).view(np.uint8).reshape(*numbers.shape, 4)
    colour_layer = cv2.cvtColor(paint, cv2.COLOR_BGRA2BGR)
    is_painted = cv2.extractChannel(paint, 3)
    _blend(canvas, colour_layer, is_painted, _REGION_OPACITY)
    is_edge = cv2.morphologyEx(numbers, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    cv2.copyTo(colour_layer, is_painted & is_edge, canvas)
    return numbers


def middles(numbers: NDArray[Any], wanted: Collection[int]) -> dict[int, tuple[int, int]]:
    """A place deep inside each wanted number's pixels, the largest region first. Specks are left out."""
    step = max(1, max(numbers.shape) // _COARSE_SIDE)
    coarse = numbers[::step, ::step]
    places = {}
    areas = np.bincount(coarse.ravel())
    for number in np.argsort(-areas).tolist():
        if number in wanted and areas[number] > _LEAST_NAMED_SHARE * coarse.size:
            inside = np.pad(coarse == number, 1).view(np.uint8)
            x, y = cv2.minMaxLoc(cv2.distanceTransform(inside, cv2.DIST_L2, 3))[3]
            places[number] = (x - 1) * step, (y - 1) * step
    return places


def tint_depth(canvas: Pixels, depth: NDArray[np.float32], unit: str) -> list[Caption]:
    """Tints each pixel that has a depth, from red for near to blue for far. Returns a caption for each end."""
    depth = _fitted(depth, canvas)
    is_known = np.isfinite(depth) & (depth > 0)
    if not is_known.any():
        return []
    near, far = np.percentile(depth[is_known][::7], [1, 99])  # a few stray pixels must not use up the colours
    levels = np.log(np.where(is_known, depth, near).clip(near, far) / near) * (255 / max(np.log(far / near), 1e-6))
    _blend(canvas, _DEPTH_COLOURS.take(levels.astype(np.uint8), axis=0), is_known.view(np.uint8), _DEPTH_OPACITY)
    ends = {f"near {near:.3g}{unit}": _DEPTH_COLOURS[0], f"far {far:.3g}{unit}": _DEPTH_COLOURS[-1]}
    return [Caption(text, tuple((128 + colour // 2).tolist()), (0, 0)) for text, colour in ends.items()]


def draw_keypoints(canvas: Pixels, points: NDArray[Any], colour: tuple[int, ...]) -> None:
    """Draws those of one object's points that are seen. Seventeen are taken for COCO's, and joined to a figure."""
    width = line_width(canvas)
    is_seen = (points[:, 2] >= SEEN) & np.isfinite(points).all(axis=1)
    places = {
        row: points[row, :2].clip(-1e5, 1e5).round().astype(int).tolist() for row, seen in enumerate(is_seen) if seen
    }
    for chain in _COCO_CHAINS if len(points) == _COCO_POINTS else ():
        for start, end in pairwise(chain):
            if start in places and end in places:
                cv2.line(canvas, places[start], places[end], colour, width, cv2.LINE_AA)
    for place in places.values():
        cv2.circle(canvas, place, width + 3, (0, 0, 0), cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, place, width + 2, colour, cv2.FILLED, cv2.LINE_AA)


def _fitted(values: NDArray[Any], canvas: Pixels) -> NDArray[Any]:
    return cv2.resize(values, canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _blend(canvas: Pixels, colours: NDArray[Any], where: NDArray[Any], opacity: float) -> None:
    cv2.copyTo(cv2.addWeighted(canvas, 1 - opacity, colours, opacity, 0), where, canvas)
