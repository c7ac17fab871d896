"""The way from what a network saw back to the frame, for all but upright boxes. Both backends end here."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.images.masks import Masks, Patch
from tkdnn_ros.images.view import WHOLE_FRAME, View
from tkdnn_ros.models.head import Tensor
from tkdnn_ros.models.model import Model, Placement
from tkdnn_ros.perception import oriented


class Sampling(NamedTuple):
    """Where a view's pixels lie along one axis of a map: pixel i is at cell `origin + step * i`, within limits."""

    origin: float
    step: float
    low: float
    high: float

    @classmethod
    def of(cls, pixels: int, start: int, length: int, cells: int, side: int) -> "Sampling":
        """For `pixels` that fill `length` of the input's `side` from `start` on. The padding is never sampled."""
        first = start * cells / side
        span = length * cells / side
        middle = min(max(first + (span - 1) / 2, 0), cells - 1)
        step = span / pixels
        return cls(first + (step - 1) / 2, step, min(first, middle), min(max(first + span - 1, middle), cells - 1))

    def cells(self, start: int, stop: int) -> Tensor:
        """The place of each of these pixels, rounded as the kernels round it."""
        origin, step, low, high = np.array(self, np.float32)
        return (origin + step * np.arange(start, stop, dtype=np.float32)).clip(low, high)


@dataclass(frozen=True)
class OutputMapper:
    """A model, and the view that it has of a frame of this size."""

    model: Model
    view: View
    width: int
    height: int

    @cached_property
    def size(self) -> tuple[int, int]:
        """The view's width and height."""
        return self.view.size(self.width, self.height)

    @cached_property
    def place(self) -> Placement:
        return self.model.preprocess.place(*self.size)

    @cached_property
    def sampling(self) -> tuple[Sampling, Sampling]:
        """Across the head's map, and down it."""
        layout = self.model.head.map
        preprocess = self.model.preprocess
        place = self.place
        assert layout is not None
        return (
            Sampling.of(self.size[0], place.left, place.width, layout.width, preprocess.width),
            Sampling.of(self.size[1], place.top, place.height, layout.height, preprocess.height),
        )

    def mask_regions(self, xyxy: Tensor) -> NDArray[np.int64]:
        """The whole pixels, as xyxy in the view, in which the mask of each of the view's boxes is made."""
        if self.model.head.extras is None:  # a row's own mask is not cut to its box
            return np.tile([0, 0, *self.size], (len(xyxy), 1))
        return np.ceil(xyxy).astype(np.int64)

    def with_masks(self, found: Detections, regions: NDArray[np.int64], words: list[NDArray[np.uint32]]) -> Detections:
        """Adds the frame's masks, from the `Patch.words` of each of the `mask_regions`."""
        origins = self.view.to_frame(regions.astype(np.float32), self.width, self.height)[:, :2].astype(int).tolist()
        parts = zip(origins, words, (regions[:, 2] - regions[:, 0]).tolist(), strict=True)
        patches = (Patch(left, top, bits, columns, self.view.rotate) for (left, top), bits, columns in parts)
        return replace(found, mask=Masks(patches, self.height, self.width))

    def with_extras(self, found: Detections, extras: Tensor) -> Detections:
        """Adds each box's keypoints, from the network's own values, or its xywhr, from that in the view."""
        if not np.isfinite(extras).all():
            is_sound = np.isfinite(extras).all(axis=1)
            found = replace(found[is_sound], non_finite=found.non_finite + int((~is_sound).sum()))
            extras = extras[is_sound]
        if self.model.head.task == "pose":
            return replace(found, keypoints=self._keypoints(extras))
        if self.model.head.task == "obb":
            return self._with_oriented(found, extras.copy())
        return found

    def with_maps(self, found: Detections, **maps: NDArray[Any]) -> Detections:
        """Adds the view's maps, turned as the frame is. A crop's maps cover only the crop."""
        layout = self.model.head.map
        turns = self.view.rotate // 90
        turned: dict[str, Any] = {name: np.rot90(each, turns).copy() if turns else each for name, each in maps.items()}
        return replace(found, depth_is_metric=bool(layout and layout.is_metric), **turned)

    def _keypoints(self, extras: Tensor) -> Tensor:
        head = self.model.head
        (gain, offset, low, high) = self._keypoint_terms
        in_view = np.minimum(np.maximum(extras * gain + offset, low), high)
        points = in_view.reshape(len(extras), head.extra_count // head.point_size, head.point_size)
        if self.view != WHOLE_FRAME:
            points[..., :2] = self.view.points_to_frame(points[..., :2], self.width, self.height)
        return points if head.point_size == 3 else np.pad(points, [(0, 0), (0, 0), (0, 1)], constant_values=1)

    @cached_property
    def _keypoint_terms(self) -> list[Tensor]:
        """Each extra's gain, offset, and lowest and highest value. Whole rows are far quicker than x and y apart."""
        head = self.model.head
        place = self.place
        origin, scale = np.array([(place.left, place.top), (place.scale_x, place.scale_y)])
        gain = head.levels[0].priors[0, 2:4] * scale
        terms = np.array([(*gain, 1), (*-origin * scale, 0), (0, 0, -np.inf), (*self.size, np.inf)], np.float32)
        return list(np.tile(terms[:, : head.point_size], head.extra_count // head.point_size))

    def _with_oriented(self, found: Detections, xywhr: Tensor) -> Detections:
        if self.view == WHOLE_FRAME:
            return replace(found, xywhr=xywhr)
        xywhr[:, :2] = self.view.points_to_frame(xywhr[:, :2], self.width, self.height)
        xywhr[:, 4] = oriented.folded(xywhr[:, 4] - np.radians(self.view.rotate))
        limits = np.array([self.width, self.height] * 2, np.float32)  # a box may reach out of a crop
        return replace(found, xyxy=oriented.bounds(xywhr).clip(0, limits), xywhr=xywhr)
