"""A class map or a depth map in a few numbers."""

from collections import Counter

import numpy as np

from tkdnn_ros.detections import Detections


def class_shares(found: Detections) -> dict[str, float] | None:
    """The share of the frame that each class covers, the largest first. None if there is no class map."""
    if found.class_map is None:
        return None
    pixels: Counter[str] = Counter()
    for name, count in zip(found.labels, np.bincount(found.class_map.ravel()).tolist(), strict=False):
        pixels[name] += count
    return {name: round(count / found.class_map.size, 7) for name, count in pixels.most_common() if count}


def depth_span(found: Detections) -> dict[str, float] | None:
    """The least, median and greatest depth, or nothing if no pixel has one. None if there is no depth map."""
    if found.depth is None:
        return None
    known = found.depth[np.isfinite(found.depth)]
    values = np.percentile(known, [0, 50, 100]).tolist() if known.size else ()
    return {name: float(f"{value:.5g}") for name, value in zip(("min", "median", "max"), values, strict=False)}
