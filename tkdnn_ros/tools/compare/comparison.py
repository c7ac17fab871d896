"""Compares two bags of results: each camera's frames, then the objects and the obstacles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results_reader import SCENE_TYPES, ResultsReader, SceneReader, with_velocities
from tkdnn_ros.bags.results_writer import Provenance
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.options import Options, declared
from tkdnn_ros.tools.compare.boxes import CameraComparison, FrameComparer, FramePair
from tkdnn_ros.tools.compare.details import NOUNS
from tkdnn_ros.tools.compare.pairing import TopicPairing, pair_messages
from tkdnn_ros.tools.compare.scenes import (
    ObjectComparison,
    ObstacleComparison,
    ObstacleMessage,
    compare_objects,
    compare_obstacles,
)
from tkdnn_ros.tools.compare.spill import spill
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.reports import ProgressCallback

PERCENTILES = (50, 95, 99)
OPTIONAL_OUTPUTS = {
    "ids": "track ids",
    "attributes": "attributes",
    "objects": "objects in metres",
    "object_states": "object states",
    "obstacles": "obstacles",
}
"""The words for what a bag may have beside its boxes. All but the first two are topics."""


@dataclass(frozen=True)
class ComparedBag:
    """The reference or the candidate."""

    path: Path
    provenance: Provenance
    cameras: list[str]
    outputs: list[str]
    """Those of `OPTIONAL_OUTPUTS` that it has."""
    threshold: float
    latencies: dict[tuple[str, str], tuple[float, ...]]
    """`PERCENTILES`, by camera and timing key."""
    damage: list[str]
    """What is lost of this bag, or of the recording that it was made from."""


@dataclass
class Comparison:
    """All that `compare` found. `verdict.failures` holds it to its tolerances."""

    reference: ComparedBag
    candidate: ComparedBag
    tolerances: Tolerances
    cameras: dict[str, CameraComparison]
    worst: list[FramePair]
    notes: list[str] = field(default_factory=list)
    topics: dict[str, TopicPairing] = field(default_factory=dict)
    """Those of `objects`, `object_states` and `obstacles` that both bags have."""
    objects: ObjectComparison | None = None
    """None unless both bags have objects in metres."""
    obstacles: ObstacleComparison | None = None
    """None unless both bags have obstacles."""

    @property
    def bags(self) -> dict[str, ComparedBag]:
        """The two bags, under the words `reference` and `candidate`."""
        return {"reference": self.reference, "candidate": self.candidate}

    @property
    def is_partial(self) -> bool:
        """Whether either bag is damaged, or was made from a damaged recording."""
        return bool(self.reference.damage or self.candidate.damage)


def compare(
    reference: str | Path,
    candidate: str | Path,
    tolerances: Tolerances = Tolerances(),  # noqa: B008 (frozen)
    *,
    classes: Sequence[str] | str = (),
    threshold: float | None = None,
    reference_node: str | None = None,
    candidate_node: str | None = None,
    progress: ProgressCallback = lambda *_: None,
    allow_partial: bool = False,
) -> Comparison:
    """Compares the results in two bags, each from `replay` or recorded from the node.

    Args:
        reference: The bag that is taken to be right.
        candidate: The bag that is tested.
        tolerances: How much they may differ.
        classes: Compares only the boxes and objects of these classes, and no obstacles, which have none.
        threshold: The detector's threshold, for a bag that does not record it.
        reference_node: The detector's name, where the reference holds several.
        candidate_node: The same for the candidate.
        progress: Is called with a step's name, how much of it is done, and its total.
        allow_partial: Takes a bag that is damaged, or was made from a damaged recording.

    Returns:
        The counts of all that changed. `verdict.failures` says whether that is a regression.

    Raises:
        TkdnnError: A bag cannot be read, holds no results or is partial, or a class is in neither.

    Example:
        comparison = compare("baseline", "candidate", Tolerances(max_moved=0.05))
        print(comparison.cameras["front"].boxes.matched, failures(comparison))
    """
    if threshold is not None:
        threshold = declared(Options)["threshold"].parse(threshold)
    chosen = declared(Options)["classes"].parse(classes)
    with (
        Bag(reference) as reference_bag,
        Bag(candidate) as candidate_bag,
        TemporaryFile(prefix="tkdnn-compare-") as spill_file,
    ):
        readers = (
            ResultsReader(reference_bag, reference_node, chosen),
            ResultsReader(candidate_bag, candidate_node, chosen),
        )
        frames = FrameComparer(*readers, tolerances, chosen, threshold)
        frames.run(spill_file, progress)
        ours, theirs = (_RecordedScenes(reader, spill_file, with_obstacles=not chosen) for reader in readers)
        comparison = Comparison(
            _describe(readers[0], ours, frames.thresholds[0], frames.has_attributes[0]),
            _describe(readers[1], theirs, frames.thresholds[1], frames.has_attributes[1]),
            tolerances,
            frames.cameras,
            frames.worst,
        )
        _compare_scenes(comparison, ours, theirs, frames, progress)
    comparison.notes += [each for reader in readers for each in reader.bag.warnings if each not in reader.bag.damage]
    comparison.notes += _notes(comparison)
    if chosen:
        _check_classes(chosen, sorted(readers[0].known_classes | readers[1].known_classes))
        comparison.notes.append(f"Only these classes were compared: {', '.join(chosen)}.")
        if ours.reader.has("obstacles"):
            comparison.notes.append("Obstacles have no class, so they were not compared.")
    if not allow_partial:
        _refuse_partial(comparison)
    return comparison


class _RecordedScenes:
    """All of one bag's objects and obstacles. The clouds lie in the spill file."""

    def __init__(self, results: ResultsReader, spill_file: IO[bytes], with_obstacles: bool) -> None:
        self.reader = SceneReader(results.bag, results.node)
        states = list(self.reader.states())
        self.objects = with_velocities(list(self.reader.objects(results.is_chosen)), states)
        objects_at = {each.stamp_ns: each for each in self.objects}
        self.obstacles = [
            ObstacleMessage(cloud.stamp_ns, spill(spill_file, cloud), objects_at.get(cloud.stamp_ns))
            for cloud in (self.reader.obstacles() if with_obstacles else ())
        ]
        stamps = {
            "objects": [each.stamp_ns for each in self.objects],
            "object_states": [each.stamp_ns for each in states],
            "obstacles": [each.stamp_ns for each in self.obstacles],
        }
        names = [name for name in SCENE_TYPES if with_obstacles or name != "obstacles"]
        self.stamps = {name: stamps[name] for name in names if self.reader.has(name)}
        """Of each topic that it has, in the order of recording."""


def _compare_scenes(
    comparison: Comparison,
    ours: _RecordedScenes,
    theirs: _RecordedScenes,
    frames: FrameComparer,
    progress: ProgressCallback,
) -> None:
    for name, stamps in ours.stamps.items():
        if name in theirs.stamps:
            comparison.topics[name] = pair_messages(stamps, theirs.stamps[name], frames.stamps)
    if "objects" in comparison.topics:
        pairs = comparison.topics["objects"].pairs
        comparison.objects = compare_objects(ours.objects, theirs.objects, pairs, comparison.tolerances)
    if "obstacles" in comparison.topics:
        pairs = comparison.topics["obstacles"].pairs
        comparison.obstacles = compare_obstacles(
            ours.obstacles,
            theirs.obstacles,
            pairs,
            frames.stamps,
            min(frames.thresholds),
            comparison.tolerances,
            lambda done: progress("obstacles", done, len(pairs)),
        )


def _describe(reader: ResultsReader, scenes: _RecordedScenes, threshold: float, has_attributes: bool) -> ComparedBag:
    of_boxes = {"ids": reader.has_ids, "attributes": has_attributes}
    return ComparedBag(
        path=reader.bag.path,
        provenance=reader.provenance,
        cameras=sorted(reader.cameras.values()),
        outputs=[*filter(of_boxes.get, of_boxes), *scenes.stamps],
        threshold=threshold,
        latencies={key: tuple(np.percentile(values, PERCENTILES).tolist()) for key, values in reader.latencies.items()},
        damage=[*reader.provenance.damage, *reader.bag.damage],
    )


def _notes(comparison: Comparison) -> Iterator[str]:
    """All that limits what the comparison shows, and is no regression."""
    reference = comparison.reference
    candidate = comparison.candidate
    for name, bag in comparison.bags.items():
        yield from (f"The {name} is partial: {each}" for each in bag.damage)
    if reference.threshold != candidate.threshold:
        yield f"The thresholds differ: {reference.threshold:g} and {candidate.threshold:g}."
    if added := sum(camera.added_frames for camera in comparison.cameras.values()):
        yield f"{added} frames are in the candidate only, and were not compared."
    for name, camera in comparison.cameras.items():
        for topic, counts in camera.details.items():
            if counts.added_frames:
                what = f"{NOUNS[topic]} for {counts.added_frames} frames of {name}"
                yield f"Only the candidate has {what}, so they were not compared."
    for name in candidate.outputs:
        if name not in reference.outputs:
            yield f"Only the candidate has {OPTIONAL_OUTPUTS[name]}, so they were not compared."
    if ("objects" in comparison.topics) != ("object_states" in comparison.topics):
        yield "Velocities were not compared: that takes both objects and object_states, in both bags."


def _check_classes(chosen: Sequence[str], known: Sequence[str]) -> None:
    """A misspelt class would leave nothing to compare, and so pass."""
    for name in chosen:
        if coco_spelling(name) not in map(coco_spelling, known):
            raise TkdnnError(f"classes: neither bag has a class {name!r}. {suggest(name, known)}")


def _refuse_partial(comparison: Comparison) -> None:
    for name, bag in comparison.bags.items():
        if bag.damage:
            raise TkdnnError(
                f"the {name} {bag.path} is partial, so a regression could go unseen: {' '.join(bag.damage)} "
                "Make it again from a whole recording, or pass --allow-partial (in Python, allow_partial=True)."
            )
