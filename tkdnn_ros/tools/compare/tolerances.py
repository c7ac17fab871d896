"""How much two bags may differ."""

from dataclasses import dataclass, field, fields
from typing import Any

from tkdnn_ros.errors import TkdnnError


def _tolerance(default: float | None, text: str, highest: float = 1) -> Any:
    return field(default=default, metadata={"help": text, "highest": highest})


@dataclass(frozen=True)
class Tolerances:
    """Each `max_` is a share, such as 0.05, and holds for each camera by itself."""

    min_iou: float = _tolerance(0.9, "A box has moved if it overlaps its partner by less.")
    score_tolerance: float = _tolerance(
        0.05, "A box is re-scored if its score changes by more. One this close to the threshold may come and go."
    )
    max_missed: float = _tolerance(0.0, "The share of boxes that the candidate may lose.")
    max_extra: float = _tolerance(0.0, "The share of boxes that the candidate may add.")
    max_moved: float = _tolerance(0.03, "The share of boxes that may move.")
    max_rescored: float = _tolerance(0.002, "The share of boxes that may be re-scored.")
    max_missing_frames: float = _tolerance(0.0, "The share of the reference's frames that the candidate may lack.")
    max_slowdown: float | None = _tolerance(
        None, "The share by which the 95th percentile of total_ms may grow (default: not checked).", highest=1000
    )
    max_id_changes: float = _tolerance(
        0.05, "The share of tracked boxes, and of objects, that may be on another track."
    )
    position_tolerance: float = _tolerance(
        0.2, "An object is displaced if it is more metres than this from its partner.", highest=1000
    )
    max_displaced: float = _tolerance(0.02, "The share of objects that may be displaced, or be in one bag only.")
    min_mask_iou: float = _tolerance(0.9, "A mask has changed if it overlaps its partner by less.")
    keypoint_tolerance: float = _tolerance(
        0.05, "Keypoints have changed if one moves by more than this share of its box's longer side."
    )
    max_reshaped: float = _tolerance(0.03, "The share of paired boxes whose mask or keypoints may change.")
    depth_tolerance: float = _tolerance(0.03, "A pixel's depth differs if it changes by more than this share.", 1000)
    pixel_tolerance: float = _tolerance(0.01, "A map has changed if more than this share of its pixels differ.")
    max_changed_maps: float = _tolerance(0.0, "The share of class, confidence or depth maps that may change.")

    def __post_init__(self) -> None:
        for each in fields(self):
            value, highest = getattr(self, each.name), each.metadata["highest"]
            if value is not each.default and not (isinstance(value, int | float) and 0 <= value <= highest):
                raise TkdnnError(f"{each.name} cannot be {value!r}: give a number from 0 to {highest}.")
