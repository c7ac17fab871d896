"""What the detector saw in one frame."""

from dataclasses import dataclass, field, replace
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
        """All but the upload."""
        return self.preprocess_ms + self.inference_ms + self.postprocess_ms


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

    @property
    def class_name(self) -> list[str]:
        return [self.labels[class_id] for class_id in self.class_id.tolist()]

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Any) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(self, xyxy=self.xyxy[rows], score=self.score[rows], class_id=self.class_id[rows])

    def to_json(self) -> list[dict[str, Any]]:
        columns = (self.class_id.tolist(), self.class_name, self.score.tolist(), self.xyxy.tolist())
        return [
            {
                "class_id": class_id,
                "class_name": name,
                "score": round(score, 5),
                "xyxy": [round(edge, 2) for edge in box],
            }
            for class_id, name, score, box in zip(*columns, strict=True)
        ]
