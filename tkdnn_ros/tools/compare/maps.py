"""Where two runs' class maps, confidence or depth differ."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.bags.results.reader import Result
from tkdnn_ros.detections import NO_CLASS
from tkdnn_ros.images.masks import Flags
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.tools.compare.tolerances import Tolerances

_SMALL_CLASS = 0.1
"""A class that comes or goes counts from this part of `pixel_tolerance` on, so that a far pedestrian does."""


class Difference(NamedTuple):
    """How one frame's two maps of one kind differ."""

    where: Flags
    share: float
    """Of the pixels that have a value in either map. NaN if none has."""
    is_change: bool


def map_difference(
    name: str, reference: Result, candidate: Result, classes: Collection[str], tolerances: Tolerances
) -> Difference:
    """Compares the maps of the topic `name`. With `classes`, a class map holds only those."""
    ours, theirs = reference.maps[name], candidate.maps[name]
    if ours.shape != theirs.shape:
        return Difference(np.ones(ours.shape, bool), 1.0, True)
    lost_pixels = 0
    if name == "classes":
        ours, theirs = _by_name(reference, candidate, classes)
        is_known, differs = (ours > 0) | (theirs > 0), ours != theirs
        lost_pixels = _largest_lost_class(ours, theirs, differs)
    elif name == "confidence":
        is_known = (ours > 0) | (theirs > 0)
        differs = abs(ours.astype(np.int16) - theirs) > tolerances.score_tolerance * 255
    else:
        is_known = np.isfinite(ours) | np.isfinite(theirs)
        with np.errstate(invalid="ignore"):
            differs = is_known & ~(abs(ours - theirs) <= tolerances.depth_tolerance * np.minimum(ours, theirs))
    count, known = np.count_nonzero(differs), np.count_nonzero(is_known)
    is_change = max(float(count), lost_pixels / _SMALL_CLASS) > tolerances.pixel_tolerance * known
    return Difference(differs, count / known if known else np.nan, bool(is_change))


def _by_name(reference: Result, candidate: Result, classes: Collection[str]) -> list[NDArray[np.int16]]:
    """Both class maps in one numbering, with 0 for no class. Where a bag lacks the names, the other's serve."""
    numbers: dict[str, int] = {}
    chosen, maps = set(map(coco_spelling, classes)), []
    for own, other in ((reference, candidate), (candidate, reference)):
        names, table = own.class_names or other.class_names, np.zeros(NO_CLASS + 1, np.int16)
        for class_id in range(NO_CLASS):
            name = coco_spelling(names.get(class_id, str(class_id)))
            if name in chosen or not chosen:
                table[class_id] = numbers.setdefault(name, len(numbers) + 1)
        maps.append(table.take(own.maps["classes"]))
    return maps


def _largest_lost_class(ours: NDArray[Any], theirs: NDArray[Any], differs: Flags) -> int:
    """The most pixels that changed for any class of which more changed than stayed."""
    changed = np.bincount(np.concatenate([ours[differs], theirs[differs]]), minlength=2 * NO_CLASS + 1)
    stayed = np.bincount(ours[~differs], minlength=2 * NO_CLASS + 1)
    return int(changed[1:][changed[1:] > stayed[1:]].max(initial=0))
