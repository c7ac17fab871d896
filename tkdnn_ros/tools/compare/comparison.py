"""Pairs the frames of two bags, and adds up what changed."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results.provenance import Provenance
from tkdnn_ros.bags.results.reader import Result, Results
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.options import Options, declared
from tkdnn_ros.tools.compare.changes import CHANGES, Fate, Outcome, Rules, outcomes
from tkdnn_ros.tools.compare.details import NOUNS, Altered, DetailTally, compare_details
from tkdnn_ros.tools.compare.identities import Identities
from tkdnn_ros.tools.compare.positions import ObjectComparison, compare_objects
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.waiting import Waiting
from tkdnn_ros.tools.shared.progress import Report

WORST_FRAMES = 12
PERCENTILES = (50, 95, 99)


@dataclass
class Tally:
    reference: int = 0
    """How many boxes each side has in the frames that both have."""
    candidate: int = 0
    matched: int = 0
    fates: Counter[Fate] = field(default_factory=Counter)

    def add(self, outcome: Outcome) -> None:
        self.reference += outcome.reference is not None
        self.candidate += outcome.candidate is not None
        self.matched += outcome.reference is not None and outcome.candidate is not None
        self.fates[outcome.fate] += 1


class Moment(NamedTuple):
    """One frame of the reference, on the timeline."""

    seconds: float
    changes: tuple[int, ...] | None
    """A count for each of `CHANGES`; None where the candidate lacks the frame."""
    altered: int = 0
    """How many of its masks, sets of keypoints and maps have changed."""


@dataclass
class CameraComparison:
    paired_frames: int = 0
    missing_frames: int = 0
    """In the reference only."""
    added_frames: int = 0
    """In the candidate only."""
    boxes: Tally = field(default_factory=Tally)
    classes: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    timeline: list[Moment] = field(default_factory=list)
    ids: Identities | None = None
    """None unless both bags have ids."""
    details: dict[str, DetailTally] = field(default_factory=dict)
    """Its masks, keypoints and maps, by the last part of their topic."""


@dataclass(frozen=True)
class FramePair:
    reference: Result
    candidate: Result
    outcomes: list[Outcome]
    altered: Altered = field(default_factory=Altered)

    @property
    def weight(self) -> float:
        """Sure boxes that come or go count most."""
        weight = self.altered.weight
        for each in self.outcomes:
            if each.fate in (Fate.MISSED, Fate.EXTRA):
                result, index = (
                    (self.candidate, each.candidate) if each.reference is None else (self.reference, each.reference)
                )
                weight += 1 + float(np.nan_to_num(result.detections.score[index]))
            else:
                weight += {Fate.RESCORED: 0.5, Fate.MOVED: 0.25}.get(each.fate, 0)
        return weight


@dataclass(frozen=True)
class Side:
    path: Path
    provenance: Provenance
    cameras: list[str]
    threshold: float
    latencies: dict[tuple[str, str], tuple[float, ...]]
    """`PERCENTILES`, by camera and timing key."""
    damage: list[str]
    """What is lost of this bag, or of the recording that it was made from."""


@dataclass(frozen=True)
class Comparison:
    reference: Side
    candidate: Side
    tolerances: Tolerances
    cameras: dict[str, CameraComparison]
    worst: list[FramePair]
    notes: list[str]
    objects: ObjectComparison | None = None
    """None unless both bags have objects in metres."""


def compare(
    reference: str | Path,
    candidate: str | Path,
    tolerances: Tolerances = Tolerances(),  # noqa: B008 (frozen)
    *,
    classes: Sequence[str] | str = (),
    threshold: float | None = None,
    reference_node: str | None = None,
    candidate_node: str | None = None,
    progress: Report = lambda *_: None,
    allow_partial: bool = False,
) -> Comparison:
    """Compares the results in two bags. `verdict.failures` says whether the comparison has passed.

    `threshold` is the detector's, for a bag that does not record it. A bag that is damaged, or was made from a damaged
    recording, is refused unless `allow_partial` is set. With `classes`, other boxes and objects are left out.
    """
    assumed = declared(Options)["threshold"].parse(Options.threshold if threshold is None else threshold)
    chosen = declared(Options)["classes"].parse(classes)
    with Bag(reference) as bag_a, Bag(candidate) as bag_b, TemporaryFile(prefix="tkdnn-maps-") as shelf:
        sources = Results(bag_a, reference_node, chosen), Results(bag_b, candidate_node, chosen)
        tallier = _Tallier(sources, tolerances, assumed, chosen, shares_threshold=threshold is None)
        waiting = Waiting(shelf)
        for done, result in enumerate(sources[0], 1):
            waiting.add(result)
            progress("reference", done, sources[0].total)
        for done, result in enumerate(sources[1], 1):
            tallier.add(waiting.take(result.key), result)
            progress("candidate", done, sources[1].total)
        for result in waiting:
            tallier.add(result, None)
    comparison = tallier.finish()
    if chosen:
        _check_classes(chosen, sorted(sources[0].known_classes | sources[1].known_classes))
        comparison.notes.append(f"Only these classes were compared: {', '.join(chosen)}.")
    for name, side in (("reference", comparison.reference), ("candidate", comparison.candidate)):
        if side.damage and not allow_partial:
            raise TkdnnError(
                f"the {name} {side.path} is partial, so a regression could go unseen: {' '.join(side.damage)} "
                "Make it again from a whole recording, or pass --allow-partial (in Python, allow_partial=True)."
            )
    return comparison


def _check_classes(chosen: Sequence[str], known: Sequence[str]) -> None:
    """A misspelt class would leave nothing to compare, and so pass."""
    for name in chosen:
        if coco_spelling(name) not in map(coco_spelling, known):
            raise TkdnnError(f"classes: neither bag has a class {name!r}. {suggest(name, known)}")


class _Tallier:
    def __init__(
        self,
        sources: tuple[Results, Results],
        tolerances: Tolerances,
        assumed: float,
        classes: Sequence[str],
        shares_threshold: bool,
    ) -> None:
        self._sources = sources
        self._tolerances = tolerances
        self._assumed = assumed
        self._classes = classes
        self._shares_threshold = shares_threshold
        self._thresholds = [assumed, assumed]
        names = sorted({name for source in sources for name in source.cameras.values()})
        self._cameras = {name: CameraComparison() for name in names}
        self._worst: list[tuple[float, int, FramePair]] = []
        self._pairs = 0
        self._ids = {name: Identities() for name in names}

    def add(self, reference: Result | None, candidate: Result | None) -> None:
        if reference and candidate:
            self._add_pair(reference, candidate)
        elif reference:
            camera = self._cameras[reference.key.camera]
            camera.missing_frames += 1
            camera.timeline.append(Moment(reference.seconds, None))
        elif candidate:
            self._cameras[candidate.key.camera].added_frames += 1

    def finish(self) -> Comparison:
        sides = [_side(source, threshold) for source, threshold in zip(self._sources, self._thresholds, strict=True)]
        notes = [each for source in self._sources for each in source.bag.warnings if each not in source.bag.damage]
        for name, side in zip(("reference", "candidate"), sides, strict=True):
            notes += [f"The {name} is partial: {each}" for each in side.damage]
        if sides[0].threshold != sides[1].threshold:
            notes.append(f"The thresholds differ: {sides[0].threshold:g} and {sides[1].threshold:g}.")
        if added := sum(camera.added_frames for camera in self._cameras.values()):
            notes.append(f"{added} frames are in the candidate only, and were not compared.")
        for name, camera in self._cameras.items():
            for topic, tally in camera.details.items():
                if tally.added_frames:
                    what = f"{NOUNS[topic]} for {tally.added_frames} frames of {name}"
                    notes.append(f"Only the candidate has {what}, so they were not compared.")
        worst = [pair for *_, pair in sorted(self._worst, reverse=True)]
        ours, theirs = self._sources
        if _both_have("track ids", ours.has_ids, theirs.has_ids, notes):
            for name, camera in self._cameras.items():
                camera.ids = self._ids[name]
        objects = None
        if _both_have("objects in metres", ours.has_objects, theirs.has_objects, notes):
            objects = compare_objects(ours.object_lists, theirs.object_lists, self._tolerances.position_tolerance)
        return Comparison(sides[0], sides[1], self._tolerances, self._cameras, worst, notes, objects)

    def _add_pair(self, reference: Result, candidate: Result) -> None:
        rules = self._rules(0, reference, candidate), self._rules(1, candidate, reference)
        found = outcomes(reference.detections, candidate.detections, rules, self._tolerances)
        partners = {
            each.reference: each.candidate
            for each in found
            if each.reference is not None and each.candidate is not None
        }
        camera = self._cameras[reference.key.camera]
        altered = compare_details(camera.details, reference, candidate, partners, self._classes, self._tolerances)
        pair = FramePair(reference, candidate, found, altered)
        camera.paired_frames += 1
        for outcome in pair.outcomes:
            camera.boxes.add(outcome)
            camera.classes[outcome.class_name].add(outcome)
        for ours, theirs in partners.items():
            self._ids[reference.key.camera].add(reference.ids[ours], candidate.ids[theirs])
        fates = Counter(outcome.fate for outcome in pair.outcomes)
        camera.timeline.append(Moment(reference.seconds, tuple(fates[f] for f in CHANGES), len(altered)))
        self._pairs += 1
        if weight := pair.weight:
            keep = heapq.heappush if len(self._worst) < WORST_FRAMES else heapq.heappushpop
            keep(self._worst, (weight, -self._pairs, pair))

    def _rules(self, side: int, own: Result, other: Result) -> Rules:
        """What a bag does not record is taken from the other bag, or else is the default."""
        known = (own.threshold, other.threshold if self._shares_threshold else None, self._assumed)
        self._thresholds[side] = next(each for each in known if each is not None)
        options = self._sources[1 - side].provenance.options | self._sources[side].provenance.options
        return Rules(
            self._thresholds[side],
            options.get("nms_iou", Options.nms_iou),
            options.get("max_detections", Options.max_detections),
        )


def _both_have(what: str, reference: bool, candidate: bool, notes: list[str]) -> bool:
    if reference != candidate:
        notes.append(f"Only the {'reference' if reference else 'candidate'} has {what}, so they were not compared.")
    return reference and candidate


def _side(source: Results, threshold: float) -> Side:
    latencies = {key: tuple(np.percentile(values, PERCENTILES).tolist()) for key, values in source.latencies.items()}
    damage = [*source.provenance.damage, *source.bag.damage]
    return Side(source.bag.path, source.provenance, sorted(source.cameras.values()), threshold, latencies, damage)
