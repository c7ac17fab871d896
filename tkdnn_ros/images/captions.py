"""Writes captions beside things in an image, so that none covers another."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.frame import Pixels

Whole = NDArray[np.int_]

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_SHIFTS = np.array(
    sorted(
        ((across / 2, down) for across in range(-2, 3) for down in range(-6, 7)),
        key=lambda shift: 5 * abs(shift[0]) + abs(shift[1] + 0.1),
    )
)
"""Where a caption may go, in its own widths and heights from its usual place, nearest first."""


class Caption(NamedTuple):
    """Black text on a coloured patch."""

    text: str
    colour: tuple[int, ...]
    corner: tuple[int, int]
    """The top left corner of the thing that it names."""


def line_width(canvas: Pixels) -> int:
    """The width of lines that suits an image of this size."""
    return max(1, round(max(canvas.shape) / 400))


def free_place(corner: tuple[int, int], size: Whole, limits: Whole, taken: Whole) -> Whole | None:
    """The top left of a caption of this size that is near a corner, inside the limits, and clear of each taken xyxy."""
    x, y = corner
    usual = np.array([min(x, limits[0] - size[0]), y - size[1] if y >= size[1] else y])
    starts = np.minimum(usual + (_SHIFTS * (size + 1)).astype(int), limits - size).clip(0)
    covers = ((starts[:, None] <= taken[:, 2:]) & (starts[:, None] + size >= taken[:, :2])).all(axis=2).any(axis=1)
    return None if covers.all() else starts[covers.argmin()]


def write_captions(canvas: Pixels, captions: Iterable[Caption]) -> None:
    """Draws the captions on the canvas, giving earlier ones the best places.

    One that must move is tied to its corner by a line, and one that finds no room is left out.
    """
    margin = line_width(canvas)
    limits = np.array(canvas.shape[1::-1])
    scale = max(0.35, max(canvas.shape) / 1400)
    stroke = max(1, round(max(canvas.shape) / 900))
    taken = np.empty((0, 4), int)
    placed = []
    for caption in captions:
        (width, height), descent = cv2.getTextSize(caption.text, _FONT, scale, stroke)
        size = np.array([width + 2 * margin, height + descent + 2 * margin])
        if (start := free_place(caption.corner, size, limits, taken)) is not None:
            taken = np.vstack([taken, [*start, *(start + size)]])
            placed.append((caption, descent))
            nearest = np.clip(caption.corner, start, start + size)
            cv2.line(canvas, caption.corner, nearest.tolist(), caption.colour, margin)
    for (caption, descent), (left, top, right, bottom) in zip(placed, taken.tolist(), strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), caption.colour, cv2.FILLED)
        cv2.putText(
            canvas, caption.text, (left + margin, bottom - descent), _FONT, scale, (0, 0, 0), stroke, cv2.LINE_AA
        )
