"""The recent history of one frame that moves in its parent."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.rigid import Rigid, interpolate

HISTORY_NS = 10_000_000_000
MAX_LATENESS_NS = 1_000_000_000
"""A transform that is further than this behind the newest is a jump of the clock, and not a late message."""


class Link(NamedTuple):
    """Where a frame is in its parent."""

    parent: str
    motion: Rigid


class MovingEdge:
    """A frame's links, by stamp. A jump of the clock is believed only when the next stamp bears it out."""

    def __init__(self, child: str, stamp_ns: int, link: Link) -> None:
        self._child = child
        self._stamps = [stamp_ns]
        self._links = [link]
        self._stray: tuple[int, Link] | None = None

    def add(self, stamp_ns: int, link: Link, max_samples: int) -> None:
        """Stores a link, in place of any with the same stamp, and forgets the oldest."""
        stamps, links = self._stamps, self._links
        stray, self._stray = self._stray, None
        if not _follows(stamp_ns, stamps[-1]):
            if stray is None:
                self._stray = stamp_ns, link
                return
            if _follows(stamp_ns, stray[0]):
                self._resume_at(*stray)
            else:
                self._resume_at(stamp_ns, link)
        if stamp_ns > stamps[-1]:
            stamps.append(stamp_ns)
            links.append(link)
        else:
            place = slice(bisect_left(stamps, stamp_ns), bisect_right(stamps, stamp_ns))
            stamps[place], links[place] = [stamp_ns], [link]
        expired = max(bisect_left(stamps, stamps[-1] - HISTORY_NS), len(stamps) - max_samples)
        del stamps[:expired], links[:expired]

    def _resume_at(self, stamp_ns: int, link: Link) -> None:
        """Makes this the newest link."""
        future = slice(bisect_left(self._stamps, stamp_ns), None)
        self._stamps[future], self._links[future] = [stamp_ns], [link]

    def parent_at(self, stamp_ns: int) -> str:
        """The frame's parent at a stamp, or the nearest that is known."""
        return self._links[max(bisect_right(self._stamps, stamp_ns) - 1, 0)].parent

    def motion_at(self, stamp_ns: int) -> Rigid:
        """Where the frame is in `parent_at(stamp_ns)`. Raises `GeometryError` outside the history."""
        stamps = self._stamps
        if not stamps[0] <= stamp_ns <= stamps[-1]:
            raise self._outside(stamp_ns)
        index = bisect_right(stamps, stamp_ns) - 1
        before = self._links[index]
        if stamps[index] == stamp_ns or (after := self._links[index + 1]).parent != before.parent:
            return before.motion
        share = (stamp_ns - stamps[index]) / (stamps[index + 1] - stamps[index])
        return interpolate(before.motion, after.motion, share)

    def _outside(self, stamp_ns: int) -> GeometryError:
        edge = f"transform from {self.parent_at(stamp_ns)!r} to {self._child!r}"
        clocks = "the camera and the transform's publisher use the same clock (use_sim_time)"
        if stamp_ns > self._stamps[-1]:
            return GeometryError(
                "transform_late",
                f"the stamp is {(stamp_ns - self._stamps[-1]) / 1e9:.3f} s newer than the newest {edge}. Check that "
                f"it is still published, and that {clocks}. A transform that never changes belongs on /tf_static.",
                is_pending=True,
            )
        return GeometryError(
            "stamp_too_old",
            f"the stamp is {(self._stamps[0] - stamp_ns) / 1e9:.3f} s older than the oldest {edge} that is kept. "
            f"If this goes on after the start, check that {clocks}.",
            is_pending=self._stray is not None and self._stray[0] <= stamp_ns,
        )


def _follows(stamp_ns: int, newest_ns: int) -> bool:
    return -MAX_LATENESS_NS <= stamp_ns - newest_ns <= HISTORY_NS
