"""A label's outline, which is polygons or one of COCO's run-length masks, as a mask or an oriented box."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.tools.evaluate.labelled import Box, LabelledImage

_MOST_IMAGE_SIZES = 10  # pycocotools walks each edge pixel by pixel, however far it leads


def mask_of(box: Box, image: LabelledImage, frame: Frame) -> dict[str, Any]:
    """The label's pixels in the frame, in COCO's run-length form."""
    height, width = frame.height, frame.width
    if not isinstance(box.outline, Mapping):
        polygons = [points.ravel().tolist() for points in _polygons(box.outline, image, frame)]
        return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    pixels = cv2.resize(_decoded(box.outline, image, frame), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return coco_mask.encode(np.asfortranarray(pixels))


def pixels_of(box: Box, image: LabelledImage, frame: Frame) -> NDArray[np.bool_]:
    """Whether each pixel of the frame belongs to the label."""
    return coco_mask.decode(mask_of(box, image, frame)).view(bool)


def oriented_box_of(box: Box, image: LabelledImage, frame: Frame) -> list[float]:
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
        raise TkdnnError(f"{image.path}: a label's polygon is no list of x, y pairs. Mend that label.") from error
    polygons = [points for points in polygons if len(points) >= 3]
    reach = _MOST_IMAGE_SIZES * max(frame.width, frame.height)
    if not polygons or not all((np.abs(points) < reach).all() for points in polygons):
        raise TkdnnError(
            f"{image.path}: a label's polygon has under 3 points, holds NaN or lies far outside the image. Mend it."
        )
    return polygons


def _decoded(rle: Mapping[str, Any], image: LabelledImage, frame: Frame) -> NDArray[np.uint8]:
    width, height = map(int, image.size or (frame.width, frame.height))
    try:
        if list(rle["size"]) != [height, width]:
            raise ValueError(f"its size is {rle['size']}")
        is_text = isinstance(runs := rle["counts"], str)
        pixels = coco_mask.decode(rle if is_text else coco_mask.frPyObjects(dict(rle), height, width))
        if coco_mask.encode(pixels)["counts"].decode() != runs if is_text else sum(runs) != pixels.size:
            raise ValueError("its runs do not fill it")
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise TkdnnError(
            f"{image.path}: a label's run-length mask is not one of {width}x{height} pixels ({error!r}). "
            "Export the labels again."
        ) from error
    return pixels
