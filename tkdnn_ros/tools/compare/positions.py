"""Whether two runs put the same objects in the same places."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from tkdnn_ros.bags.results.objects import ObjectList
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.tools.compare.identities import Identities

_REACH_M = 2.0
"""An object this far beyond the tolerance is taken for another one."""


@dataclass
class ObjectComparison:
    """What became of the objects, over all lists."""

    paired_lists: int = 0
    missing_lists: int = 0
    """In the reference only."""
    other_frames: tuple[str, str] | None = None
    """The coordinate frames of the two bags, if they differ."""
    same: int = 0
    displaced: int = 0
    missed: int = 0
    extra: int = 0
    farthest_m: float = 0.0
    """The largest distance between an object and its partner."""
    ids: Identities = field(default_factory=Identities)

    @property
    def changed(self) -> int:
        """How many objects are displaced, or are in one bag only."""
        return self.displaced + self.missed + self.extra


def compare_objects(
    reference: Mapping[int, list[ObjectList]], candidate: Mapping[int, list[ObjectList]], tolerance_m: float
) -> ObjectComparison:
    """Pairs two bags' lists by stamp, and by order within a stamp."""
    found = ObjectComparison()
    for stamp_ns, lists in reference.items():
        for ours, theirs in zip_longest(lists, candidate.get(stamp_ns, [])[: len(lists)]):
            found.missing_lists += theirs is None
            found.paired_lists += theirs is not None
            if theirs and ours.frame_id != theirs.frame_id:
                found.other_frames = ours.frame_id, theirs.frame_id
            elif theirs:
                _add(found, ours, theirs, tolerance_m)
    return found


def _add(found: ObjectComparison, reference: ObjectList, candidate: ObjectList, tolerance_m: float) -> None:
    """Pairs the objects of one class, the nearest first."""
    ours, theirs = (np.array([*map(coco_spelling, side.class_name)], object) for side in (reference, candidate))
    with np.errstate(all="ignore"):  # a position that is not finite finds no partner
        metres = np.linalg.norm(reference.position[:, None] - candidate.position, axis=2)
    rows, columns = np.nonzero((ours[:, None] == theirs) & (metres <= tolerance_m + _REACH_M))
    missed, extra = set(range(len(ours))), set(range(len(theirs)))
    for apart, row, column in sorted(zip(metres[rows, columns].tolist(), rows.tolist(), columns.tolist(), strict=True)):
        if row in missed and column in extra:
            missed.remove(row)
            extra.remove(column)
            found.same += apart <= tolerance_m
            found.displaced += apart > tolerance_m
            found.farthest_m = max(found.farthest_m, apart)
            found.ids.add(reference.ids[row], candidate.ids[column])
    found.missed += len(missed)
    found.extra += len(extra)
