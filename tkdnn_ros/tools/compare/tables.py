"""A comparison's figures: as one line, as tables for the terminal and the report, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from tkdnn_ros.bags.results_reader import LATENCIES
from tkdnn_ros.tools.compare.boxes import CHANGES, BoxCounts, CameraComparison, IdMatches, MatchStatus
from tkdnn_ros.tools.compare.comparison import PERCENTILES, ComparedBag, Comparison
from tkdnn_ros.tools.compare.details import NOUNS, OF_BOXES, AttributeMatches
from tkdnn_ros.tools.compare.pairing import TopicPairing
from tkdnn_ros.tools.compare.scenes import ObjectComparison, ObjectCounts, ObstacleComparison
from tkdnn_ros.tools.compare.verdict import failures

_Rows = Iterator[tuple[object, ...]]


class Table(NamedTuple):
    """A titled table. A cell is a count or a text."""

    header: tuple[str, ...]
    rows: list[tuple[object, ...]]
    title: str


def headline(comparison: Comparison) -> str:
    """The comparison in one line, with all that limits what it shows."""
    return " ".join(_sentences(comparison))


def tables(comparison: Comparison) -> list[Table]:
    """The tables that have any row."""
    box_columns = ("reference", "candidate", *CHANGES.values(), "at threshold")
    detail_columns = ("compared", "changed", "frames missing", "most pixels differing")
    object_columns = ("same", "displaced", "missed", "extra", "resized", "turned", "other velocity", "farthest, m")
    layouts = {
        "Frames": (_frame_rows, ("camera", "compared", "missing", "candidate only")),
        "Boxes": (_box_rows, ("camera", "class", *box_columns)),
        "Masks, keypoints and maps": (_detail_rows, ("camera", "topic", *detail_columns)),
        "Attributes": (_attribute_rows, ("camera", "compared", "changed", "near ties", "tracks", "relabelled")),
        "Ids": (_id_rows, ("of", "compared", "on another track")),
        "Messages to a planner": (_message_rows, ("topic", "reference", "candidate", "compared", "missing", "extra")),
        "Objects": (_object_rows, ("class", *object_columns)),
        "Obstacles": (_obstacle_rows, ("change", "in messages", "longest, s", "points", "of")),
        "Latency (p50 / p95 / p99)": (_latency_rows, ("camera", "time", "reference", "candidate")),
    }
    found = [Table(header, list(rows(comparison)), title) for title, (rows, header) in layouts.items()]
    return [table for table in found if table.rows]


def to_json(comparison: Comparison) -> dict[str, Any]:
    """What `tkdnn compare --json` prints."""
    failed = failures(comparison)
    record = {
        "passed": not failed,
        "partial": comparison.is_partial,
        "failures": failed,
        "notes": comparison.notes,
        "tolerances": asdict(comparison.tolerances),
        "reference": _bag_json(comparison.reference),
        "candidate": _bag_json(comparison.candidate),
        "cameras": {name: _camera_json(camera) for name, camera in comparison.cameras.items()},
    }
    if comparison.topics:
        record["messages"] = {name: _message_counts(pairing) for name, pairing in comparison.topics.items()}
    if comparison.objects:
        record["objects"] = _objects_json(comparison.objects, comparison.topics["objects"])
    if comparison.obstacles:
        record["obstacles"] = _obstacles_json(comparison.obstacles)
    return record


def _sentences(comparison: Comparison) -> Iterator[str]:
    yield from _camera_sentences(list(comparison.cameras.values()))
    if objects := comparison.objects:
        yield f"{objects.changed} of {objects.same + objects.changed} objects changed."
        if objects.resized or objects.turned or objects.velocity_changed:
            yield f"{objects.resized} have another size, {objects.turned} another heading"
            yield f"and {objects.velocity_changed} another velocity."
    if obstacles := comparison.obstacles:
        yield f"{obstacles.lost.messages} of {obstacles.compared} clouds lack an obstacle,"
        yield f"and {obstacles.extra.messages} add one."
    missing = max((len(each.missing) for each in comparison.topics.values()), default=0)
    extra = max((len(each.extra) for each in comparison.topics.values()), default=0)
    if missing or extra:
        yield f"Only the candidate was silent {missing} times, and only the reference {extra} times."
    if comparison.reference.threshold != comparison.candidate.threshold:
        yield f"The thresholds differ: {comparison.reference.threshold:g} and {comparison.candidate.threshold:g}."
    if comparison.is_partial:
        yield "The comparison is PARTIAL."


def _camera_sentences(cameras: list[CameraComparison]) -> Iterator[str]:
    frames = sum(each.paired_frames for each in cameras)
    boxes = sum(each.boxes.statuses.total() for each in cameras)
    if boxes or not any(each.details for each in cameras):
        changed = sum(each.boxes.statuses[status] for each in cameras for status in CHANGES)
        excused = sum(each.boxes.statuses[MatchStatus.BORDERLINE] for each in cameras)
        yield f"{changed} of {boxes} boxes changed, in {frames} frames that both bags have."
        yield f"{excused} more are within rounding."
    else:
        yield f"Both bags have {frames} frames."
    for topic, noun in NOUNS.items():
        details = [each.details[topic] for each in cameras if topic in each.details]
        if compared := sum(each.compared for each in details):
            yield f"{sum(each.changed for each in details)} of {compared} {noun} changed."
    if compared := sum(each.attributes.compared for each in cameras):
        yield f"{sum(each.attributes.changed for each in cameras)} of {compared} attributes changed."
    if tracks := [each.ids for each in cameras if each.ids]:
        yield f"{sum(each.changed for each in tracks)} of {sum(each.compared for each in tracks)} ids changed."


def _frame_rows(comparison: Comparison) -> _Rows:
    for name, camera in comparison.cameras.items():
        yield name, camera.paired_frames, camera.missing_frames, camera.added_frames


def _box_rows(comparison: Comparison) -> _Rows:
    for name, camera in comparison.cameras.items():
        commonest_first = sorted(camera.classes.items(), key=lambda item: (-item[1].statuses.total(), item[0]))
        for class_name, counts in commonest_first:
            yield name, class_name, *_box_counts(counts).values()


def _detail_rows(comparison: Comparison) -> _Rows:
    for name, camera in comparison.cameras.items():
        for topic, counts in camera.details.items():
            worst_share = "-" if topic in OF_BOXES else f"{counts.worst_share:.2%}"
            yield name, topic, counts.compared, counts.changed, counts.missing_frames, worst_share


def _attribute_rows(comparison: Comparison) -> _Rows:
    for name, camera in comparison.cameras.items():
        if camera.attributes.compared:
            yield name, *_attribute_counts(camera.attributes).values()


def _id_rows(comparison: Comparison) -> _Rows:
    for name, camera in comparison.cameras.items():
        if camera.ids:
            yield name, camera.ids.compared, camera.ids.changed
    if comparison.objects:
        yield "objects", comparison.objects.ids.compared, comparison.objects.ids.changed


def _message_rows(comparison: Comparison) -> _Rows:
    for name, pairing in comparison.topics.items():
        yield name, *_message_counts(pairing).values()


def _object_rows(comparison: Comparison) -> _Rows:
    def cells(each: ObjectCounts) -> tuple[int, ...]:
        return each.same, each.displaced, each.missed, each.extra, each.resized, each.turned, each.velocity_changed

    if objects := comparison.objects:
        yield "all", *cells(objects), f"{objects.farthest_m:.3f}"
        for name, counts in sorted(objects.classes.items()):
            yield name, *cells(counts), ""


def _obstacle_rows(comparison: Comparison) -> _Rows:
    if obstacles := comparison.obstacles:
        for word, changes in (("lost", obstacles.lost), ("extra", obstacles.extra)):
            yield word, changes.messages, f"{changes.longest_s:.2f}", changes.unmatched_points, changes.points


def _latency_rows(comparison: Comparison) -> _Rows:
    for name in comparison.cameras:
        for key in LATENCIES:
            sides = [bag.latencies.get((name, key), ()) for bag in comparison.bags.values()]
            if any(sides):
                yield name, key, *(" / ".join(f"{value:.2f}" for value in side) or "-" for side in sides)


def _box_counts(counts: BoxCounts) -> dict[str, int]:
    statuses = {status.value: counts.statuses[status] for status in (*CHANGES, MatchStatus.BORDERLINE)}
    return {"reference": counts.reference, "candidate": counts.candidate, **statuses}


def _message_counts(pairing: TopicPairing) -> dict[str, int]:
    return {
        "reference": pairing.reference_count,
        "candidate": pairing.candidate_count,
        "compared": len(pairing.pairs),
        "missing": len(pairing.missing),
        "extra": len(pairing.extra),
    }


def _object_counts(counts: ObjectCounts) -> dict[str, int]:
    return {each.name: getattr(counts, each.name) for each in fields(ObjectCounts)}


def _attribute_counts(attributes: AttributeMatches) -> dict[str, int]:
    return {
        "compared": attributes.compared,
        "changed": attributes.changed,
        "near_ties": attributes.near_ties,
        "tracks": attributes.tracks,
        "relabelled": len(attributes.relabelled),
    }


def _id_counts(ids: IdMatches) -> dict[str, int]:
    return {"compared": ids.compared, "changed": ids.changed}


def _bag_json(bag: ComparedBag) -> dict[str, Any]:
    latency: dict[str, dict[str, Any]] = {}
    for (camera, key), values in bag.latencies.items():
        latency.setdefault(camera, {})[key] = {f"p{at}": value for at, value in zip(PERCENTILES, values, strict=True)}
    return {"path": bag.path, "threshold": bag.threshold, "provenance": asdict(bag.provenance), "latency": latency}


def _camera_json(camera: CameraComparison) -> dict[str, Any]:
    record: dict[str, Any] = {
        "frames": {"compared": camera.paired_frames, "missing": camera.missing_frames, "added": camera.added_frames},
        "boxes": _box_counts(camera.boxes),
        "classes": {name: _box_counts(counts) for name, counts in sorted(camera.classes.items())},
    }
    if camera.ids:
        record["ids"] = _id_counts(camera.ids)
    if camera.attributes.compared:
        record["attributes"] = _attribute_counts(camera.attributes)
    if camera.details:
        record["details"] = {topic: asdict(counts) for topic, counts in camera.details.items()}
    return record


def _objects_json(objects: ObjectComparison, pairing: TopicPairing) -> dict[str, Any]:
    return {
        "lists": {"compared": len(pairing.pairs), "missing": len(pairing.missing)},
        **_object_counts(objects),
        "farthest_m": objects.farthest_m,
        "ids": _id_counts(objects.ids),
        "classes": {name: _object_counts(counts) for name, counts in sorted(objects.classes.items())},
    }


def _obstacles_json(obstacles: ObstacleComparison) -> dict[str, Any]:
    return {
        "compared": obstacles.compared,
        "false_all_clears": len(obstacles.cleared),
        "lost": asdict(obstacles.lost),
        "extra": asdict(obstacles.extra),
    }
