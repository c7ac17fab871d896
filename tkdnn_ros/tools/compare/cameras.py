"""Pairs the frames of two bags, and adds up what changed for each camera."""

import heapq
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import zstandard

from tkdnn_ros.bags.results.reader import FrameKey, RecordedFrame, ResultsReader
from tkdnn_ros.options import Options
from tkdnn_ros.tools.compare.boxes import CHANGES, BoxCounts, BoxFilter, BoxMatch, IdMatches, MatchStatus, compare_boxes
from tkdnn_ros.tools.compare.details import AttributeMatches, DetailChanges, DetailCounts, compare_details
from tkdnn_ros.tools.compare.pairing import FrameStamps
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.shared.reports import ProgressCallback

WORST_FRAMES = 12
_WEIGHTS = {MatchStatus.RESCORED: 0.5, MatchStatus.MOVED: 0.25}

T = TypeVar("T")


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
        """Reads both bags. The reference's frames wait for the candidate's, and their maps do so in the file."""
        reference, candidate = self._readers
        waiting: dict[FrameKey, RecordedFrame] = {}
        maps: dict[FrameKey, Callable[[], dict[str, Any]]] = {}
        for done, frame in enumerate(reference, 1):
            waiting[frame.key] = replace(frame, maps={})
            maps[frame.key] = spill(spill_file, frame.maps) if frame.maps else dict
            self.stamps.add(frame.key, frame.seconds)
            self.has_attributes[0] |= frame.detections.attribute is not None
            progress("reference", done, reference.total)
        for done, frame in enumerate(candidate, 1):
            self.has_attributes[1] |= frame.detections.attribute is not None
            if frame.key in waiting:
                self._add_pair(replace(waiting.pop(frame.key), maps=maps.pop(frame.key)()), frame)
            else:
                self.cameras[frame.key.camera].added_frames += 1
                self.stamps.add(frame.key, None)
            progress("candidate", done, candidate.total)
        for frame in waiting.values():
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


def spill(file: IO[bytes], value: T) -> Callable[[], T]:
    """Appends a value to a private temporary file, and returns a function that reads it back."""
    start = file.seek(0, os.SEEK_END)
    size = file.write(zstandard.compress(pickle.dumps(value), 1))

    def load() -> T:
        file.seek(start)
        return pickle.loads(zstandard.decompress(file.read(size)))

    return load
