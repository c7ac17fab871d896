"""Pairs two bags' messages on a topic that covers all cameras, and finds where only one of the runs was silent.

Such a message comes once for each batch, with the stamp of its newest frame. Two runs need not form the same batches,
so they need not have the same stamps. But while both speak, each has a message in every round of the cameras.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tkdnn_ros.bags.results_reader import FrameKey

_JITTER = 1.5
"""A round may take this many of its usual intervals."""


class FrameStamps:
    """When the cameras looked, in either bag. Add every frame before the first question."""

    def __init__(self) -> None:
        self._by_camera: dict[str, set[int]] = defaultdict(set)
        self._reference_seconds: dict[int, float] = {}
        self._added: set[int] = set()
        self.repeated: set[int] = set()
        """The stamps that one camera gave more than once."""
        self.with_borderline_box: set[int] = set()
        """The stamps of frames in which rounding can explain a box that only one bag has."""

    def add(self, key: FrameKey, seconds: float | None) -> None:
        """Notes a frame, with its time in the reference. None is for a frame that only the candidate has."""
        self._by_camera[key.camera].add(key.stamp_ns)
        if key.repeat:
            self.repeated.add(key.stamp_ns)
        if seconds is None:
            self._added.add(key.stamp_ns)
        else:
            self._reference_seconds.setdefault(key.stamp_ns, seconds)

    def is_candidates_only(self, stamp_ns: int) -> bool:
        """Whether the reference never had the frame with this stamp, and so could say nothing about it."""
        return stamp_ns in self._added and stamp_ns not in self._reference_seconds

    def seconds(self, stamp_ns: int) -> float:
        """The time from the reference's start to the frame with this stamp, or else to its next frame."""
        stamps = self._reference_stamps
        if not stamps:
            return 0.0
        return self._reference_seconds[stamps[min(bisect_left(stamps, stamp_ns), len(stamps) - 1)]]

    def spans_a_round(self, first_ns: int, second_ns: int) -> bool:
        """Whether every camera has a new frame after the one stamp, up to and including the other."""
        return all(bisect_right(stamps, first_ns) != bisect_right(stamps, second_ns) for stamps in self._cameras)

    def has_borderline_box(self, stamp_ns: int) -> bool:
        """Whether any camera's newest frame at this stamp is one of `with_borderline_box`."""
        for stamps in self._cameras:
            count = bisect_right(stamps, stamp_ns)
            if count and stamps[count - 1] in self.with_borderline_box:
                return True
        return False

    @property
    def slowest_interval_ns(self) -> float:
        """The usual time between the frames of the slowest camera."""
        return max(map(_usual_interval, self._cameras), default=0.0)

    @cached_property
    def _cameras(self) -> list[list[int]]:
        return [sorted(stamps) for stamps in self._by_camera.values()]

    @cached_property
    def _reference_stamps(self) -> list[int]:
        return sorted(self._reference_seconds)


class MessagePair(NamedTuple):
    """Messages of the two bags that should say the same, by their numbers in the order of recording.

    Each side has one, with the same stamp. Or one side has the two that enclose the other's in time, the nearer first.
    """

    stamp_ns: int
    reference: tuple[int, ...]
    candidate: tuple[int, ...]


@dataclass
class TopicPairing:
    """One topic's messages in the two bags."""

    reference_count: int
    candidate_count: int
    pairs: list[MessagePair] = field(default_factory=list)
    """In the order of their stamps."""
    missing: list[float] = field(default_factory=list)
    """The time of each of the reference's messages at which the candidate was silent, in seconds."""
    extra: list[float] = field(default_factory=list)
    """The time of each of the candidate's messages at which the reference had the frame, and was silent."""


def pair_messages(reference: Sequence[int], candidate: Sequence[int], frames: FrameStamps) -> TopicPairing:
    """Pairs the messages that have these stamps, which are in the order of recording."""
    ours = _Messages(reference)
    theirs = _Messages(candidate)
    pairing = TopicPairing(len(reference), len(candidate))
    # A camera that has stopped never completes a round, and a slow one need not be waited for: so limit its length.
    limit_ns = _JITTER * min(frames.slowest_interval_ns, max(ours.interval_ns, theirs.interval_ns))
    for stamp_ns in sorted({*reference, *candidate}):
        our_numbers = ours.numbers.get(stamp_ns, [])
        their_numbers = theirs.numbers.get(stamp_ns, [])
        if stamp_ns not in frames.repeated:  # of synchronised cameras' messages, the last knows most
            our_numbers = our_numbers[::-1]
            their_numbers = their_numbers[::-1]
        for number in our_numbers[len(their_numbers) :]:
            if not theirs.speaks_at(stamp_ns, frames, limit_ns):
                pairing.missing.append(frames.seconds(stamp_ns))
            elif around := theirs.around(stamp_ns, 2 * limit_ns):
                pairing.pairs.append(MessagePair(stamp_ns, (number,), around))
        for number in their_numbers[len(our_numbers) :]:
            if frames.is_candidates_only(stamp_ns):
                continue
            if not ours.speaks_at(stamp_ns, frames, limit_ns):
                pairing.extra.append(frames.seconds(stamp_ns))
            elif around := ours.around(stamp_ns, 2 * limit_ns):
                pairing.pairs.append(MessagePair(stamp_ns, around, (number,)))
        for number, partner in sorted(zip(our_numbers, their_numbers, strict=False)):
            pairing.pairs.append(MessagePair(stamp_ns, (number,), (partner,)))
    return pairing


class _Messages:
    """One bag's messages on one topic, by stamp."""

    def __init__(self, stamps: Iterable[int]) -> None:
        self.numbers: dict[int, list[int]] = {}
        for number, stamp_ns in enumerate(stamps):
            self.numbers.setdefault(stamp_ns, []).append(number)
        self._stamps = sorted(self.numbers)
        self.interval_ns = _usual_interval(self._stamps)

    def speaks_at(self, stamp_ns: int, frames: FrameStamps, limit_ns: float) -> bool:
        """Whether it has a message in the same round of the cameras."""
        if stamp_ns in frames.repeated:  # such a stamp names no round
            return False
        near = self._neighbours(stamp_ns, limit_ns)
        return any(each == stamp_ns or not frames.spans_a_round(each, stamp_ns) for each in near)

    def around(self, stamp_ns: int, limit_ns: float) -> tuple[int, ...]:
        """The two messages that enclose a stamp, the nearer first. None at the edge of the bag or of a silence."""
        near = sorted(self._neighbours(stamp_ns, limit_ns), key=lambda each: abs(each - stamp_ns))
        return tuple(self.numbers[each][-1] for each in near) if len(near) == 2 else ()

    def _neighbours(self, stamp_ns: int, limit_ns: float) -> Iterator[int]:
        """The last stamp before this one, and the first that is not, if they are within the limit."""
        place = bisect_left(self._stamps, stamp_ns)
        return (each for each in self._stamps[max(0, place - 1) : place + 1] if abs(each - stamp_ns) <= limit_ns)


def _usual_interval(stamps: Sequence[int]) -> float:
    """The upper quartile of the gaps: unlike the median, it passes over the tiny ones between cameras of one round."""
    return float(np.percentile(np.diff(stamps), 75)) if len(stamps) > 1 else 0.0
