"""Matches a model's classes to a data set's by name."""

import re
from collections.abc import Sequence

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.labels import coco_spelling


class Categories:
    """A category is the index of the first of a data set's classes that has a name, however it is spelt."""

    def __init__(self, detector: Detector, classes: Sequence[str]) -> None:
        self.names, self._ours = classes, detector.options.classes or detector.labels
        self._by_key = {key(name): number for number, name in reversed(list(enumerate(classes)))}
        self.of_label = [self._by_key[key(name)] for name in classes]
        """For each of the data set's classes."""
        self.of_class_id = [self._by_key.get(key(name)) for name in detector.labels]
        """For each of the model's classes. None where the data set lacks it."""

    def scored(self, labelled: set[int]) -> list[int]:
        """Those of the labelled categories that the model reports. It refuses a data set that has none."""
        if scored := sorted(labelled & {self._by_key.get(key(name)) for name in self._ours}):
            return scored
        raise TkdnnError(
            f"no labelled class ({_some(self.names)}) has the name of one of the model's ({_some(self._ours)}). "
            "Rename them to match, with --labels for the model or --names for text labels."
        )

    def unmatched(self, labelled: set[int]) -> tuple[list[str], list[str]]:
        """The labelled classes that the model lacks, and the model's that the data set lacks."""
        theirs = [self.names[category] for category in sorted(labelled - set(self.of_class_id))]
        return theirs, [name for name in self._ours if key(name) not in self._by_key]


def key(name: str) -> str:
    """The spelling by which names are compared."""
    return coco_spelling(re.sub(r"[\s_-]+", " ", name.strip().casefold()))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
