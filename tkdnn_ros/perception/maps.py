"""Puts the class maps or the depth of a frame's views together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import NO_CLASS, Detections

_UNKNOWN = {"class_map": NO_CLASS, "confidence": 0, "depth": np.nan}


def merge_maps(
    parts: Sequence[Detections], regions: NDArray[Any], width: int, height: int, ignored: NDArray[np.bool_] | None
) -> Detections:
    """The frame's maps, from those of the `regions` (xyxy) of a grid. Each pixel is taken from the nearest region.

    What no region covers, or what is `ignored`, has no class and no depth.
    """
    regions = regions.astype(int)
    # A tile gives up half of what it shares with the one before it, whose view of that is better.
    starts = regions[:, :2].copy()
    for axis in (0, 1):
        for row, start in enumerate(regions[:, axis]):
            before = regions[regions[:, axis] < start, axis + 2]
            starts[row, axis] = (start + before.max(initial=start)) // 2
    maps: dict[str, Any] = {}
    for name, unknown in _UNKNOWN.items():
        if (first := getattr(parts[0], name)) is None:
            continue
        maps[name] = whole = np.full((height, width), unknown, first.dtype)
        for row in np.lexsort(starts.T):
            (left, top, right, bottom), (x, y) = regions[row], starts[row]
            whole[y:bottom, x:right] = getattr(parts[row], name)[y - top :, x - left :]
        if ignored is not None:
            whole[ignored] = unknown
    return replace(parts[0], non_finite=sum(part.non_finite for part in parts), **maps)
