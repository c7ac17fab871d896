"""Holds a comparison to its tolerances."""

from collections.abc import Iterator, Mapping, Sequence

from tkdnn_ros.tools.compare.boxes import CHANGES, CameraComparison, IdMatches, MatchStatus
from tkdnn_ros.tools.compare.comparison import OPTIONAL_OUTPUTS, PERCENTILES, Comparison
from tkdnn_ros.tools.compare.details import NOUNS, OF_BOXES, AttributeMatches
from tkdnn_ros.tools.compare.pairing import TopicPairing
from tkdnn_ros.tools.compare.scenes import UNKNOWN, ObjectComparison, ObstacleChanges, ObstacleComparison
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.reports import Case

_MANY_EXCUSED = 10
_MOST_LISTED = 5
_OPTIONS_FOR = {"ids": "track on", "attributes": "the classifier"}


def failures(comparison: Comparison) -> list[str]:
    """The regressions in a comparison.

    Args:
        comparison: What `compare` returned.

    Returns:
        A line for each check that failed, with the counts and the tolerance. It has passed if there is none.

    Example:
        for line in failures(compare("baseline", "candidate")):
            print(line)  # front: 3 of 120 boxes missed (2.5%); max_missed allows 0%. By class: person 3.
    """
    return [f"{case.group}: {case.failure}" for case in checks(comparison) if case.failure]


def checks(comparison: Comparison) -> list[Case]:
    """Every check that applies, whether it has passed or not."""
    tolerances = comparison.tolerances
    cases = list(_bag_checks(comparison))
    for name in comparison.reference.cameras:
        cases.extend(_camera_checks(comparison, name))
    for name, pairing in comparison.topics.items():
        cases.extend(_silence_checks(name, pairing, tolerances))
    if comparison.objects:
        cases.extend(_object_checks(comparison.objects, tolerances, "object_states" in comparison.topics))
    if comparison.obstacles:
        cases.extend(_obstacle_checks(comparison.obstacles, tolerances))
    return cases


def _bag_checks(comparison: Comparison) -> Iterator[Case]:
    yield Case("bags", "have something in common", _nothing_in_common(comparison))
    for name, bag in comparison.bags.items():
        if bag.damage:
            yield Case("bags", f"the {name} is whole", skipped=f"It is partial: {' '.join(bag.damage)}")
    for name in comparison.reference.outputs:
        fix = _OPTIONS_FOR.get(name, f"locate on, and record its {name} topic")
        failure = f"only the reference has {OPTIONAL_OUTPUTS[name]}. Run the candidate with {fix}."
        is_kept = name in comparison.candidate.outputs
        yield Case("bags", f"both have {OPTIONAL_OUTPUTS[name]}", "" if is_kept else failure)


def _nothing_in_common(comparison: Comparison) -> str:
    cameras = comparison.cameras.values()
    ours = comparison.reference.cameras
    theirs = comparison.candidate.cameras
    if not set(ours) & set(theirs):
        return f"no camera in common: the reference has {', '.join(ours)}, the candidate {', '.join(theirs)}."
    if not any(camera.paired_frames for camera in cameras):
        return "no frame in common. Make both bags from the same stretch of the same recording."
    if any(camera.boxes.matched for camera in cameras):
        return ""
    if any(camera.boxes.reference or camera.boxes.candidate for camera in cameras):
        return "no box in common. Check the two models' class names."
    maps = [counts for camera in cameras for topic, counts in camera.details.items() if topic not in OF_BOXES]
    if any(counts.compared for counts in maps):
        return ""
    if maps:
        return "no map with any value is in both bags. Record the same topics, of models of the same task."
    has_obstacles = comparison.obstacles and comparison.obstacles.lost.points
    has_objects = comparison.objects and comparison.objects.paired
    if has_obstacles or has_objects:
        return ""
    return "neither bag has a box, so nothing is shown. Use a recording in which the model sees something."


def _camera_checks(comparison: Comparison, name: str) -> Iterator[Case]:
    camera = comparison.cameras[name]
    tolerances = comparison.tolerances
    frames = camera.paired_frames + camera.missing_frames
    failure = _excess(camera.missing_frames, frames, "frames missing", tolerances, "max_missing_frames")
    if frames and not camera.paired_frames:
        failure = f"none of its {frames} frames is in the candidate."
    yield Case(name, "missing frames", failure)

    statuses = camera.boxes.statuses
    for status, word in CHANGES.items():
        failure = _excess(statuses[status], statuses.total(), f"boxes {word}", tolerances, f"max_{status.value}")
        by_class = {class_name: counts.statuses[status] for class_name, counts in camera.classes.items()}
        yield Case(name, f"{word} boxes", failure and f"{failure} {_by_class(by_class)}")
    excused = statuses[MatchStatus.BORDERLINE]
    if excused >= _MANY_EXCUSED and excused > camera.boxes.matched:  # rounding does not explain most of the boxes
        failure = f"{excused} boxes are in one bag only, near the threshold, and only {camera.boxes.matched} matched."
        yield Case(name, "excused boxes", f"{failure} Lower the threshold, or score_tolerance.")

    yield from _detail_checks(name, camera, tolerances)
    if camera.ids:
        yield Case(name, "track ids", _id_changes(camera.ids, "tracked boxes", tolerances))
    if camera.attributes.compared and "attributes" in comparison.candidate.outputs:
        yield from _attribute_checks(name, camera.attributes, tolerances)
    if tolerances.max_slowdown is not None:
        yield Case(name, "latency", _slowdown(comparison, name, tolerances.max_slowdown))


def _detail_checks(name: str, camera: CameraComparison, tolerances: Tolerances) -> Iterator[Case]:
    for topic, counts in camera.details.items():
        noun = NOUNS[topic]
        lack = f"frames lack their {topic} message in the candidate"
        failure = _excess(counts.missing_frames, camera.paired_frames, lack, tolerances, "max_missing_frames")
        if failure and counts.missing_frames == camera.paired_frames:
            failure = f"only the reference has {noun}. Use a model of the same task, and record its {topic} topic."
        yield Case(name, f"missing {topic}", failure)

        option = "max_reshaped" if topic in OF_BOXES else "max_changed_maps"
        failure = _excess(counts.changed, counts.compared, f"{noun} changed", tolerances, option)
        if failure and topic not in OF_BOXES:
            failure += f" Up to {100 * counts.worst_share:.3g}% of a map's pixels differ."
        yield Case(name, f"changed {topic}", failure)


def _attribute_checks(name: str, attributes: AttributeMatches, tolerances: Tolerances) -> Iterator[Case]:
    what = "attributes changed"
    failure = _excess(attributes.changed, attributes.compared, what, tolerances, "max_attribute_changes")
    changes = [
        f"{ours or 'none'} {'re-scored' if ours == theirs else 'as ' + (theirs or 'none')} ({count})"
        for (ours, theirs), count in attributes.changes.most_common()
    ]
    yield Case(name, "attributes", failure and f"{failure} The candidate has {_listed(changes)}")
    if attributes.near_ties >= _MANY_EXCUSED and attributes.near_ties > attributes.compared / 2:
        failure = f"{attributes.near_ties} of {attributes.compared} boxes have another attribute, with a low score."
        yield Case(name, "unsure attributes", f"{failure} Check the two classifiers' class names.")

    # One traffic light must not be lost among the boxes of a crowd.
    tracks = attributes.relabelled
    what = "tracks have another attribute"
    failure = _excess(len(tracks), attributes.tracks, what, tolerances, "max_relabelled_tracks")
    yield Case(name, "relabelled tracks", failure and f"{failure} In the reference, they are {_listed(tracks)}")


def _silence_checks(name: str, pairing: TopicPairing, tolerances: Tolerances) -> Iterator[Case]:
    """Silence tells a planner to stop, so both falling silent and failing to are regressions."""
    what = "messages missing"
    failure = _excess(len(pairing.missing), pairing.reference_count, what, tolerances, "max_missing_frames")
    if not pairing.pairs:
        failure = "no message is in both bags. Check that both runs had their geometry."
    elif failure:
        failure += f" The candidate is first silent at {min(pairing.missing):.2f} s."
    yield Case(name, "missing messages", failure)

    what = "messages come while the reference is silent"
    failure = _excess(len(pairing.extra), pairing.candidate_count, what, tolerances, "max_extra_messages")
    yield Case(name, "extra messages", failure and f"{failure} The first is at {min(pairing.extra):.2f} s.")


def _object_checks(objects: ObjectComparison, tolerances: Tolerances, has_velocities: bool) -> Iterator[Case]:
    yield Case("objects", "coordinate frame", _other_frames(objects.other_frames))
    # The clutter of a room must not dilute the share of its people.
    groups = {"objects": [name for name in objects.classes if name != UNKNOWN]}
    if UNKNOWN in objects.classes:
        groups["unknown objects"] = [UNKNOWN]
    for group, names in groups.items():
        counts = objects.of_classes(names)
        failure = _excess(counts.changed, counts.same + counts.changed, "objects changed", tolerances, "max_displaced")
        if failure:
            failure += f" {counts.displaced} are more than {tolerances.position_tolerance:g} m from their partner,"
            failure += f" {counts.missed} missed and {counts.extra} extra."
        yield Case(group, "positions", failure)

        shares = [
            ("sizes", "resized", counts.paired, "objects have another size"),
            ("headings", "turned", counts.oblong, "oblong objects have turned"),
        ]
        if has_velocities:
            shares.append(("velocities", "velocity_changed", counts.moving, "moving objects have another velocity"))
        for check, key, total, what in shares:
            failure = _excess(getattr(counts, key), total, what, tolerances, "max_object_changes")
            by_class = {name: getattr(objects.classes[name], key) for name in names}
            yield Case(group, check, failure and f"{failure} {_by_class(by_class)}")
    yield Case("objects", "ids", _id_changes(objects.ids, "objects", tolerances))


def _obstacle_checks(obstacles: ObstacleComparison, tolerances: Tolerances) -> Iterator[Case]:
    yield Case("obstacles", "coordinate frame", _other_frames(obstacles.other_frames))
    failure = ""
    if obstacles.cleared and tolerances.max_lost_obstacles < 1:
        failure = f"{len(obstacles.cleared)} of {obstacles.compared} messages lack most of the reference's points,"
        failure += f" and so give a false all-clear. The first is at {obstacles.cleared[0]:.2f} s."
    yield Case("obstacles", "false all-clears", failure)
    for word, verb, changes in (("lost", "lack", obstacles.lost), ("extra", "add", obstacles.extra)):
        what = f"messages {verb} an obstacle"
        failure = _excess(changes.messages, obstacles.compared, what, tolerances, f"max_{word}_obstacles")
        yield Case("obstacles", f"messages with {word} obstacles", failure)
        yield Case("obstacles", f"obstacles that stay {word}", _lasting(changes, word, tolerances.obstacle_tolerance_s))


def _lasting(changes: ObstacleChanges, word: str, limit_s: float) -> str:
    if changes.longest_at is None or changes.longest_s <= limit_s:
        return ""
    x, y = changes.longest_at
    return (
        f"an obstacle is {word} for {changes.longest_s:.2f} s from {changes.longest_from_s:.2f} s on,"
        f" near x {x:.1f}, y {y:.1f}; obstacle_tolerance_s allows {limit_s:g}."
    )


def _other_frames(frames: tuple[str, str] | None) -> str:
    if not frames:
        return ""
    return f"the reference's are in {frames[0]}, the candidate's in {frames[1]}. Use one target_frame."


def _id_changes(ids: IdMatches, what: str, tolerances: Tolerances) -> str:
    failure = _excess(ids.changed, ids.compared, f"{what} are on another track", tolerances, "max_id_changes")
    changes = [f"{ours or 'none'} as {theirs or 'none'} ({count})" for (ours, theirs), count in ids.changes().items()]
    return failure and f"{failure} The candidate has {_listed(changes)}"


def _slowdown(comparison: Comparison, name: str, limit: float) -> str:
    ours = comparison.reference.latencies.get((name, "total_ms"))
    theirs = comparison.candidate.latencies.get((name, "total_ms"))
    if not (ours and theirs):
        return "max_slowdown needs its timing topic in both bags. Record it too."
    before = ours[PERCENTILES.index(95)]
    after = theirs[PERCENTILES.index(95)]
    if after <= before * (1 + limit):
        return ""
    return f"p95 of total_ms rose from {before:.2f} to {after:.2f}; max_slowdown allows {100 * limit:g}% more."


def _excess(count: int, total: int, what: str, tolerances: Tolerances, option: str) -> str:
    """The failure, if the count is a larger share of the total than the option allows."""
    limit = getattr(tolerances, option)
    if not count or count / total <= limit:
        return ""
    return f"{count} of {total} {what} ({100 * count / total:.3g}%); {option} allows {100 * limit:g}%."


def _by_class(counts: Mapping[str, int]) -> str:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return "By class: " + _listed([f"{name} {count}" for name, count in ranked if count])


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + (", ..." if len(items) > _MOST_LISTED else ".")
