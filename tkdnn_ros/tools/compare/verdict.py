"""Holds a comparison to its tolerances."""

from collections.abc import Iterator

from tkdnn_ros.tools.compare.changes import CHANGES, Fate
from tkdnn_ros.tools.compare.comparison import PERCENTILES, CameraComparison, Comparison
from tkdnn_ros.tools.compare.details import NOUNS, OF_BOXES
from tkdnn_ros.tools.compare.identities import Identities
from tkdnn_ros.tools.compare.positions import ObjectComparison
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.shared.junit import Case

WORDS = {Fate.MISSED: "missed", Fate.EXTRA: "extra", Fate.MOVED: "moved", Fate.RESCORED: "re-scored"}
_MANY_EXCUSED = 10


def checks(comparison: Comparison) -> list[Case]:
    cases = [Case("bags", "have something in common", _nothing_in_common(comparison))]
    for name, side in (("reference", comparison.reference), ("candidate", comparison.candidate)):
        if side.damage:
            cases.append(Case("bags", f"the {name} is whole", skipped=f"It is partial: {' '.join(side.damage)}"))
    for name in comparison.reference.cameras:
        cases.extend(_camera_checks(comparison, name))
    if comparison.objects:
        cases.extend(_object_checks(comparison.objects, comparison.tolerances))
    return cases


def failures(comparison: Comparison) -> list[str]:
    """A line for each regression. The comparison has passed if there is none."""
    return [f"{case.group}: {case.failure}" for case in checks(comparison) if case.failure]


def _nothing_in_common(comparison: Comparison) -> str:
    cameras = comparison.cameras.values()
    ours, theirs = comparison.reference.cameras, comparison.candidate.cameras
    if not set(ours) & set(theirs):
        return f"no camera in common: the reference has {', '.join(ours)}, the candidate {', '.join(theirs)}."
    if not any(camera.paired_frames for camera in cameras):
        return "no frame in common. Make both bags from the same stretch of the same recording."
    maps = [tally for camera in cameras for topic, tally in camera.details.items() if topic not in OF_BOXES]
    if not any(camera.boxes.reference or camera.boxes.candidate for camera in cameras):
        if any(tally.compared for tally in maps):
            return ""
        if maps:
            return "no map with any value is in both bags. Record the same topics, of models of the same task."
        return "neither bag has a box, so nothing is shown. Use a recording in which the model sees something."
    if not any(camera.boxes.matched for camera in cameras):
        return "no box in common. Check the two models' class names."
    return ""


def _camera_checks(comparison: Comparison, name: str) -> Iterator[Case]:
    camera, tolerances = comparison.cameras[name], comparison.tolerances
    frames = camera.paired_frames + camera.missing_frames
    lost = _excess(camera.missing_frames, frames, "frames missing", "max_missing_frames", tolerances.max_missing_frames)
    if frames and not camera.paired_frames:
        lost = f"none of its {frames} frames is in the candidate."
    yield Case(name, "missing frames", lost)
    for fate in CHANGES:
        option = f"max_{fate.value}"
        boxes = camera.boxes.fates.total()
        failure = _excess(camera.boxes.fates[fate], boxes, f"boxes {WORDS[fate]}", option, getattr(tolerances, option))
        yield Case(name, f"{WORDS[fate]} boxes", failure and f"{failure} {_classes(camera, fate)}")
    excused = camera.boxes.fates[Fate.BORDERLINE]
    if excused >= max(_MANY_EXCUSED, camera.boxes.matched + 1):  # rounding does not explain most of a camera's boxes
        advice = "Lower the threshold, or score_tolerance."
        yield Case(
            name, "excused boxes", f"{excused} boxes were excused, and only {camera.boxes.matched} matched. {advice}"
        )
    yield from _detail_checks(name, camera, tolerances)
    if camera.ids:
        yield Case(name, "track ids", _id_changes(camera.ids, "tracked boxes", tolerances.max_id_changes))
    if tolerances.max_slowdown is not None:
        yield Case(name, "latency", _slowdown(comparison, name, tolerances.max_slowdown))


def _detail_checks(name: str, camera: CameraComparison, tolerances: Tolerances) -> Iterator[Case]:
    for topic, tally in camera.details.items():
        lack, limit = f"frames lack their {topic} message in the candidate", tolerances.max_missing_frames
        lost = _excess(tally.missing_frames, camera.paired_frames, lack, "max_missing_frames", limit)
        if tally.missing_frames == camera.paired_frames and lost:
            lost = f"only the reference has {NOUNS[topic]}. Use a model of the same task, and record its {topic} topic."
        yield Case(name, f"missing {topic}", lost)
        option = "max_reshaped" if topic in OF_BOXES else "max_changed_maps"
        failure = _excess(tally.changed, tally.compared, f"{NOUNS[topic]} changed", option, getattr(tolerances, option))
        if failure and topic not in OF_BOXES:
            failure += f" Up to {100 * tally.worst_share:.3g}% of a map's pixels differ."
        yield Case(name, f"changed {topic}", failure)


def _object_checks(objects: ObjectComparison, tolerances: Tolerances) -> Iterator[Case]:
    lists, total = objects.paired_lists + objects.missing_lists, objects.same + objects.changed
    lost = _excess(objects.missing_lists, lists, "lists missing", "max_missing_frames", tolerances.max_missing_frames)
    if not objects.paired_lists:
        lost = "no list of objects is in both bags. Check that both runs had their geometry."
    yield Case("objects", "missing lists", lost)
    failure = _excess(objects.changed, total, "objects changed", "max_displaced", tolerances.max_displaced)
    if objects.other_frames:
        failure = "the reference's are in {}, the candidate's in {}. Use one target_frame.".format(
            *objects.other_frames
        )
    elif failure:
        failure += f" {objects.displaced} are more than {tolerances.position_tolerance:g} m from their partner,"
        failure += f" {objects.missed} missed and {objects.extra} extra."
    yield Case("objects", "positions", failure)
    yield Case("objects", "ids", _id_changes(objects.ids, "objects", tolerances.max_id_changes))


def _id_changes(ids: Identities, what: str, limit: float) -> str:
    failure = _excess(ids.changed, ids.compared, f"{what} are on another track", "max_id_changes", limit)
    changes = [f"{ours or 'none'} as {theirs or 'none'} ({count})" for (ours, theirs), count in ids.changes().items()]
    return failure and f"{failure} The candidate has {', '.join(changes[:5])}{', ...' if len(changes) > 5 else '.'}"


def _excess(count: int, total: int, what: str, option: str, limit: float) -> str:
    if not count or count / total <= limit:
        return ""
    return f"{count} of {total} {what} ({100 * count / total:.3g}%); {option} allows {100 * limit:g}%."


def _classes(camera: CameraComparison, fate: Fate) -> str:
    counts = sorted((-tally.fates[fate], name) for name, tally in camera.classes.items() if tally.fates[fate])
    listed = ", ".join(f"{name} {-count}" for count, name in counts[:5])
    return f"By class: {listed}{', ...' if len(counts) > 5 else '.'}"


def _slowdown(comparison: Comparison, name: str, limit: float) -> str:
    timings = [side.latencies.get((name, "total_ms")) for side in (comparison.reference, comparison.candidate)]
    if not (timings[0] and timings[1]):
        return "max_slowdown needs its timing topic in both bags. Record it too."
    before, after = timings[0][PERCENTILES.index(95)], timings[1][PERCENTILES.index(95)]
    if after <= before * (1 + limit):
        return ""
    return f"p95 of total_ms rose from {before:.2f} to {after:.2f}; max_slowdown allows {100 * limit:g}% more."
