"""Keeps the promise of objects and obstacles: they come only while every required camera has just looked."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from tkdnn_ros.errors import GeometryError

_INTERVALS = 3
_LEAST_TIMEOUT_S = 0.3
_MAX_SCAN_AGE_NS = 150_000_000
"""No more of a scan's age is counted, or a slow sensor beside a fast camera would time out between its scans."""
_GAPS_KEPT = 31
_LEAST_GAPS = 3  # fewer may be a hiccup at the start, and would make a dead camera count for long
_MAX_LAG_S = 1.0
"""How far one camera's stamps may be from another's."""
_PROCESSING_S = 1.0
"""What a frame may spend in the node beside its camera's timeout, before it is too old to speak for the present."""


@dataclass
class _CameraClock:
    """One camera's stamps, and when its frames arrived."""

    stamp_ns: int = 0
    """The newest that was believed."""
    arrival: float = -math.inf
    """Of that frame."""
    previous_ns: int = 0
    """The last, believed or not."""
    stray_ns: int | None = None
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_GAPS_KEPT))
    arrival_gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_GAPS_KEPT))
    interval_s: float = 0.0
    looked_ns: int | None = None
    """The stamp of its last usable frame."""
    looked_at: float = -math.inf
    fault: GeometryError | None = None
    """Why its last frame was not usable."""

    @property
    def timeout_s(self) -> float:
        return _timeout(self.interval_s, len(self.gaps))

    def advance(self, stamp_ns: int, arrival: float) -> None:
        if self.stamp_ns and stamp_ns > self.stamp_ns:
            self.gaps.append((stamp_ns - self.stamp_ns) / 1e9)
            self.arrival_gaps.append(arrival - self.arrival)
            self.interval_s = _lower_median(self.gaps)
        self.stamp_ns = stamp_ns
        self.arrival = arrival


def _lower_median(values: Collection[float]) -> float:
    return median_low(values) if values else 0.0


def _timeout(interval_s: float, gaps: int) -> float:
    return max(_INTERVALS * interval_s if gaps >= _LEAST_GAPS else 0.0, _LEAST_TIMEOUT_S)


class Freshness:
    """Knows when each camera last looked. Arrivals are seconds on the clock of whoever feeds the pipeline.

    One thread tells it of frames, and any may ask.
    """

    def __init__(self, cameras: Sequence[str]) -> None:
        self._clocks = {name: _CameraClock() for name in cameras}
        self.required: Collection[str] = tuple(cameras)
        self.stamp_ns = 0
        """That of the newest usable frame."""
        self._looked_at = -math.inf

    def interval_s(self, camera: str) -> float:
        """The usual time between a camera's frames, or 0 before its second."""
        return self._clocks[camera].interval_s

    def is_next(self, camera: str, stamp_ns: int) -> bool:
        """Whether a stamp follows a camera's last so closely that `check_stamp` will believe it."""
        clock = self._clocks[camera]
        return 0 < stamp_ns - clock.stamp_ns <= clock.timeout_s * 1e9

    def check_stamp(self, camera: str, stamp_ns: int, arrival: float) -> bool:
        """Takes each frame's stamp once. Raises `GeometryError` if it cannot be believed.

        Returns whether time has started anew, as when a bag loops.
        """
        clock = self._clocks[camera]
        has_jumped_back = self._check_own(clock, stamp_ns, arrival)
        apart_s = (stamp_ns - self.stamp_ns) / 1e9
        if not self.stamp_ns or (-_MAX_LAG_S <= apart_s <= _LEAST_TIMEOUT_S and not has_jumped_back):
            return False
        # Another camera keeps the time if it is heard, and counts for at least as much as this one.
        keepers = [
            name
            for name, other in self._clocks.items()
            if other is not clock
            and arrival - other.arrival < other.timeout_s + _MAX_LAG_S
            and abs(other.stamp_ns - self.stamp_ns) < (other.timeout_s + _MAX_LAG_S) * 1e9
        ]
        is_required = camera in self.required
        is_outranked = any(name in self.required for name in keepers)
        if apart_s > -_LEAST_TIMEOUT_S:
            # One that is not required must not make the others look old.
            ahead_s = min(
                (
                    (stamp_ns - other.stamp_ns) / 1e9 - (arrival - other.arrival)
                    for other in map(self._clocks.get, keepers)
                    if other
                ),
                default=0.0,
            )
            if is_required or not is_outranked or min(ahead_s, apart_s) <= _LEAST_TIMEOUT_S:
                return False
        elif not keepers or (is_required and not is_outranked) or (has_jumped_back and is_required == is_outranked):
            self._restart()
            return True
        raise GeometryError(
            "clocks_differ",
            f"its stamps are {abs(apart_s):.1f} s {'ahead of' if apart_s > 0 else 'behind'} another camera's. "
            "Stamp all cameras by one clock.",
        )

    def note_look(self, camera: str, stamp_ns: int, arrival: float, scan_ns: int | None = None) -> None:
        """Takes a usable frame, and the stamp of its scan. The look is as old as the older of the two."""
        clock = self._clocks[camera]
        scan_age_ns = 0 if scan_ns is None else min(max(stamp_ns - scan_ns, 0), _MAX_SCAN_AGE_NS)
        clock.looked_ns = max(stamp_ns - scan_age_ns, clock.looked_ns or 0)
        clock.looked_at = arrival
        clock.fault = None
        self._looked_at = max(self._looked_at, arrival)
        self.stamp_ns = max(self.stamp_ns, stamp_ns)

    def note_fault(self, camera: str, fault: GeometryError) -> None:
        """Takes a frame that is not usable."""
        self._clocks[camera].fault = fault

    def current(self, now: float) -> list[str]:
        """The cameras that have just looked."""
        return [name for name, clock in self._clocks.items() if self._has_just_looked(clock, now)]

    def missing(self, now: float) -> dict[str, str]:
        """Each required camera that has not just looked, and why."""
        current = self.current(now)
        return {name: self._why(self._clocks[name], now) for name in self.required if name not in current}

    def _check_own(self, clock: _CameraClock, stamp_ns: int, arrival: float) -> bool:
        """A jump is believed only when the next stamp bears it out. Returns whether one went back."""
        previous_ns = clock.previous_ns
        stray_ns = clock.stray_ns
        clock.previous_ns = stamp_ns
        clock.stray_ns = None
        step_s = (stamp_ns - clock.stamp_ns) / 1e9
        waited_s = arrival - clock.arrival
        is_jitter = -_LEAST_TIMEOUT_S < step_s <= 0
        if stamp_ns <= 0 or stamp_ns == previous_ns or (is_jitter and waited_s > clock.timeout_s + _LEAST_TIMEOUT_S):
            raise GeometryError(
                "stuck_stamps",
                "its stamps are zero, or do not advance. Have the driver stamp each frame as it is taken.",
            )
        if is_jitter:
            return False
        is_expected = 0 < step_s <= max(_INTERVALS * clock.interval_s, _LEAST_TIMEOUT_S) + 1e-6
        is_borne_out = stray_ns is not None and 0 < stamp_ns - stray_ns <= max(abs(step_s) / 2, waited_s + 1) * 1e9
        if not (is_expected or is_borne_out or not clock.stamp_ns or abs(step_s - waited_s) < _LEAST_TIMEOUT_S):
            clock.stray_ns = stamp_ns
            raise GeometryError(
                "stray_stamp",
                f"a frame's stamp is {abs(step_s):.1f} s {'after' if step_s > 0 else 'before'} the last one's, so it "
                "is left out. If this goes on, check the driver's clock.",
            )
        if is_borne_out and not is_expected and stray_ns is not None:
            clock.stamp_ns = stray_ns  # the jump is no interval
        clock.advance(stamp_ns, arrival)
        return step_s < 0

    def _restart(self) -> None:
        self.stamp_ns = 0
        for clock in self._clocks.values():
            clock.looked_ns = None

    def _has_just_looked(self, clock: _CameraClock, now: float) -> bool:
        looked_ns = clock.looked_ns
        if looked_ns is None or (self.stamp_ns - looked_ns) / 1e9 > clock.timeout_s + 1e-6:
            return False
        # Stamps can be wrong, so arrivals must agree. Between cameras, the time spent in the node cancels out.
        waited_s = max(self._looked_at, now - _PROCESSING_S) - clock.looked_at
        if waited_s <= _LEAST_TIMEOUT_S + 1e-6:
            return True
        gaps = list(clock.arrival_gaps)
        return waited_s <= _timeout(_lower_median(gaps), len(gaps)) + 1e-6

    def _why(self, clock: _CameraClock, now: float) -> str:
        if clock.fault:
            return str(clock.fault)
        if clock.looked_ns is None:
            return "no usable frame has come yet."
        age_s = max((self.stamp_ns - clock.looked_ns) / 1e9, now - clock.looked_at)
        return f"its last usable frame is {age_s:.1f} s old."
