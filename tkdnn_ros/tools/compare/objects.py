"""Whether two runs listed the same objects, with the same places, sizes, headings and velocities."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from tkdnn_ros.bags.results_reader import Floats, ObjectList
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.tools.compare.boxes import LATE_DETECTIONS, IdMatches
from tkdnn_ros.tools.compare.pairing import MessagePair
from tkdnn_ros.tools.compare.tolerances import Tolerances

UNKNOWN = "unknown"
"""The class of an object that no box explains."""
REACH_M = 2.0
"""A thing this far beyond the tolerance is taken for another one."""
_SIZE_FLOOR_M = 0.1
"""A side may always change by this much, which is one cell of the points that it is measured on."""
_OBLONG_RATIO = 1.5
_OBLONG_EXCESS_M = 0.3
"""Only a footprint that is longer than it is wide, by that ratio and by this much, has a heading to speak of."""
_SPEED_SHARE = 0.1
"""A velocity may change by this share of the speed, on top of its tolerance."""


@dataclass
class ObjectCounts:
    """What became of some objects. Each counts once in every pair of messages."""

    same: int = 0
    """In the same place."""
    displaced: int = 0
    missed: int = 0
    extra: int = 0
    resized: int = 0
    oblong: int = 0
    """The pairs whose headings were compared."""
    turned: int = 0
    moving: int = 0
    """The pairs that move in either bag."""
    velocity_changed: int = 0

    @property
    def paired(self) -> int:
        """How many have a partner."""
        return self.same + self.displaced

    @property
    def changed(self) -> int:
        """How many are displaced, or are in one bag only."""
        return self.displaced + self.missed + self.extra


@dataclass
class ObjectComparison(ObjectCounts):
    """What became of all objects."""

    classes: dict[str, ObjectCounts] = field(default_factory=lambda: defaultdict(ObjectCounts))
    farthest_m: float = 0.0
    """The largest distance between an object and its partner."""
    other_frames: tuple[str, str] | None = None
    """The coordinate frames of the two bags, if they differ."""
    ids: IdMatches = field(default_factory=IdMatches)

    def count(self, class_name: str, name: str) -> None:
        """Adds one to a field of `ObjectCounts`, for the class and for the whole."""
        for counts in (self, self.classes[coco_spelling(class_name)]):
            setattr(counts, name, getattr(counts, name) + 1)

    def of_classes(self, names: Iterable[str]) -> ObjectCounts:
        """The sum over these classes."""
        total: Counter[str] = Counter()
        for name in names:
            total.update(vars(self.classes[name]))
        return ObjectCounts(**total)


class ObjectMatch(NamedTuple):
    """An object and its partner, by their rows."""

    metres: float
    reference: int
    candidate: int


def compare_objects(
    reference: Sequence[ObjectList],
    candidate: Sequence[ObjectList],
    pairs: Iterable[MessagePair],
    tolerances: Tolerances,
) -> ObjectComparison:
    """Compares the paired lists. One that lies between two of the other bag is held to the one that it is more like."""
    found = ObjectComparison()
    velocity_changes: Counter[str] = Counter()
    for pair in pairs:
        choices = [(reference[ours], candidate[theirs]) for ours, theirs in product(pair.reference, pair.candidate)]
        ours, theirs, matches = _most_alike(choices, tolerances.position_tolerance)
        if ours.frame_id != theirs.frame_id:
            found.other_frames = (ours.frame_id, theirs.frame_id)
            continue
        for row in set(range(len(ours))) - {match.reference for match in matches}:
            found.count(ours.class_name[row], "missed")
        for row in set(range(len(theirs))) - {match.candidate for match in matches}:
            found.count(theirs.class_name[row], "extra")
        for match in matches:
            object_id = ours.ids[match.reference]
            found.farthest_m = max(found.farthest_m, match.metres)
            found.ids.add(object_id, theirs.ids[match.candidate])
            for name in _findings(ours, theirs, match, tolerances):
                if name == "velocity_changed":
                    velocity_changes[object_id] += 1
                    if velocity_changes[object_id] <= LATE_DETECTIONS:
                        continue
                found.count(ours.class_name[match.reference], name)
    return found


def match_objects(reference: ObjectList, candidate: ObjectList, tolerance_m: float) -> list[ObjectMatch]:
    """Pairs the objects of one class, the nearest first, once the reference's have moved on to the candidate's time."""
    our_classes = np.array([*map(coco_spelling, reference.class_name)], object)
    their_classes = np.array([*map(coco_spelling, candidate.class_name)], object)
    with np.errstate(all="ignore"):  # a position that is not finite finds no partner
        position = reference.position
        if reference.velocity is not None:
            position = position + np.nan_to_num(reference.velocity) * ((candidate.stamp_ns - reference.stamp_ns) / 1e9)
        metres = np.linalg.norm(position[:, None] - candidate.position, axis=2)
    rows, columns = np.nonzero((our_classes[:, None] == their_classes) & (metres <= tolerance_m + REACH_M))
    matches: dict[int, ObjectMatch] = {}
    taken = set()
    for match in sorted(map(ObjectMatch, metres[rows, columns].tolist(), rows.tolist(), columns.tolist())):
        if match.reference not in matches and match.candidate not in taken:
            matches[match.reference] = match
            taken.add(match.candidate)
    return list(matches.values())


def _most_alike(
    choices: list[tuple[ObjectList, ObjectList]], tolerance_m: float
) -> tuple[ObjectList, ObjectList, list[ObjectMatch]]:
    """The first pair of lists with the fewest changes, and its matches."""
    matched = []
    changes = []
    for ours, theirs in choices:
        matches = match_objects(ours, theirs, tolerance_m)
        matched.append((ours, theirs, matches))
        changes.append(len(ours) + len(theirs) - 2 * sum(match.metres <= tolerance_m for match in matches))
    return matched[changes.index(min(changes))]


def _findings(ours: ObjectList, theirs: ObjectList, match: ObjectMatch, tolerances: Tolerances) -> Iterable[str]:
    """The fields of `ObjectCounts` that one pair adds to. Each test is written so that NaN is a change."""
    yield "same" if match.metres <= tolerances.position_tolerance else "displaced"

    our_size, our_heading = _along_longer_side(ours, match.reference)
    their_size, their_heading = _along_longer_side(theirs, match.candidate)
    allowed = np.maximum(_SIZE_FLOOR_M, tolerances.size_tolerance * np.minimum(our_size, their_size))
    if not (abs(our_size - their_size) <= allowed).all():
        yield "resized"

    if _is_oblong(our_size) and _is_oblong(their_size):
        yield "oblong"
        turn = (their_heading - our_heading + 90) % 180 - 90
        if not abs(turn) <= tolerances.heading_tolerance:
            yield "turned"

    if ours.velocity is not None and theirs.velocity is not None:
        velocities = np.array([ours.velocity[match.reference], theirs.velocity[match.candidate]])
        speed = np.linalg.norm(velocities, axis=1).max()
        change = np.linalg.norm(velocities[0] - velocities[1])
        has_changed = not change <= tolerances.velocity_tolerance + _SPEED_SHARE * speed
        if has_changed or speed > tolerances.velocity_tolerance:
            yield "moving"
        if has_changed:
            yield "velocity_changed"


def _along_longer_side(objects: ObjectList, row: int) -> tuple[Floats, float]:
    """An object's size with the longer side first, and that side's direction in degrees. Either may be its length."""
    length, width, height = objects.size[row]
    heading = float(np.degrees(objects.heading[row]))
    if width > length:
        return np.array([width, length, height]), heading + 90
    return objects.size[row], heading


def _is_oblong(size: Floats) -> bool:
    return size[0] >= max(_OBLONG_RATIO * size[1], size[1] + _OBLONG_EXCESS_M)
