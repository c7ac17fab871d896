"""Labelled images, whatever format they came in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.sources import IMAGE_SUFFIXES
from tkdnn_ros.system.image_list import is_list, read_list


@dataclass(frozen=True)
class Box:
    """One label. It raises `ValueError` for a number that is not finite, or a negative size."""

    class_index: int
    xywh: tuple[float, ...]
    area: float | None = None
    """COCO's own, which is that of the mask."""
    is_crowd: bool = False
    """A crowd, or what DOTA calls difficult: finding it is neither right nor wrong."""
    outline: Sequence[Sequence[float]] | Mapping[str, Any] = ()
    """Polygons of x, y pairs, or one of COCO's run-length masks."""
    keypoints: tuple[float, ...] = ()
    """For each point, x, y and a number that is 0 if the point is not labelled."""

    def __post_init__(self) -> None:
        if len(self.keypoints) % 3 or not all(map(math.isfinite, self.keypoints)):
            raise ValueError("keypoints hold NaN, infinity or a part of a point")
        numbers = (*self.xywh, self.area or 0)
        if len(self.xywh) != 4 or not all(map(math.isfinite, numbers)) or min(numbers[2:]) < 0:
            raise ValueError(
                f"a box is {list(self.xywh)}, of area {self.area}: NaN, infinity and negative sizes are no label"
            )


@dataclass(frozen=True)
class LabelledImage:
    """One image and its labels."""

    path: Path
    boxes: list[Box]
    size: tuple[float, float] | None = None
    """The width and height that the boxes are measured against, if not the image's own: (1, 1) for fractions."""
    class_map: Path | None = None
    """A picture of class numbers, in place of boxes."""

    def scale_to(self, frame: Frame) -> NDArray[np.float64]:
        """The factors of x and y that lead to the image's pixels, even if it was resized after it was labelled."""
        width, height = self.size or (frame.width, frame.height)
        if width != height and (height, width) == (frame.width, frame.height):
            raise TkdnnError(
                f"{self.path} is {frame.width}x{frame.height}, but was labelled as {width:g}x{height:g}. "
                "The labels ignore its EXIF rotation: remove that tag from the image."
            )
        return np.array([frame.width / width, frame.height / height])


@dataclass(frozen=True)
class GroundTruth:
    """A data set, with a note for each part of it that is left out."""

    classes: tuple[str, ...]
    images: list[LabelledImage]
    notes: tuple[str, ...] = ()


def bounds(polygon: Sequence[float]) -> tuple[float, ...]:
    """The left, top, width and height of x, y pairs."""
    if len(polygon) % 2 or not all(map(math.isfinite, polygon)):
        raise ValueError("a polygon holds NaN, infinity or half a point")
    xs, ys = polygon[0::2], polygon[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def image_files(images: Path) -> list[Path]:
    """The images in a list, or anywhere under a folder."""
    if is_list(images):
        return read_list(images)
    if not images.is_dir():
        raise TkdnnError(f"{images}: no such folder. Name the folder that holds the images, or a list of them.")
    return [path for path in sorted(images.rglob("*")) if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."]
