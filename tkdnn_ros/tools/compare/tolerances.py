"""How much two bags may differ."""

from dataclasses import dataclass, field, fields
from typing import Any

from tkdnn_ros.errors import TkdnnError


def _tolerance(default: float | None, text: str, highest: float = 1) -> Any:
    return field(default=default, metadata={"help": text, "highest": highest})


@dataclass(frozen=True)
class Tolerances:
    """How much a candidate may differ from its reference.

    Args:
        **fields: Each is also a flag of `tkdnn compare`, whose `--help` explains it. Each `max_` is a share, such as
            0.05, and holds for each camera or topic by itself.

    Raises:
        TkdnnError: A value is no number, or is out of range.

    Example:
        compare("baseline", "live", Tolerances(max_missing_frames=0.05, position_tolerance=0.3))
    """

    min_iou: float = _tolerance(0.9, "A box has moved if it overlaps its partner by less.")
    score_tolerance: float = _tolerance(
        0.05, "A box is re-scored if its score changes by more. One this close to the threshold may come and go."
    )
    max_missed: float = _tolerance(0.0, "The share of boxes that the candidate may lose.")
    max_extra: float = _tolerance(0.0, "The share of boxes that the candidate may add.")
    max_moved: float = _tolerance(0.03, "The share of boxes that may move.")
    max_rescored: float = _tolerance(0.002, "The share of boxes that may be re-scored.")
    max_missing_frames: float = _tolerance(
        0.0, "The share of the reference's frames, and of its messages to a planner, that the candidate may lack."
    )
    max_slowdown: float | None = _tolerance(
        None, "The share by which the 95th percentile of total_ms may grow (default: not checked).", highest=1000
    )
    max_id_changes: float = _tolerance(
        0.05, "The share of tracked boxes, and of objects, that may be on another track."
    )
    position_tolerance: float = _tolerance(
        0.2, "How many metres an object, or a point of an obstacle, may be from its partner.", highest=1000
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
    size_tolerance: float = _tolerance(0.2, "An object is resized if a side changes by more than this share.", 1000)
    heading_tolerance: float = _tolerance(15, "An oblong object has turned if it does by more degrees than this.", 90)
    velocity_tolerance: float = _tolerance(
        0.3, "A velocity has changed if it does by more metres a second than this, plus a tenth of the speed.", 1000
    )
    max_object_changes: float = _tolerance(
        0.05, "The share of objects that may change their size; likewise for headings and for velocities."
    )
    max_extra_messages: float = _tolerance(
        0.0, "The share of the candidate's messages to a planner that may come while the reference is silent."
    )
    max_lost_obstacles: float = _tolerance(0.02, "The share of messages in which the candidate may lack an obstacle.")
    max_extra_obstacles: float = _tolerance(0.05, "The share of messages in which the candidate may add an obstacle.")
    obstacle_tolerance_s: float = _tolerance(
        0.5, "For how many seconds on end one obstacle may be in one bag only.", highest=1_000_000
    )
    attribute_tolerance: float = _tolerance(0.2, "An attribute has changed if its class does, or its score by more.")
    max_attribute_changes: float = _tolerance(0.05, "The share of boxes whose attribute may change.")
    max_relabelled_tracks: float = _tolerance(
        0.0, "The share of tracks that may surely have another attribute for most of their time."
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            highest = each.metadata["highest"]
            if value is not each.default and not (isinstance(value, int | float) and 0 <= value <= highest):
                raise TkdnnError(f"{each.name} cannot be {value!r}: give a number from 0 to {highest}.")
