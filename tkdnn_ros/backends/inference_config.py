"""How one camera's frames go through the network and back: as which views, and how those map to the frame's result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import BatchItem, NmsConfig
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.masks import Masks, Patch
from tkdnn_ros.images.view import WHOLE_FRAME, IgnoreMask, View
from tkdnn_ros.models.head import Tensor
from tkdnn_ros.models.model import Model, Placement
from tkdnn_ros.options import MAX_DETECTIONS, Options
from tkdnn_ros.perception.matching import bounds, folded
from tkdnn_ros.perception.objects import UNKNOWN_NAME
from tkdnn_ros.perception.tiles import merge_maps, merge_tiles
from tkdnn_ros.system.files import resolve_path

_NEAR_MISS_FLOOR = 0.01
_MOST_TO_MERGE = 2000  # merging is quadratic
_tiles = lru_cache(maxsize=64)(View.tiles)


class InferenceConfig:
    """One camera's `threshold`, `classes`, crop, turn, tiles and mask, checked against a model.

    With `keeps_all_classes`, the backend reports the other classes too, and the caller sorts them out by `is_listed`.
    """

    def __init__(self, model: Model, options: Options, keeps_all_classes: bool = False) -> None:
        self.nms_config = NmsConfig.of(model, options)
        self.is_listed = np.array(
            [not options.classes or name in options.classes for name in (*model.labels, UNKNOWN_NAME)]
        )
        """Whether `classes` has each class id, and last whether it has `unknown`."""
        self.keeps_all_classes = keeps_all_classes and bool(options.classes)
        if self.keeps_all_classes:
            self.nms_config = NmsConfig.of(model, replace(options, classes=(), max_detections=MAX_DETECTIONS))
        self.max_detections = options.max_detections
        self._asked = self.nms_config
        self.view = View(options.crop, options.rotate)
        self.thresholds = np.full(len(model.labels), options.threshold, np.float32)
        """By class id."""
        for name, score in (pair.rsplit("=", 1) for pair in options.class_thresholds):
            if name not in model.labels:
                raise TkdnnError(f"class_thresholds: {model.name} has no class {name!r}. {suggest(name, model.labels)}")
            self.thresholds[[label == name for label in model.labels]] = float(score)
        self.mask = IgnoreMask(resolve_path(options.ignore)) if options.ignore else None
        self._options = options
        self.is_dense = model.head.is_dense
        _refuse_senseless(model, options)
        self._drops_later = bool(self.mask or options.class_thresholds)
        self.is_plain = not self._drops_later and options.tiles == (1, 1) and not options.crop
        """Whether a frame is one item, which always fits and whose boxes all count."""
        if self._drops_later:  # boxes that are dropped afterwards must not use up max_detections
            lowest = float(self.thresholds.min(initial=1))
            self._asked = replace(self.nms_config, threshold=lowest, max_detections=MAX_DETECTIONS)

    def views(self, frame: Frame) -> list[View]:
        """The whole view and then its tiles. Raises `BadFrameError` if the crop or the mask does not fit."""
        return self.views_at(frame.width, frame.height)

    def views_at(self, width: int, height: int) -> list[View]:
        """As `views`, for a frame of this size."""
        if self.is_plain:
            return [self.view]
        size = (width, height)
        options = self._options
        self.view.region(*size)
        if self.mask:
            self.mask.check(*size)
        if options.tiles == (1, 1):
            return [self.view]
        tiles = _tiles(self.view, *size, options.tiles, options.tile_overlap)
        return list(tiles) if self.is_dense else [self.view, *tiles]  # no object needs to be seen whole in a map

    def request(self, frame: Frame, floor: float = 1.0, wants_near_miss: bool = False) -> "FrameRequest":
        """The work for one frame. Boxes from `floor` on are kept too, even if they are under their threshold."""
        lowest = min(floor, _NEAR_MISS_FLOOR) if wants_near_miss else floor
        nms_config = self._asked if lowest >= self._asked.threshold else _lowered(self._asked, lowest)
        items = [BatchItem(frame, nms_config, view) for view in self.views(frame)]
        return FrameRequest(self, items, floor, wants_near_miss, self._drops_later or wants_near_miss)


@lru_cache(maxsize=256)
def _lowered(nms_config: NmsConfig, threshold: float) -> NmsConfig:
    """The same object each time, or the GPU's backend would lay out every batch anew."""
    return replace(nms_config, threshold=threshold)


def _refuse_senseless(model: Model, options: Options) -> None:
    task = model.head.task
    if task == "depth" and options.tiles != (1, 1):
        raise TkdnnError(f"tiles: {model.name} is a depth model, whose tiles would differ in scale. Use 1x1.")
    if model.head.is_dense and options.class_thresholds:
        raise TkdnnError(f"class_thresholds: {model.name} is a {task} model, which has no boxes. Leave it out.")


class FrameRequest(NamedTuple):
    """The network inputs for one frame: the full view, plus one per tile."""

    inference_config: InferenceConfig
    items: list[BatchItem]
    floor: float
    wants_near_miss: bool
    needs_sifting: bool

    def merge(self, parts: Sequence[Detections]) -> Detections:
        """The frame's result, from that of each item."""
        config = self.inference_config
        frame = self.items[0].frame
        size = (frame.width, frame.height)
        if config.is_dense and not config.is_plain:
            ignored = config.mask.pixels(*size) if config.mask else None
            return merge_maps(parts, self._regions(size), *size, ignored)
        if config.is_dense or (len(parts) == 1 and not self.needs_sifting):
            return parts[0]
        nms = config.nms_config
        wanted = list(map(self._sifted, parts)) if self.needs_sifting else parts
        boxes = wanted[0]
        if len(parts) > 1:
            most = _MOST_TO_MERGE // len(parts)
            limited = [part[:most] if len(part) > most else part for part in wanted]
            boxes = merge_tiles(limited, self._regions(size), nms.nms_iou, nms.is_agnostic, config.thresholds)
        if config.mask:
            boxes = boxes[~config.mask.covers(boxes.xyxy, *size)]
        boxes = boxes[: nms.max_detections]
        return replace(boxes, near_miss=self._near_miss(parts)) if self.wants_near_miss else boxes

    def _sifted(self, part: Detections) -> Detections:
        return part[part.score >= np.minimum(self.inference_config.thresholds[part.class_id], self.floor)]

    def _regions(self, size: tuple[int, int]) -> NDArray[np.float32]:
        regions = np.array([item.view.region(*size) for item in self.items], np.float32)
        regions[:, 2:] += regions[:, :2]
        return regions

    def _near_miss(self, parts: Sequence[Detections]) -> tuple[str, float]:
        weak = (part[part.score < self.inference_config.thresholds[part.class_id]][:1] for part in parts)
        best = max(filter(len, weak), key=lambda part: part.score[0], default=None)
        return (best.class_name[0], float(best.score[0])) if best else ("", 0.0)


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
        xywhr[:, 4] = folded(xywhr[:, 4] - np.radians(self.view.rotate))
        limits = np.array([self.width, self.height] * 2, np.float32)  # a box may reach out of a crop
        return replace(found, xyxy=bounds(xywhr).clip(0, limits), xywhr=xywhr)
