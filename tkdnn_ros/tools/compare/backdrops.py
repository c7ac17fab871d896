"""The pictures under the report's boxes, for results that have masks, keypoints or maps."""

from dataclasses import replace

import numpy as np

from tkdnn_ros.bags.results.reader import Result
from tkdnn_ros.detections import NO_CLASS, Detections
from tkdnn_ros.drawing import draw_details
from tkdnn_ros.frame import Pixels
from tkdnn_ros.images.captions import write_captions
from tkdnn_ros.images.masks import Flags
from tkdnn_ros.images.painting import tint_regions

_ALTERED = (61, 138, 255)  # as in the style sheet


def with_details(canvas: Pixels, frame_width: int, result: Result, other: Result) -> Pixels:
    """Draws all of a result but its boxes. Where its bag lacks the class names, the `other` side's serve."""
    maps, names = result.maps, result.class_names or other.class_names
    labels = tuple(names.get(class_id, str(class_id)) for class_id in range(NO_CLASS))
    dense = replace(
        Detections.none(labels),
        class_map=maps.get("classes"),
        depth=maps.get("depth", maps.get("relative_depth")),
        depth_is_metric="depth" in maps,
    )
    shown = dense if maps and result.detections.mask is None else result.detections
    write_captions(canvas, draw_details(canvas, shown, canvas.shape[1] / frame_width))
    return canvas


def with_difference(canvas: Pixels, where: Flags) -> Pixels:
    """Marks the pixels in which two maps differ."""
    tint_regions(canvas, where.view(np.uint8), {1: _ALTERED})
    return canvas
