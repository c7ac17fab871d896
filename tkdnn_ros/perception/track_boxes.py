"""A frame's boxes as the tracker sees them: centres and sizes, how they overlap, and the border that cuts them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.compiled import compiled, compiled_helper

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Records = NDArray[Any]
Record = Any

X, Y, WIDTH, HEIGHT = range(4)
FAR_OUTSIDE_PX = 1e7
_BORDER_PX = 1.5

BOX = np.dtype(
    [
        ("value", "f8", 4),  # centre and size, in pixels
        ("score", "f8"),
        ("cover", "f8"),  # from 0 to 1: how much it lies on a better box of its class
        ("class_id", "i8"),
        ("track", "i8"),
        ("is_strong", "?"),
        ("is_new", "?"),
    ],
    align=True,
)


@compiled
def read_boxes(xyxy: Any, score: Any, class_id: Any, is_strong: Any, weak_score: float, boxes: Records) -> Floats:
    """Fills in `boxes`, and returns the x of their centres. That of a box which cannot be tracked is infinite."""
    centres = np.empty(len(boxes))
    for row in range(len(boxes)):
        box = boxes[row]
        value = box["value"]
        is_usable = is_strong[row] or score[row] >= weak_score
        for axis in range(2):
            low = float(xyxy[row, axis])
            high = float(xyxy[row, axis + 2])
            value[axis] = (low + high) / 2
            value[axis + 2] = max(high - low, 1.0)
            is_usable = is_usable and abs(low) + abs(high) < FAR_OUTSIDE_PX
        if not is_usable:
            value[X] = math.inf
        box["score"] = min(max(float(score[row]), weak_score), 1.0)
        box["class_id"] = class_id[row]
        box["track"] = -1
        box["is_strong"] = box["is_new"] = is_strong[row] and is_usable
        centres[row] = value[X]
    return centres


@compiled_helper
def find_border(view: Floats, boxes: Records) -> None:
    """Learns the border of the image, or of its crop, as the line that boxes reach again and never cross.

    The view's first row is how far left, up, right and down boxes have reached. Its second row is the same where that
    is a border, and else infinite.
    """
    for side in range(4):
        outwards = -1.0 if side < 2 else 1.0
        furthest = -math.inf
        for row in range(len(boxes)):
            value = boxes[row]["value"]
            if value[X] < math.inf:
                furthest = max(furthest, outwards * value[side % 2] + value[side % 2 + 2] / 2)
        if furthest > view[0, side] + _BORDER_PX:
            view[1, side] = math.inf
        elif furthest > view[0, side] - _BORDER_PX:
            view[1, side] = view[0, side]
        view[0, side] = max(view[0, side], furthest)


@compiled_helper
def is_cut(value: Floats, border: Floats) -> bool:
    """Whether a box reaches the left or the right border."""
    left = value[X] - value[WIDTH] / 2
    right = value[X] + value[WIDTH] / 2
    return bool(-left > border[0] - _BORDER_PX or right > border[2] - _BORDER_PX)


@compiled_helper
def clip(value: Floats, border: Floats, visible: Floats) -> bool:
    """Writes what the border leaves of a box, as a detector would give it, and tells whether its centre is in view."""
    is_in_view = True
    for axis in range(2):
        low = max(value[axis] - value[axis + 2] / 2, -border[axis])
        high = min(value[axis] + value[axis + 2] / 2, border[axis + 2])
        visible[axis] = (low + high) / 2 if high > low else value[axis]
        visible[axis + 2] = high - low if high > low else value[axis + 2]
        is_in_view = is_in_view and low < value[axis] < high
    return is_in_view


@compiled_helper
def find_cover(boxes: Records, from_left: Indices) -> None:
    """Notes how much each box lies on a better one. A faint box that does is mostly a part, or two objects in one."""
    for place in range(len(boxes)):
        box = boxes[from_left[place]]
        value = box["value"]
        for direction in (-1, 1):
            for at in range(place + direction, len(boxes) if direction > 0 else -1, direction):
                other = boxes[from_left[at]]
                if not abs(other["value"][X] - value[X]) < value[WIDTH]:
                    break
                if other["class_id"] == box["class_id"] and other["score"] < box["score"]:
                    other["cover"] = max(other["cover"], _cover(other["value"], value))


@compiled_helper
def _cover(value: Floats, better: Floats) -> float:
    """The share of a box that lies on a better one, unless it shows something smaller that stands in front."""
    if not stands_behind(value, better) and value[HEIGHT] < 0.6 * better[HEIGHT]:
        return 0.0
    return overlap(value, better) / area(value)


@compiled_helper
def stands_behind(value: Floats, other: Floats) -> bool:
    """Whether a box's foot is clearly higher in the image than another's."""
    return bool(value[Y] + value[HEIGHT] / 2 <= other[Y] + other[HEIGHT] / 2 - 0.05 * other[HEIGHT])


@compiled_helper
def area(value: Floats) -> float:
    return float(value[WIDTH] * value[HEIGHT])


@compiled_helper
def overlap(first: Floats, second: Floats) -> float:
    area = 1.0
    for axis in range(2):
        shared = (first[axis + 2] + second[axis + 2]) / 2 - abs(first[axis] - second[axis])
        area *= max(min(shared, first[axis + 2], second[axis + 2]), 0.0)
    return area


@compiled_helper
def iou(first: Floats, second: Floats) -> float:
    shared = overlap(first, second)
    return shared / (area(first) + area(second) - shared)


@compiled_helper
def first_from(boxes: Records, from_left: Indices, x: float) -> int:
    """The first place in `from_left` whose box has its centre at `x` or beyond."""
    first = 0
    last = len(boxes)
    while first < last:
        middle = (first + last) // 2
        if boxes[from_left[middle]]["value"][X] < x:
            first = middle + 1
        else:
            last = middle
    return first
