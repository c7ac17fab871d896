"""Pairs the frames of two bags, matches their boxes and their tracks, and adds up what changed for each camera."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from tkdnn_ros.bags.frames import read_ahead
from tkdnn_ros.bags.results_reader import RecordedFrame, ResultsReader
from tkdnn_ros.detections import Detections
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.options import Options
from tkdnn_ros.perception.matching import box_corners, match_boxes, overlaps
from tkdnn_ros.tools.compare.details import AttributeMatches, DetailChanges, DetailCounts, compare_details
from tkdnn_ros.tools.compare.pairing import FrameStamps
from tkdnn_ros.tools.compare.spill import WaitingFrames
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.reports import ProgressCallback

_NMS_MARGIN = 0.05
"""Overlaps jitter as scores do, so one this far under `nms_iou` may have been over it in the other run."""
_SURE = 0.7
"""A box with this score is never excused as the last one of a full frame."""
_PIXEL = 1.0
"""Edges that stay this close have not moved, however little a tiny box then overlaps its partner."""
_TURNS = (np.arange(4) + np.arange(4)[:, None]) % 4
"""A box's corners in order, from each of them on."""

LATE_DETECTIONS = 2
"""Rounding can confirm a track, or its motion, this many detections later in one run than in the other."""


class MatchStatus(Enum):
    """What became of a box."""

    SAME = "same"
    BORDERLINE = "borderline"
    """In one bag only, with a score at the threshold or at the end of a full frame."""
    MISSED = "missed"
    EXTRA = "extra"
    MOVED = "moved"
    RESCORED = "rescored"


CHANGES = {
    MatchStatus.MISSED: "missed",
    MatchStatus.EXTRA: "extra",
    MatchStatus.MOVED: "moved",
    MatchStatus.RESCORED: "re-scored",
}
"""The statuses that count against the candidate, each with its word."""
WORST_FRAMES = 12
_WEIGHTS = {MatchStatus.RESCORED: 0.5, MatchStatus.MOVED: 0.25}


@dataclass(frozen=True)
class BoxFilter:
    """How a detector chose which boxes to report."""

    threshold: float
    nms_iou: float
    max_detections: int

    @classmethod
    def least_excusing(cls, first: "BoxFilter", second: "BoxFilter") -> "BoxFilter":
        """The filter that excuses a box only where those of both runs would."""
        return cls(
            min(first.threshold, second.threshold),
            max(first.nms_iou, second.nms_iou),
            max(first.max_detections, second.max_detections),
        )


@dataclass(frozen=True)
class BoxMatch:
    """A pair of boxes, or a box without a partner."""

    status: MatchStatus
    class_name: str
    reference: int | None
    """The box's index on each side that has it."""
    candidate: int | None


@dataclass
class BoxCounts:
    """The sum of matches, over the frames that both bags have."""

    reference: int = 0
    """How many boxes each side has."""
    candidate: int = 0
    matched: int = 0
    statuses: Counter[MatchStatus] = field(default_factory=Counter)

    def add(self, match: BoxMatch) -> None:
        self.reference += match.reference is not None
        self.candidate += match.candidate is not None
        self.matched += match.reference is not None and match.candidate is not None
        self.statuses[match.status] += 1


def compare_boxes(
    reference: Detections, candidate: Detections, filters: tuple[BoxFilter, BoxFilter], tolerances: Tolerances
) -> list[BoxMatch]:
    """A match for each pair of boxes, and one for each box without a partner. `filters` are the two runs'."""
    if reference.xywhr is not None or candidate.xywhr is not None:
        reference = _oriented(reference)
        candidate = _oriented(candidate)
    found = match_boxes(reference, candidate, min(0.5, tolerances.min_iou))
    reference_names = [coco_spelling(name) for name in reference.class_name]
    candidate_names = [coco_spelling(name) for name in candidate.class_name]
    shared = BoxFilter.least_excusing(*filters)
    matches = []
    for ours, theirs, iou in found.pairs:
        status = _status_of_pair(reference, ours, candidate, theirs, iou, shared, tolerances)
        matches.append(BoxMatch(status, reference_names[ours], ours, theirs))
    for ours in found.missed:
        excuse = _excuse(reference, ours, candidate, shared, tolerances.score_tolerance)
        matches.append(BoxMatch(excuse or MatchStatus.MISSED, reference_names[ours], ours, None))
    for theirs in found.extra:
        excuse = _excuse(candidate, theirs, reference, shared, tolerances.score_tolerance)
        matches.append(BoxMatch(excuse or MatchStatus.EXTRA, candidate_names[theirs], None, theirs))
    return matches


def _status_of_pair(
    reference: Detections,
    ours: int,
    candidate: Detections,
    theirs: int,
    iou: float,
    shared: BoxFilter,
    tolerances: Tolerances,
) -> MatchStatus:
    score_drop = reference.score[ours] - candidate.score[theirs]
    if abs(score_drop) <= tolerances.score_tolerance:  # never for NaN
        has_moved = iou < tolerances.min_iou and _shift(reference[ours], candidate[theirs]) > _PIXEL
        return MatchStatus.MOVED if has_moved else MatchStatus.SAME
    # These may be two boxes: NMS dropped the better one on the other side, and so spared a weaker neighbour.
    if score_drop > 0:
        has_rival = _has_rival(reference, ours, candidate, shared, tolerances.score_tolerance)
    else:
        has_rival = _has_rival(candidate, theirs, reference, shared, tolerances.score_tolerance)
    return MatchStatus.MOVED if has_rival else MatchStatus.RESCORED


def _oriented(boxes: Detections) -> Detections:
    """Upright boxes as oriented ones, since a bag cannot tell an angle of 0 from none."""
    if boxes.xywhr is not None:
        return boxes
    starts = boxes.xyxy[:, :2]
    ends = boxes.xyxy[:, 2:]
    return replace(boxes, xywhr=np.hstack([(starts + ends) / 2, ends - starts, np.zeros_like(starts[:, :1])]))


def _shift(first: Detections, second: Detections) -> float:
    """How far any corner of one box has moved along x or y. An oriented box may start at any of its corners."""
    shifts = np.abs(box_corners(first)[0, _TURNS] - box_corners(second))
    return float(shifts.max(axis=(1, 2)).min())


def _excuse(own: Detections, index: int, other: Detections, shared: BoxFilter, tolerance: float) -> MatchStatus | None:
    """Why rounding alone could have kept a box out of the other run's results, if it could."""
    score = own.score[index]
    if score <= shared.threshold + tolerance:
        return MatchStatus.BORDERLINE
    is_full = min(len(own), len(other)) >= shared.max_detections
    if is_full and score < _SURE and score <= other.score.min() + tolerance:
        return MatchStatus.BORDERLINE
    return MatchStatus.MOVED if _has_rival(own, index, other, shared, tolerance) else None


def _has_rival(own: Detections, index: int, other: Detections, shared: BoxFilter, tolerance: float) -> bool:
    """Whether the other run has a box for which NMS could have dropped this one: of two near-equal, it keeps either."""
    name = coco_spelling(own.labels[own.class_id[index]])
    rivals = np.array([coco_spelling(each) == name for each in other.labels], bool)[other.class_id]
    rivals &= other.score >= own.score[index] - tolerance
    overlap = overlaps(own[index], other[rivals])
    return bool((overlap >= max(shared.nms_iou - _NMS_MARGIN, _NMS_MARGIN)).any())


@dataclass
class IdMatches:
    """The ids that two runs gave to the same boxes, or to the same objects."""

    _pairs: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, reference: str, candidate: str) -> None:
        """Counts one detection. An empty id is that of an unconfirmed track."""
        if reference or candidate:
            self._pairs[reference, candidate] += 1

    @property
    def compared(self) -> int:
        """How many detections have an id in either run."""
        return self._pairs.total()

    def changes(self) -> dict[tuple[str, str], int]:
        """The detections that no one-to-one renaming explains, by their two ids, the commonest first.

        Each track is renamed to the free one with which it shares most detections.
        """
        renamed: set[str] = set()
        taken: set[str] = set()
        changes: Counter[tuple[str, str]] = Counter()
        for (reference, candidate), count in self._pairs.most_common():
            if not (reference and candidate):
                changes[reference, candidate] = count - LATE_DETECTIONS
            elif reference in renamed or candidate in taken:
                changes[reference, candidate] = count
            else:
                renamed.add(reference)
                taken.add(candidate)
        return {ids: count for ids, count in changes.most_common() if count > 0}

    @property
    def changed(self) -> int:
        """How many detections a switch, a split or a merge has put on another track."""
        return sum(self.changes().values())


class TimelinePoint(NamedTuple):
    """One frame or message of the reference, on the report's timeline."""

    seconds: float
    changes: dict[str, int] | None
    """The count of each kind of change that it has. None where the candidate lacks it."""


@dataclass
class CameraComparison:
    """What became of one camera's results."""

    paired_frames: int = 0
    missing_frames: int = 0
    """In the reference only."""
    added_frames: int = 0
    """In the candidate only."""
    boxes: BoxCounts = field(default_factory=BoxCounts)
    classes: dict[str, BoxCounts] = field(default_factory=lambda: defaultdict(BoxCounts))
    timeline: list[TimelinePoint] = field(default_factory=list)
    ids: IdMatches | None = None
    """None unless both bags have ids."""
    details: dict[str, DetailCounts] = field(default_factory=dict)
    """Its masks, keypoints and maps, by the last part of their topic."""
    attributes: AttributeMatches = field(default_factory=AttributeMatches)


@dataclass(frozen=True)
class FramePair:
    """One frame as the two runs saw it."""

    reference: RecordedFrame
    candidate: RecordedFrame
    matches: list[BoxMatch]
    details: DetailChanges

    @property
    def weight(self) -> float:
        """How much has changed. Sure boxes that come or go count most."""
        return self.details.weight + sum(map(self._weight_of, self.matches))

    def _weight_of(self, match: BoxMatch) -> float:
        if match.status is MatchStatus.MISSED:
            return 1 + float(np.nan_to_num(self.reference.detections.score[match.reference]))
        if match.status is MatchStatus.EXTRA:
            return 1 + float(np.nan_to_num(self.candidate.detections.score[match.candidate]))
        return _WEIGHTS.get(match.status, 0)


class FrameComparer:
    """Compares the frames of two bags. Its attributes are whole after `run`.

    Args:
        reference: The reference's results.
        candidate: The candidate's.
        tolerances: How much they may differ.
        classes: The classes that were chosen, if any.
        threshold: The detector's, for a bag that does not record it. None takes the other bag's, or the default.
    """

    def __init__(
        self,
        reference: ResultsReader,
        candidate: ResultsReader,
        tolerances: Tolerances,
        classes: Sequence[str],
        threshold: float | None,
    ) -> None:
        self._readers = (reference, candidate)
        self._tolerances = tolerances
        self._classes = classes
        self._given_threshold = threshold
        names = sorted({*reference.cameras.values(), *candidate.cameras.values()})
        self.cameras = {name: CameraComparison() for name in names}
        self.thresholds = [Options.threshold if threshold is None else threshold] * 2
        """The reference's and the candidate's, in the last frame that both have."""
        self.has_attributes = [False, False]
        """Whether the reference has any, and whether the candidate has."""
        self.stamps = FrameStamps()
        self._ids = {name: IdMatches() for name in names}
        self._worst: list[tuple[float, int, FramePair]] = []
        self._pairs = 0

    @property
    def worst(self) -> list[FramePair]:
        """The frames that changed most, the worst first."""
        return [pair for *_, pair in sorted(self._worst, reverse=True)]

    def run(self, spill_file: IO[bytes], progress: ProgressCallback) -> None:
        """Reads both bags side by side. The reference's frames wait for the candidate's."""
        reference, candidate = self._readers
        waiting = WaitingFrames(spill_file)
        with closing(_frames_of(reference)) as references, closing(_frames_of(candidate)) as candidates:

            def read_reference_until(is_enough: Callable[[], bool]) -> None:
                while not is_enough() and (frame := next(references, None)):
                    waiting.add(frame)
                    self.stamps.add(frame.key, frame.seconds)
                    self.has_attributes[0] |= frame.detections.attribute is not None
                    progress("reference", waiting.added, reference.total)

            for done, frame in enumerate(candidates, 1):
                read_reference_until(partial(waiting.has, frame.key))
                if frame.detections.attribute is not None:  # they count only if the reference has any, even later
                    self.has_attributes[1] = True
                    read_reference_until(lambda: self.has_attributes[0])
                if waiting.has(frame.key):
                    self._add_pair(waiting.take(frame.key), frame)
                else:
                    self.cameras[frame.key.camera].added_frames += 1
                    self.stamps.add(frame.key, None)
                progress("candidate", done, candidate.total)
            read_reference_until(lambda: False)
        for frame in waiting.frames.values():
            camera = self.cameras[frame.key.camera]
            camera.missing_frames += 1
            camera.timeline.append(TimelinePoint(frame.seconds, None))
        if reference.has_ids and candidate.has_ids:
            for name, camera in self.cameras.items():
                camera.ids = self._ids[name]

    def _add_pair(self, reference: RecordedFrame, candidate: RecordedFrame) -> None:
        filters = (self._filter(0, reference, candidate), self._filter(1, candidate, reference))
        self.thresholds = [each.threshold for each in filters]
        matches = compare_boxes(reference.detections, candidate.detections, filters, self._tolerances)
        camera = self.cameras[reference.key.camera]
        camera.paired_frames += 1
        partners = {}
        for match in matches:
            camera.boxes.add(match)
            camera.classes[match.class_name].add(match)
            if match.reference is not None and match.candidate is not None:
                partners[match.reference] = match.candidate
                self._ids[reference.key.camera].add(reference.ids[match.reference], candidate.ids[match.candidate])
            elif match.status in (MatchStatus.BORDERLINE, MatchStatus.MOVED):
                self.stamps.with_borderline_box.add(reference.key.stamp_ns)
        details = compare_details(camera.details, reference, candidate, partners, self._classes, self._tolerances)
        if self.has_attributes[0]:
            details.rows |= camera.attributes.add(reference, candidate, partners, self._tolerances.attribute_tolerance)
        changes = Counter(match.status.value for match in matches if match.status in CHANGES)
        changes["altered"] = len(details)
        camera.timeline.append(TimelinePoint(reference.seconds, dict(+changes)))
        self._rank(FramePair(reference, candidate, matches, details))

    def _rank(self, pair: FramePair) -> None:
        self._pairs += 1
        if weight := pair.weight:
            keep = heapq.heappush if len(self._worst) < WORST_FRAMES else heapq.heappushpop
            keep(self._worst, (weight, -self._pairs, pair))

    def _filter(self, side: int, own: RecordedFrame, other: RecordedFrame) -> BoxFilter:
        """What a bag does not record is taken from the other bag, or else is the default."""
        thresholds = (own.threshold, self._given_threshold, other.threshold, Options.threshold)
        options = self._readers[1 - side].provenance.options | self._readers[side].provenance.options
        return BoxFilter(
            next(each for each in thresholds if each is not None),
            options.get("nms_iou", Options.nms_iou),
            options.get("max_detections", Options.max_detections),
        )


def _frames_of(reader: ResultsReader) -> Generator[RecordedFrame, None, None]:
    """Images are unpacked on a thread, beside the other bag's. For boxes alone, it would only fight for the GIL."""
    yield from read_ahead(iter(reader)) if reader.has_images else reader
