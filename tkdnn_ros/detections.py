"""What the detector saw in one frame."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.images.maps import median, runs_of
from tkdnn_ros.images.masks import Masks, coco_rles

NO_CLASS = 255
"""What a class map holds where a pixel has no class."""


@dataclass(frozen=True)
class Timing:
    """How long each stage took, in ms, for the whole batch that a frame was part of.

    Attributes:
        upload_ms: From host memory to the GPU. It is 0 on the CPU.
        preprocess_ms: Colour conversion, resizing and normalising.
        inference_ms: The network alone.
        postprocess_ms: Decoding, NMS, and masks or maps.
        batch_size: How many network inputs the batch had.

    Example:
        print(found.timing.inference_ms / found.timing.batch_size, "ms a frame")
    """

    upload_ms: float = 0.0
    preprocess_ms: float = 0.0
    inference_ms: float = 0.0
    postprocess_ms: float = 0.0
    batch_size: int = 1

    @property
    def device_ms(self) -> float:
        """The time of all stages but the upload."""
        return self.preprocess_ms + self.inference_ms + self.postprocess_ms


@dataclass(frozen=True)
class Attribute:
    """What a `classifier` says of one box.

    Attributes:
        class_name: One of the classifier's classes.
        score: Its probability, from 0 to 1. For a track, that is a mean over its recent crops.

    Example:
        for name, attribute in zip(found.class_name, found.attribute):
            print(name, attribute.class_name if attribute else "")
    """

    class_name: str
    score: float


def _attribute_to_json(attribute: Attribute | None) -> dict[str, Any] | None:
    return {"class_name": attribute.class_name, "score": round(attribute.score, 5)} if attribute else None


def _optional_column(to_json: Callable[[Any], Any]) -> Any:
    """Declares a field with a row for each box, which most results lack. `to_json` takes one row."""
    return field(default=None, metadata={"to_json": partial(map, to_json)})


@dataclass(frozen=True, eq=False)
class Detections:
    """What a model found in one frame: boxes in the frame's pixels, by falling score, and what its task adds.

    `len` counts the boxes. Indexing with a mask, a slice or row numbers gives a `Detections` with those boxes.

    Attributes:
        xyxy: The left, top, right and bottom of each box, as (boxes, 4).
        score: Each box's score, from 0 to 1.
        class_id: Each box's class, as an index into `labels`.
        labels: All of the model's class names, by id.
        timing: The `Timing` of the frame's batch.
        non_finite: How many predictions, or pixels of a mask or a map, were dropped for holding NaN or infinity.
        near_miss: The class and score of the best box under its threshold, where the node has looked for it.
        track_id: Each box's id from a `Tracker`, or -1 while its track is too new to have one. This and the
            following are None where they do not apply.
        object_id: The id on `~/objects` of what each box shows, or -1. It stays from one camera to another.
        range_m: How far each object's centre is from the camera, in metres, or NaN where that is not known.
        mask: From a `segment` model: the pixels of each object, as booleans of the shape (boxes, height, width).
        keypoints: From a `pose` model: (boxes, points, 3), with x, y and how sure it is that the point can be seen.
        xywhr: From an `obb` model: centre, width, height, and radians from +x towards +y. `xyxy` is then its bounds.
        class_map: From a `semantic` model: the class id of each pixel of the frame, or 255 for none.
        confidence: How likely each pixel's class is, from 0 to 255. A model that gives only class numbers has none.
        depth: From a `depth` model: how far each pixel of the frame is along the optical axis, or NaN.
        depth_is_metric: Whether `depth` is in metres. If not, its scale is unknown.
        attribute: With a `classifier`: each box's `Attribute`, or None for a box that has none, or none yet.

    Example:
        sure = found[found.score > 0.8]
        for name, (left, top, right, bottom) in zip(sure.class_name, sure.xyxy):
            print(name, right - left, bottom - top)
    """

    xyxy: NDArray[np.float32]
    score: NDArray[np.float32]
    class_id: NDArray[np.int32]
    labels: tuple[str, ...] = field(repr=False)
    timing: Timing = field(default=Timing(), repr=False)
    non_finite: int = 0
    near_miss: tuple[str, float] | None = field(default=None, repr=False)
    track_id: NDArray[np.int64] | None = _optional_column(lambda number: int(number) if number >= 0 else None)
    object_id: NDArray[np.int64] | None = _optional_column(lambda number: int(number) if number >= 0 else None)
    range_m: NDArray[np.float32] | None = _optional_column(lambda far: round(float(far), 3) if far > 0 else None)
    mask: Masks | None = field(default=None, metadata={"to_json": coco_rles})
    keypoints: NDArray[np.float32] | None = _optional_column(lambda points: points.astype(float).round(3).tolist())
    xywhr: NDArray[np.float32] | None = _optional_column(lambda box: box.astype(float).round(4).tolist())
    class_map: NDArray[np.uint8] | None = field(default=None, repr=False)
    confidence: NDArray[np.uint8] | None = field(default=None, repr=False)
    depth: NDArray[np.float32] | None = field(default=None, repr=False)
    depth_is_metric: bool = field(default=False, repr=False)
    attribute: NDArray[np.object_] | None = _optional_column(_attribute_to_json)

    @classmethod
    def none(cls, labels: tuple[str, ...] = ()) -> "Detections":
        """A result with no boxes."""
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32), labels)

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        """The boxes of several results for one frame, one after the other."""
        columns: dict[str, Any] = {}
        for name, first in parts[0]._columns().items():
            pieces = [getattr(part, name) for part in parts]
            if isinstance(first, Masks):
                columns[name] = Masks((patch for piece in pieces for patch in piece.patches), *first.shape[1:])
            else:
                columns[name] = np.concatenate(pieces)
        return replace(parts[0], non_finite=sum(part.non_finite for part in parts), **columns)

    @property
    def class_name(self) -> list[str]:
        """The class of each box, by name.

        Example:
            people = found.class_name.count("person")
        """
        return [self.labels[class_id] for class_id in self.class_id.tolist()]

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Any) -> "Detections":
        return self.with_columns(np.atleast_1d(np.arange(len(self))[index]))

    def with_columns(self, rows: NDArray[np.integer] | None = None, **columns: Any) -> "Detections":
        """A copy with some columns set.

        Args:
            rows: The numbers of the boxes to keep, or None for all.
            **columns: Each has a row for each box that is kept.

        Example:
            first = found.with_columns(np.array([0]), track_id=np.array([7]))
        """
        copy = object.__new__(Detections)  # `replace` is slower, and this runs in every frame
        values = vars(copy)
        values.update(vars(self))
        if rows is not None:
            values.update({name: column[rows] for name, column in self._columns().items()})
        values.update(columns)
        return copy

    def to_json(self) -> list[dict[str, Any]]:
        """The boxes as `tkdnn detect --json` prints them.

        Returns:
            A dict for each box, with `class_id`, `class_name`, `score` and `xyxy`, and each optional column that is
            there, such as `track_id`. A mask is in COCO's run-length form.

        Example:
            print(json.dumps(found.to_json()))
        """
        columns = (self.class_id.tolist(), self.class_name, self.score.tolist(), self.xyxy.tolist())
        boxes = [
            {"class_id": class_id, "class_name": name, "score": round(score, 5), "xyxy": [round(at, 2) for at in box]}
            for class_id, name, score, box in zip(*columns, strict=True)
        ]
        for name, convert in _OPTIONAL_COLUMNS.items():
            if (column := getattr(self, name)) is not None:
                for entry, value in zip(boxes, convert(column), strict=True):
                    entry[name] = value
        return boxes

    def _columns(self) -> dict[str, Any]:
        names = ("xyxy", "score", "class_id", *_OPTIONAL_COLUMNS)
        return {name: column for name in names if (column := getattr(self, name)) is not None}


_OPTIONAL_COLUMNS = {each.name: each.metadata["to_json"] for each in fields(Detections) if each.metadata}


def class_shares(found: Detections) -> dict[str, float] | None:
    """The share of the frame that each class covers, the largest first. None if there is no class map."""
    if found.class_map is None:
        return None
    _, lengths, (class_ids,) = runs_of(found.class_map)
    pixels: Counter[str] = Counter()
    for name, count in zip(found.labels, np.bincount(class_ids, lengths).tolist(), strict=False):
        pixels[name] += int(count)
    return {name: round(count / found.class_map.size, 7) for name, count in pixels.most_common() if count}


def depth_span(found: Detections) -> dict[str, float] | None:
    """The least, median and greatest depth, or nothing if no pixel has one. None if there is no depth map."""
    if found.depth is None:
        return None
    is_known = np.isfinite(found.depth)
    known = found.depth.ravel() if is_known.all() else found.depth[is_known]
    if not known.size:
        return {}
    span = {"min": known.min(), "median": median(known), "max": known.max()}
    return {name: float(f"{value:.5g}") for name, value in span.items()}
