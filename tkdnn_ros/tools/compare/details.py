"""Adds up what became of all that other tasks give beside boxes: masks, keypoints and maps."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tkdnn_ros.bags.results.reader import Result
from tkdnn_ros.images.masks import Flags
from tkdnn_ros.tools.compare.maps import map_difference
from tkdnn_ros.tools.compare.shapes import changed_keypoints, changed_masks
from tkdnn_ros.tools.compare.tolerances import Tolerances

NOUNS = {
    "instances": "masks",
    "keypoints": "sets of keypoints",
    "classes": "class maps",
    "confidence": "confidence maps",
    "depth": "depth maps",
    "relative_depth": "relative depth maps",
}
"""What is counted on each topic."""
OF_BOXES = ("instances", "keypoints")


@dataclass
class DetailTally:
    """One such topic of one camera, over the frames that both bags have."""

    compared: int = 0
    """Paired boxes, or maps in which any pixel has a value."""
    changed: int = 0
    missing_frames: int = 0
    """Only the reference has the topic's message for these."""
    added_frames: int = 0
    worst_share: float = 0.0
    """The most pixels that differ in one map."""


@dataclass
class Altered:
    """What has changed in one frame."""

    rows: set[int] = field(default_factory=set)
    """The reference's boxes whose mask or keypoints have."""
    maps: dict[str, Flags] = field(default_factory=dict)
    """The pixels that differ in each map that has, by topic."""

    def __len__(self) -> int:
        return len(self.rows) + len(self.maps)

    @property
    def weight(self) -> float:
        """On the scale on which a box that comes or goes weighs from 1 to 2."""
        return 0.5 * len(self.rows) + sum(1 + float(where.mean()) for where in self.maps.values())


def compare_details(
    tallies: dict[str, DetailTally],
    reference: Result,
    candidate: Result,
    partners: Mapping[int, int],
    classes: Collection[str],
    tolerances: Tolerances,
) -> Altered:
    """Adds one frame to the tallies, which go by topic. `partners` pairs the reference's boxes with the candidate's."""
    altered, ours, theirs = Altered(), reference.detections, candidate.detections
    names = reference.details | candidate.details
    if "instances" in reference.details & candidate.details:  # a segment model's class map says nothing more
        names -= {"classes"}
    for name in sorted(names):
        tally = tallies.setdefault(name, DetailTally())
        if name not in candidate.details:
            tally.missing_frames += 1
        elif name not in reference.details:
            tally.added_frames += 1
        elif name in OF_BOXES:
            if name == "instances" and ours.mask is not None and theirs.mask is not None:
                rows = set(changed_masks(ours.mask, theirs.mask, partners, tolerances))
            else:
                rows = set(changed_keypoints(ours, theirs, partners, tolerances))
            altered.rows |= rows
            tally.compared += len(partners)
            tally.changed += len(rows)
        elif not math.isnan((found := map_difference(name, reference, candidate, classes, tolerances)).share):
            tally.compared += 1
            tally.changed += found.is_change
            tally.worst_share = max(tally.worst_share, found.share)
            if found.is_change:
                altered.maps[name] = found.where
    return altered
