"""Whether two runs followed the same tracks, under whatever numbers."""

from collections import Counter
from dataclasses import dataclass, field

LATE_SIGHTINGS = 2
"""Rounding can confirm a track, or its motion, this many sightings later in one run than in the other."""


@dataclass
class IdMatches:
    """The ids that two runs gave to the same boxes, or to the same objects."""

    _pairs: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, reference: str, candidate: str) -> None:
        """Counts one sighting. An empty id is that of an unconfirmed track."""
        if reference or candidate:
            self._pairs[reference, candidate] += 1

    @property
    def compared(self) -> int:
        """How many sightings have an id in either run."""
        return self._pairs.total()

    def changes(self) -> dict[tuple[str, str], int]:
        """The sightings that no one-to-one renaming explains, by their two ids, the commonest first.

        Each track is renamed to the free one with which it shares most sightings.
        """
        renamed: set[str] = set()
        taken: set[str] = set()
        changes: Counter[tuple[str, str]] = Counter()
        for (reference, candidate), count in self._pairs.most_common():
            if not (reference and candidate):
                changes[reference, candidate] = count - LATE_SIGHTINGS
            elif reference in renamed or candidate in taken:
                changes[reference, candidate] = count
            else:
                renamed.add(reference)
                taken.add(candidate)
        return {ids: count for ids, count in changes.most_common() if count > 0}

    @property
    def changed(self) -> int:
        """How many sightings a switch, a split or a merge has put on another track."""
        return sum(self.changes().values())
