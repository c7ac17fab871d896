"""Labelled images, whatever format they came in, and their labels' pixels in a frame."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.sources import IMAGE_SUFFIXES
from tkdnn_ros.system.files import is_list, read_list

_MOST_IMAGE_SIZES = 10  # pycocotools walks each edge pixel by pixel, however far it leads

MAP_SUFFIXES = (".png", ".npy")
MILLIMETRE = 0.001


@dataclass(frozen=True)
class Annotation:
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
    boxes: list[Annotation]
    size: tuple[float, float] | None = None
    """The width and height that the boxes are measured against, if not the image's own: (1, 1) for fractions."""
    class_map: Path | None = None
    """An image of class numbers, in place of boxes."""
    depth_map: Path | None = None
    """The measured depth, in place of boxes."""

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
    xs = polygon[0::2]
    ys = polygon[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def image_files(images: Path) -> list[Path]:
    """The images in a list, or anywhere under a folder."""
    if is_list(images):
        return read_list(images)
    if not images.is_dir():
        raise TkdnnError(f"{images}: no such folder. Name the folder that holds the images, or a list of them.")
    return [path for path in sorted(images.rglob("*")) if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."]


def mask_of(box: Annotation, image: LabelledImage, frame: Frame) -> dict[str, Any]:
    """The label's pixels in the frame, in COCO's run-length form."""
    height = frame.height
    width = frame.width
    if not isinstance(box.outline, Mapping):
        polygons = [points.ravel().tolist() for points in _polygons(box.outline, image, frame)]
        return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    pixels = cv2.resize(_decoded(box.outline, image, frame), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return coco_mask.encode(np.asfortranarray(pixels))


def pixels_of(box: Annotation, image: LabelledImage, frame: Frame) -> NDArray[np.bool_]:
    """Whether each pixel of the frame belongs to the label."""
    return coco_mask.decode(mask_of(box, image, frame)).view(bool)


def oriented_box_of(box: Annotation, image: LabelledImage, frame: Frame) -> list[float]:
    """The smallest rectangle around the label, as `xywhr` in the frame."""
    if isinstance(box.outline, Mapping):
        cells = np.argwhere(pixels_of(box, image, frame))[:, ::-1]
        points = np.concatenate([cells + corner for corner in np.ndindex(2, 2)])
    else:
        points = np.concatenate(_polygons(box.outline, image, frame))
    centre, sides, degrees = cv2.minAreaRect(points.astype(np.float32))
    return [*centre, *sides, np.radians(degrees)]


def _polygons(outline: Sequence[Sequence[float]], image: LabelledImage, frame: Frame) -> list[NDArray[np.float64]]:
    try:
        polygons = [np.array(each, float).reshape(-1, 2) * image.scale_to(frame) for each in outline]
    except (ValueError, TypeError) as error:
        raise TkdnnError(f"{image.path}: a label's polygon is no list of x, y pairs. Fix that label.") from error
    polygons = [points for points in polygons if len(points) >= 3]
    reach = _MOST_IMAGE_SIZES * max(frame.width, frame.height)
    if not polygons or not all((np.abs(points) < reach).all() for points in polygons):
        raise TkdnnError(
            f"{image.path}: a label's polygon has under 3 points, holds NaN or lies far outside the image. Fix it."
        )
    return polygons


def _decoded(rle: Mapping[str, Any], image: LabelledImage, frame: Frame) -> NDArray[np.uint8]:
    width, height = map(int, image.size or (frame.width, frame.height))
    try:
        if list(rle["size"]) != [height, width]:
            raise ValueError(f"its size is {rle['size']}")
        runs = rle["counts"]
        if isinstance(runs, str):
            pixels = coco_mask.decode(rle)
            is_filled = coco_mask.encode(pixels)["counts"].decode() == runs
        else:
            pixels = coco_mask.decode(coco_mask.frPyObjects(dict(rle), height, width))
            is_filled = sum(runs) == pixels.size
        if not is_filled:
            raise ValueError("its runs do not fill it")
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise TkdnnError(
            f"{image.path}: a label's run-length mask is not one of {width}x{height} pixels ({error!r}). "
            "Export the labels again."
        ) from error
    return pixels


def read_depth_map(path: Path, png_unit_m: float) -> NDArray[np.float64]:
    """The metres of each pixel, or NaN. The file is a 16-bit PNG, or a numpy array of floats that are metres."""
    try:
        stored = np.load(path) if path.suffix == ".npy" else cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    except (OSError, ValueError, EOFError) as error:
        raise TkdnnError(f"{path}: cannot read the depth map ({error}). Save it again.") from error
    is_plane = isinstance(stored, np.ndarray) and stored.ndim == 2 and stored.size > 0
    if not is_plane or not (stored.dtype == np.uint16 or stored.dtype.kind == "f"):
        raise TkdnnError(f"{path}: this is no depth map. Give a grey PNG of 16 bits, or a .npy of metres as floats.")
    metres = stored.astype(np.float64) * (png_unit_m if stored.dtype == np.uint16 else 1)
    return np.where(np.isfinite(metres) & (metres > 0), metres, np.nan)
