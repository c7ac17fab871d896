"""Frames to check with: a fair sample of a long stream, its boxes, and generated images where too few are given."""

import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import cv2
import numpy as np

from tkdnn_ros.detector import Detector
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.view import View
from tkdnn_ros.models.model import Preprocess
from tkdnn_ros.options import VIEW_OPTIONS

T = TypeVar("T")

_BOX_OPTIONS = ("model_dir", "threshold", "nms_iou", "classes", *VIEW_OPTIONS)

_SIZES = ((640, 480), (848, 480), (480, 640), (641, 363))
_DISCS = 1500
_SMALLEST_RADIUS = 0.012
_LARGEST_RADIUS = 0.4


class Reservoir(Generic[T]):
    """Keeps a random sample of the items that it is offered. The same stream always gives the same sample."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self.offered = 0
        self._size = size
        self._random = random.Random(0)

    def offer(self, item: T) -> T | None:
        """Takes the next item. Returns what drops out of the sample, if anything does: this item or an earlier one."""
        self.offered += 1
        if len(self.items) < self._size:
            self.items.append(item)
            return None
        if (place := self._random.randrange(self.offered)) < self._size:
            replaced = self.items[place]
            self.items[place] = item
            return replaced
        return item


def cut_boxes(frames: Iterable[Frame], model: str, given: Mapping[str, Any]) -> Iterator[Frame]:
    """Each box that a detector finds on the CPU, as an upright image of its own: what a second model gets.

    Of the `given` options it takes those that choose boxes, since the others describe the second model.
    """
    options = {name: value for name, value in given.items() if name in _BOX_OPTIONS}
    with Detector(model, backend="cpu", precision="fp32", **options) as detector:
        for frame, found in detector.stream(frames, lambda frame: frame):
            pixels = frame.to_bgr()
            for left, top, right, bottom in found.xyxy.round().astype(int).tolist():
                if right > left and bottom > top:
                    view = View((left, top, right - left, bottom - top), detector.options.rotate)
                    yield Frame.from_array(view.of(pixels))


def as_crop(image: Frame, preprocess: Preprocess) -> Frame:
    """What a model that embeds or classifies gets of a box that is this whole image."""
    region = preprocess.region(0, 0, image.width, image.height)
    return Frame.from_array(np.ascontiguousarray(View(region).of(image.to_bgr())))


def sample_image(seed: int, width: int = 1920, height: int = 1080) -> Pixels:
    """A BGR image of overlapping shapes, whose edges and spectrum are much like a photograph's.

    The seed sets its layout, brightness, contrast and tint.
    """
    random = np.random.default_rng(seed)
    tint = random.uniform(85, 145) + random.normal(0, 12, 3)
    contrast = random.uniform(35, 65)
    image = np.full((height, width, 3), tint, np.uint8)
    radii = np.minimum(_SMALLEST_RADIUS / np.sqrt(1 - random.random(_DISCS)), _LARGEST_RADIUS)
    for radius in radii:
        colour = tint + contrast * (random.normal() + random.normal(0, 0.3, 3))
        centre = random.random(2) * (width, height)
        axes = 2 * radius * random.uniform(0.5, 1.5, 2) * (width, height)
        shape = (centre.tolist(), axes.tolist(), random.uniform(0, 180))
        cv2.ellipse(image, shape, colour.clip(0, 255).tolist(), cv2.FILLED)
    return image


def generated_frames(count: int) -> list[Frame]:
    """Generated frames that all differ, in mixed sizes."""
    return [Frame.from_array(sample_image(seed, *_SIZES[seed % len(_SIZES)])) for seed in range(count)]
