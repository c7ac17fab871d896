"""A comparison's figures, laid out once for the terminal, the report and JSON."""

from dataclasses import asdict
from typing import Any, NamedTuple

from tkdnn_ros.bags.results.reader import LATENCIES
from tkdnn_ros.tools.compare.changes import CHANGES, Fate
from tkdnn_ros.tools.compare.comparison import PERCENTILES, Comparison, Side, Tally
from tkdnn_ros.tools.compare.details import NOUNS, OF_BOXES, DetailTally
from tkdnn_ros.tools.compare.identities import Identities
from tkdnn_ros.tools.compare.positions import ObjectComparison
from tkdnn_ros.tools.compare.verdict import WORDS, failures

_BOX_COLUMNS = ("reference", "candidate", *(WORDS[fate] for fate in CHANGES), "at threshold")
_OBJECT_COLUMNS = ("same", "displaced", "missed", "extra")


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[object, ...]]
    title: str


def headline(comparison: Comparison) -> str:
    """The comparison in one line, with all that limits what it shows."""
    cameras = comparison.cameras.values()
    frames, boxes = sum(each.paired_frames for each in cameras), sum(each.boxes.fates.total() for each in cameras)
    changed = sum(each.boxes.fates[fate] for each in cameras for fate in CHANGES)
    excused = sum(each.boxes.fates[Fate.BORDERLINE] for each in cameras)
    reference, candidate = comparison.reference, comparison.candidate
    text = f"{changed} of {boxes} boxes changed, in {frames} frames that both bags have. {excused} more were excused."
    details = {topic: [each.details[topic] for each in cameras if topic in each.details] for topic in NOUNS}
    if not boxes and any(details.values()):
        text = f"Both bags have {frames} frames."
    for topic, tallies in details.items():
        if compared := sum(each.compared for each in tallies):
            text += f" {sum(each.changed for each in tallies)} of {compared} {NOUNS[topic]} changed."
    if tracks := [each.ids for each in cameras if each.ids]:
        text += f" {sum(each.changed for each in tracks)} of {sum(each.compared for each in tracks)} ids changed."
    if objects := comparison.objects:
        text += f" {objects.changed} of {objects.same + objects.changed} objects changed."
    if reference.threshold != candidate.threshold:
        text += f" The thresholds differ: {reference.threshold:g} and {candidate.threshold:g}."
    if reference.damage or candidate.damage:
        text += " The comparison is PARTIAL."
    return text


def tables(comparison: Comparison) -> list[Table]:
    cameras = comparison.cameras.items()
    frames: list[tuple[object, ...]] = [
        (name, each.paired_frames, each.missing_frames, each.added_frames) for name, each in cameras
    ]
    boxes: list[tuple[object, ...]] = [
        (name, class_name, *_counts(tally).values())
        for name, each in cameras
        for class_name, tally in sorted(each.classes.items(), key=lambda item: (-item[1].fates.total(), item[0]))
    ]
    latencies: list[tuple[object, ...]] = [
        (name, key, *(_percentiles(side, name, key) for side in (comparison.reference, comparison.candidate)))
        for name in comparison.cameras
        for key in LATENCIES
        if (name, key) in comparison.reference.latencies or (name, key) in comparison.candidate.latencies
    ]
    ids: list[tuple[object, ...]] = [(name, each.ids.compared, each.ids.changed) for name, each in cameras if each.ids]
    objects: list[tuple[object, ...]] = []
    if each_object := comparison.objects:
        ids.append(("objects", each_object.ids.compared, each_object.ids.changed))
        objects.append((*_object_counts(each_object).values(), f"{each_object.farthest_m:.3f}"))
    details: list[tuple[object, ...]] = [
        (name, topic, each.compared, each.changed, each.missing_frames, _worst_share(topic, each))
        for name, camera in cameras
        for topic, each in camera.details.items()
    ]
    found = [
        Table(("camera", "compared", "missing", "candidate only"), frames, "Frames"),
        Table(("camera", "class", *_BOX_COLUMNS), boxes, "Boxes"),
        Table(
            ("camera", "topic", "compared", "changed", "frames missing", "most pixels differing"),
            details,
            "Masks, keypoints and maps",
        ),
        Table(("of", "compared", "on another track"), ids, "Ids"),
        Table((*_OBJECT_COLUMNS, "farthest, m"), objects, "Objects"),
        Table(("camera", "time", "reference", "candidate"), latencies, "Latency (p50 / p95 / p99)"),
    ]
    return [table for table in found if table.rows]


def to_json(comparison: Comparison) -> dict[str, Any]:
    failed = failures(comparison)
    return {
        "passed": not failed,
        "partial": bool(comparison.reference.damage or comparison.candidate.damage),
        "failures": failed,
        "notes": comparison.notes,
        "tolerances": asdict(comparison.tolerances),
        "reference": _side_json(comparison.reference),
        "candidate": _side_json(comparison.candidate),
        "cameras": {
            name: {
                "frames": {"compared": each.paired_frames, "missing": each.missing_frames, "added": each.added_frames},
                "boxes": _counts(each.boxes),
                "classes": {class_name: _counts(tally) for class_name, tally in sorted(each.classes.items())},
                **_ids_json(each.ids),
                **(
                    {"details": {topic: asdict(tally) for topic, tally in each.details.items()}} if each.details else {}
                ),
            }
            for name, each in comparison.cameras.items()
        },
        **({"objects": _objects_json(comparison.objects)} if comparison.objects else {}),
    }


def _worst_share(topic: str, tally: DetailTally) -> str:
    return "-" if topic in OF_BOXES else f"{tally.worst_share:.2%}"


def _ids_json(ids: Identities | None) -> dict[str, Any]:
    return {"ids": {"compared": ids.compared, "changed": ids.changed}} if ids else {}


def _objects_json(objects: ObjectComparison) -> dict[str, Any]:
    lists = {"compared": objects.paired_lists, "missing": objects.missing_lists}
    return {"lists": lists, **_object_counts(objects), "farthest_m": objects.farthest_m, **_ids_json(objects.ids)}


def _object_counts(objects: ObjectComparison) -> dict[str, int]:
    return {name: getattr(objects, name) for name in _OBJECT_COLUMNS}


def _counts(tally: Tally) -> dict[str, int]:
    fates = {fate.value: tally.fates[fate] for fate in (*CHANGES, Fate.BORDERLINE)}
    return {"reference": tally.reference, "candidate": tally.candidate, **fates}


def _percentiles(side: Side, camera: str, key: str) -> str:
    return " / ".join(f"{value:.2f}" for value in side.latencies.get((camera, key), ())) or "-"


def _side_json(side: Side) -> dict[str, Any]:
    latency: dict[str, dict[str, Any]] = {}
    for (camera, key), values in side.latencies.items():
        latency.setdefault(camera, {})[key] = {f"p{at}": value for at, value in zip(PERCENTILES, values, strict=True)}
    return {"path": side.path, "threshold": side.threshold, "provenance": asdict(side.provenance), "latency": latency}
