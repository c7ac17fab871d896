"""Compares what comes beside boxes: masks, keypoints, class maps, confidence and depth; and attributes."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.bags.results_reader import RecordedFrame
from tkdnn_ros.detections import NO_CLASS, Attribute, Detections
from tkdnn_ros.images.maps import runs_of
from tkdnn_ros.images.masks import Flags, Masks, Patch, instances_of
from tkdnn_ros.models.labels import coco_spelling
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
"""The topics that have an entry for each box. The others are maps."""
_SMALL_CLASS = 0.1
"""A class that comes or goes counts from this part of `pixel_tolerance` on, so that a far pedestrian does."""
_LATE_ATTRIBUTES = 3
"""A track can be confirmed a few frames later in one run, and then have to wait its turn for the classifier."""
_TIED_ATTRIBUTE = 0.6
"""A track keeps its attribute until another leads clearly, so rounding can decide between two up to this score."""
_SURE_ATTRIBUTE = 0.7
"""Two runs that are each this sure of another class contradict each other."""
_STRIP_PIXELS = 1 << 16
"""What is worked out for so many pixels stays in the CPU's cache."""
_NEIGHBOURS = np.ones((3, 3), np.uint8)


@dataclass
class DetailCounts:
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
class DetailChanges:
    """What has changed in one frame."""

    rows: set[int] = field(default_factory=set)
    """The reference's boxes whose mask, keypoints or attribute have."""
    maps: dict[str, Flags] = field(default_factory=dict)
    """The pixels that differ in each map that has, by topic."""

    def __len__(self) -> int:
        return len(self.rows) + len(self.maps)

    @property
    def weight(self) -> float:
        """On the scale on which a box that comes or goes weighs from 1 to 2."""
        shares = [np.count_nonzero(where) / where.size for where in self.maps.values()]
        return 0.5 * len(self.rows) + len(shares) + float(sum(shares))


class _MapDifference(NamedTuple):
    where: Flags
    share: float
    """Of the pixels that have a value in either map. NaN if none has."""
    is_change: bool


def compare_details(
    totals: dict[str, DetailCounts],
    reference: RecordedFrame,
    candidate: RecordedFrame,
    partners: Mapping[int, int],
    classes: Collection[str],
    tolerances: Tolerances,
) -> DetailChanges:
    """Adds one frame to the totals, which go by topic. `partners` pairs the reference's boxes with the candidate's."""
    changes = DetailChanges()
    names = reference.details | candidate.details
    if "instances" in reference.details & candidate.details:  # a segment model's class map says nothing more
        names -= {"classes"}
    for name in sorted(names):
        counts = totals.setdefault(name, DetailCounts())
        if name not in candidate.details:
            counts.missing_frames += 1
        elif name not in reference.details:
            counts.added_frames += 1
        elif name in OF_BOXES:
            find_changed = _changed_masks if name == "instances" else _changed_keypoints
            rows = set(find_changed(reference.detections, candidate.detections, partners, tolerances))
            changes.rows |= rows
            counts.compared += len(partners)
            counts.changed += len(rows)
        else:
            difference = _map_difference(name, reference, candidate, classes, tolerances)
            if not math.isnan(difference.share):
                counts.compared += 1
                counts.changed += difference.is_change
                counts.worst_share = max(counts.worst_share, difference.share)
            if difference.is_change:
                changes.maps[name] = difference.where
    return changes


def _changed_masks(
    reference: Detections, candidate: Detections, partners: Mapping[int, int], tolerances: Tolerances
) -> Iterator[int]:
    """The reference's rows whose mask is not that of their partner. Each mask is only what no better one covers."""
    assert reference.mask is not None and candidate.mask is not None
    if reference.mask.shape[1:] != candidate.mask.shape[1:]:
        yield from partners
        return
    patches = (reference.mask.patches, candidate.mask.patches)
    unequal = {row: other for row, other in partners.items() if not _are_equal(patches[0][row], patches[1][other])}
    if not unequal:
        return
    our_numbers = instances_of(reference.mask)
    their_numbers = instances_of(candidate.mask)
    backwards = {partner: row for row, partner in partners.items()}
    for row, partner in unequal.items():
        window = _window(reference.mask, row, candidate.mask, partner)
        ours = our_numbers[window]
        theirs = their_numbers[window]
        is_open = ~(_lies_on_top(ours, row, partners, partner) | _lies_on_top(theirs, partner, backwards, row))
        if _masks_differ((ours == row + 1) & is_open, (theirs == partner + 1) & is_open, tolerances.min_mask_iou):
            yield row


def _are_equal(first: Patch, second: Patch) -> bool:
    """For patches from a bag, which are upright and as small as they can be."""
    return first.place == second.place and np.array_equal(first.words, second.words)


def _window(ours: Masks, row: int, theirs: Masks, partner: int) -> tuple[slice, ...]:
    """The rows and columns that hold both masks, of which one may be empty."""
    places = [patch.place for patch in (ours.patches[row], theirs.patches[partner]) if patch.columns]
    axes = zip(*places, strict=True)
    return tuple(slice(min(at.start for at in axis), max(at.stop for at in axis)) for axis in axes)


def _lies_on_top(numbers: NDArray[np.uint16], row: int, partners: Mapping[int, int], partner: int) -> Flags:
    """The pixels of masks that cover this row's in this run alone, as when two near-equal scores swap places."""
    covers = [False, *(partners.get(other, partner) >= partner for other in range(row)), False]
    return np.take(covers, numbers, mode="clip")


def _masks_differ(first: Flags, second: Flags, min_iou: float) -> bool:
    """Outlines that stay within a pixel of each other are the same, however little a thin mask then overlaps."""
    if np.count_nonzero(first & second) >= min_iou * np.count_nonzero(first | second):
        return False
    return _reaches_beyond(first, second) or _reaches_beyond(second, first)


def _reaches_beyond(mask: Flags, other: Flags) -> bool:
    near_other = cv2.dilate(other.view(np.uint8), _NEIGHBOURS).view(bool)
    return bool((mask & ~near_other).any())


def _changed_keypoints(
    reference: Detections, candidate: Detections, partners: Mapping[int, int], tolerances: Tolerances
) -> Iterator[int]:
    """The reference's rows in which any point has moved or has been re-scored."""
    assert reference.keypoints is not None and candidate.keypoints is not None
    if reference.keypoints.shape[1:] != candidate.keypoints.shape[1:]:
        yield from partners
        return
    for row, partner in partners.items():
        change = reference.keypoints[row] - candidate.keypoints[partner]
        longer_side = (reference.xyxy[row, 2:] - reference.xyxy[row, :2]).max()
        is_near = np.linalg.norm(change[:, :2], axis=1) <= max(1.0, tolerances.keypoint_tolerance * longer_side)
        is_as_sure = abs(change[:, 2]) <= tolerances.score_tolerance
        if not (is_near & is_as_sure).all():  # NaN too
            yield row


def _map_difference(
    name: str, reference: RecordedFrame, candidate: RecordedFrame, classes: Collection[str], tolerances: Tolerances
) -> _MapDifference:
    """Compares the maps of the topic `name`. With `classes`, a class map holds only those."""
    ours = reference.maps[name]
    theirs = candidate.maps[name]
    if ours.shape != theirs.shape:
        return _MapDifference(np.ones(ours.shape, bool), 1.0, True)
    if name == "classes":
        differs, known, lost_pixels = _compare_classes(ours, theirs, *_one_numbering(reference, candidate, classes))
    elif name == "confidence":
        differs = cv2.absdiff(ours, theirs) > math.floor(tolerances.score_tolerance * 255)
        known = cv2.countNonZero(ours | theirs)
        lost_pixels = 0
    else:
        differs, known = _compare_depths(ours, theirs, tolerances.depth_tolerance)
        lost_pixels = 0
    count = np.count_nonzero(differs)
    is_change = max(float(count), lost_pixels / _SMALL_CLASS) > tolerances.pixel_tolerance * known
    return _MapDifference(differs, count / known if known else np.nan, bool(is_change))


def _compare_depths(ours: NDArray[np.float32], theirs: NDArray[np.float32], tolerance: float) -> tuple[Flags, int]:
    """The pixels that differ, and how many have a depth in either map."""
    differs = np.empty(ours.shape, bool)
    known = 0
    step = max(1, _STRIP_PIXELS // ours.shape[1])
    for top in range(0, len(ours), step):
        first = ours[top : top + step]
        second = theirs[top : top + step]
        is_known = np.isfinite(first) | np.isfinite(second)
        with np.errstate(invalid="ignore"):
            differs[top : top + step] = is_known & ~(abs(first - second) <= tolerance * np.minimum(first, second))
        known += int(np.count_nonzero(is_known))
    return differs, known


def _one_numbering(
    reference: RecordedFrame, candidate: RecordedFrame, classes: Collection[str]
) -> list[NDArray[np.int16]]:
    """For each side, a table from class ids to numbers that go by name, with 0 for no class.

    Where a bag lacks the names, the other's serve.
    """
    numbers: dict[str, int] = {}
    chosen = set(map(coco_spelling, classes))
    tables: list[NDArray[np.int16]] = []
    for own, other in ((reference, candidate), (candidate, reference)):
        names = own.class_names or other.class_names
        table = np.zeros(NO_CLASS + 1, np.int16)
        for class_id in range(NO_CLASS):
            name = coco_spelling(names.get(class_id, str(class_id)))
            if name in chosen or not chosen:
                table[class_id] = numbers.setdefault(name, len(numbers) + 1)
        tables.append(table)
    return tables


def _compare_classes(
    ours: NDArray[np.uint8], theirs: NDArray[np.uint8], our_table: NDArray[np.int16], their_table: NDArray[np.int16]
) -> tuple[Flags, int, int]:
    """The pixels that differ, how many have a class in either map, and how many the largest lost class changed.

    A class is lost if more of its pixels changed than stayed.
    """
    _, lengths, (our_ids, their_ids) = runs_of(ours, theirs)
    first = our_table[our_ids]
    second = their_table[their_ids]
    differs = first != second

    def pixels(numbers: NDArray[np.int16], where: Flags) -> NDArray[Any]:
        return np.bincount(numbers[where], lengths[where], 2 * NO_CLASS + 1)[1:]

    changed = pixels(first, differs) + pixels(second, differs)
    lost_pixels = changed.max(where=changed > pixels(first, ~differs), initial=0)
    known = lengths[(first > 0) | (second > 0)].sum()
    return differs.repeat(lengths).reshape(ours.shape), int(known), int(lost_pixels)


@dataclass
class _TrackAttributes:
    """One track of the reference, counted in its paired boxes."""

    compared: int = 0
    one_sided: int = 0
    """With an attribute in one run only."""
    surely_other: int = 0


@dataclass
class AttributeMatches:
    """The attributes that two runs gave to the same boxes of one camera."""

    changes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The boxes whose attribute has changed, by its two names. These are alike for another score, or empty for none."""
    near_ties: int = 0
    """The boxes with another attribute, of which neither run is sure. These have not changed."""
    _tracks: dict[str, _TrackAttributes] = field(default_factory=lambda: defaultdict(_TrackAttributes))

    def add(
        self, reference: RecordedFrame, candidate: RecordedFrame, partners: Mapping[int, int], tolerance: float
    ) -> set[int]:
        """Adds one frame. Returns the reference's rows whose attribute has changed."""
        rows = set()
        for row, partner in partners.items():
            ours = attribute_of(reference.detections, row)
            theirs = attribute_of(candidate.detections, partner)
            is_tracked = reference.ids[row] and candidate.ids[partner]  # a lost id counts among the ids
            if is_tracked and (ours or theirs) and self._differ(reference.ids[row], ours, theirs, tolerance):
                self.changes[ours.class_name if ours else "", theirs.class_name if theirs else ""] += 1
                rows.add(row)
        return rows

    @property
    def compared(self) -> int:
        """How many paired boxes have an attribute in either run."""
        return sum(track.compared for track in self._tracks.values())

    @property
    def changed(self) -> int:
        return self.changes.total()

    @property
    def tracks(self) -> int:
        return len(self._tracks)

    @property
    def relabelled(self) -> list[str]:
        """The reference's tracks that surely have another attribute, for most of their time."""
        return [
            name
            for name, track in self._tracks.items()
            if track.surely_other > max(track.compared / 2, _LATE_ATTRIBUTES)
        ]

    def _differ(self, name: str, ours: Attribute | None, theirs: Attribute | None, tolerance: float) -> bool:
        track = self._tracks[name]
        track.compared += 1
        if ours is None or theirs is None:
            track.one_sided += 1
            return track.one_sided > _LATE_ATTRIBUTES
        is_as_sure = abs(ours.score - theirs.score) <= tolerance  # never for NaN
        if ours.class_name == theirs.class_name:
            return not is_as_sure
        if is_as_sure and max(ours.score, theirs.score) <= _TIED_ATTRIBUTE:
            self.near_ties += 1
            return False
        track.surely_other += min(ours.score, theirs.score) >= _SURE_ATTRIBUTE
        return True


def attribute_of(boxes: Detections, row: int) -> Attribute | None:
    return None if boxes.attribute is None else boxes.attribute[row]
