"""A view: the part of a frame that the network looks at, turned upright."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Pixels


class Axis(NamedTuple):
    """Where one axis of a view lies in the frame: its pixel `k` is the frame's `first + direction * k`."""

    length: int
    first: int
    direction: int


@dataclass(frozen=True)
class View:
    """A crop in the frame's pixels, and then a clockwise turn of 0, 90, 180 or 270 degrees."""

    crop: tuple[int, int, int, int] | None = None
    """Left, top, width and height. None is the whole frame."""
    rotate: int = 0

    @property
    def is_sideways(self) -> bool:
        """Whether the view's rows are the frame's columns."""
        return self.rotate in (90, 270)

    def region(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The crop in a frame of this size. Raises `BadFrameError` if it does not fit."""
        left, top, across, down = self.crop or (0, 0, width, height)
        if min(left, top) < 0 or min(across, down) < 1 or left + across > width or top + down > height:
            raise BadFrameError(
                f"the crop {left},{top},{across},{down} is not inside the {width}x{height} frame. Change crop."
            )
        return left, top, across, down

    def axes(self, width: int, height: int) -> tuple[Axis, Axis]:
        """The view's x axis and its y axis, in a frame of this size."""
        left, top, across, down = self.region(width, height)
        right, leftward = Axis(across, left, 1), Axis(across, left + across - 1, -1)
        downward, upward = Axis(down, top, 1), Axis(down, top + down - 1, -1)
        return {0: (right, downward), 90: (upward, right), 180: (leftward, upward), 270: (downward, leftward)}[
            self.rotate
        ]

    def size(self, width: int, height: int) -> tuple[int, int]:
        """The view's width and height, in a frame of this size."""
        x_axis, y_axis = self.axes(width, height)
        return x_axis.length, y_axis.length

    def tiles(self, width: int, height: int, counts: tuple[int, int], overlap: float) -> list["View"]:
        """The upright view cut into columns and rows, of which each shares `overlap` of itself with the next."""
        spans = []
        for length, count in zip(self.size(width, height), counts, strict=True):
            side = math.ceil(length / (count - (count - 1) * overlap))
            spans.append([(start, start + side) for start in np.linspace(0, length - side, count).round()])
        upright = np.array([(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]])
        regions = self.to_frame(upright, width, height).astype(int).tolist()
        return [View((left, top, right - left, bottom - top), self.rotate) for left, top, right, bottom in regions]

    def of(self, picture: Pixels) -> Pixels:
        """The view's pixels, without a copy."""
        left, top, across, down = self.region(picture.shape[1], picture.shape[0])
        return np.rot90(picture[top : top + down, left : left + across], -self.rotate // 90)

    def shrunk(self, factor: int) -> "View":
        """The same view of a copy of the frame that is `factor` times smaller."""
        if self.crop is None:
            return self
        left, top, across, down = self.crop
        right, bottom = -(-(left + across) // factor), -(-(top + down) // factor)
        return View((left // factor, top // factor, right - left // factor, bottom - top // factor), self.rotate)

    def to_frame(self, xyxy: NDArray[np.float32], width: int, height: int) -> NDArray[np.float32]:
        """Boxes in the view's pixels, as boxes in the frame's."""
        if self.crop is None and not self.rotate:
            return xyxy
        spans = [
            axis.first + edges if axis.direction > 0 else axis.first + 1 - edges[:, ::-1]
            for axis, edges in zip(self.axes(width, height), (xyxy[:, 0::2], xyxy[:, 1::2]), strict=True)
        ]
        return np.stack(spans[::-1] if self.is_sideways else spans, axis=2).reshape(-1, 4).astype(np.float32)

    def points_to_frame(self, points: NDArray[np.float32], width: int, height: int) -> NDArray[np.float32]:
        """Points in the view's pixels, with x and y on the last axis, as points in the frame's."""
        if self.crop is None and not self.rotate:
            return points
        return self.to_frame(np.tile(points.reshape(-1, 2), 2), width, height)[:, :2].reshape(points.shape)


WHOLE_FRAME = View()
