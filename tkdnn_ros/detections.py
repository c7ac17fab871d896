"""What the detector saw in one frame."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Timing:
    """How long each stage took for the whole batch that a frame was part of."""

    upload_ms: float = 0.0
    preprocess_ms: float = 0.0
    inference_ms: float = 0.0
    postprocess_ms: float = 0.0
    batch_size: int = 1

    @property
    def device_ms(self) -> float:
        """The time of all stages but the upload."""
        return self.preprocess_ms + self.inference_ms + self.postprocess_ms


def _optional_column(to_json: Callable[[Any], Any]) -> Any:
    """Declares a field with a row for each box, which most results lack. `to_json` takes one row."""
    return field(default=None, metadata={"to_json": to_json})


@dataclass(frozen=True, eq=False)
class Detections:
    """Boxes in source-image pixels, by falling score. Index it with a mask or a slice to filter it."""

    xyxy: NDArray[np.float32]
    score: NDArray[np.float32]
    class_id: NDArray[np.int32]
    labels: tuple[str, ...] = field(repr=False)
    """All of the model's class names, by id."""
    timing: Timing = field(default=Timing(), repr=False)
    non_finite: int = 0
    """How many predictions were dropped because the network gave NaN or infinity for them."""
    near_miss: tuple[str, float] | None = field(default=None, repr=False)
    """The class and score of the best box under its threshold, for the few frames in which the node looks for it."""
    track_id: NDArray[np.int64] | None = _optional_column(lambda number: int(number) if number >= 0 else None)
    """Each box's id from a `Tracker`, or -1 while its track is unconfirmed."""
    object_id: NDArray[np.int64] | None = _optional_column(lambda number: int(number) if number >= 0 else None)
    """The id on `~/objects` of what each box shows, or -1. It stays when the object passes to another camera."""
    range_m: NDArray[np.float32] | None = _optional_column(lambda far: round(float(far), 3) if far > 0 else None)
    """How far each object's centre is from the camera, in metres, or NaN where that is not known."""

    @property
    def class_name(self) -> list[str]:
        """The class of each box, by name."""
        return [self.labels[class_id] for class_id in self.class_id.tolist()]

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Any) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[index])
        columns = {name: getattr(self, name) for name in ("xyxy", "score", "class_id", *_OPTIONAL_COLUMNS)}
        return replace(self, **{name: column[rows] for name, column in columns.items() if column is not None})

    def to_json(self) -> list[dict[str, Any]]:
        """The boxes as `tkdnn detect --json` prints them, with each optional column that is there."""
        columns = (self.class_id.tolist(), self.class_name, self.score.tolist(), self.xyxy.tolist())
        boxes = [
            {"class_id": class_id, "class_name": name, "score": round(score, 5), "xyxy": [round(at, 2) for at in box]}
            for class_id, name, score, box in zip(*columns, strict=True)
        ]
        for name, convert in _OPTIONAL_COLUMNS.items():
            if (column := getattr(self, name)) is not None:
                for entry, row in zip(boxes, column, strict=True):
                    entry[name] = convert(row)
        return boxes


_OPTIONAL_COLUMNS = {each.name: each.metadata["to_json"] for each in fields(Detections) if each.metadata}
