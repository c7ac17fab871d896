"""Thins cameras' frames to a rate."""

import math
from collections.abc import Hashable

_TOGETHER_S = 0.008


class RateCap:
    """Thins one stream. Frames may come half a period early, so that jitter costs none."""

    def __init__(self) -> None:
        self._booked = -math.inf

    def admits(self, now: float, rate_hz: float) -> bool:
        """Whether a frame that comes now is taken. A rate of 0 admits all."""
        if not rate_hz:
            return True
        period = 1 / rate_hz
        booked = min(self._booked, now + period / 2)  # the last frame's slot may date from a lower rate
        if now < booked + period / 2:
            self._booked = booked
            return False
        self._booked = max(booked + period, now)
        return True


class SharedRateCap:
    """Thins several cameras in step, so that those that are triggered together keep the same instants.

    Frames that come, or are stamped, at nearly the same time form a burst, and only a burst's first frame can start a
    new round. Each camera gets a frame for each round.
    """

    def __init__(self) -> None:
        self._rounds = RateCap()
        self._round = 0
        self._burst: set[Hashable] = set()
        self._last = (-math.inf, 0.0)
        self._cameras: dict[Hashable, tuple[int, float]] = {}
        """The last round in which each had a frame, and when it was last heard."""

    def admits(self, camera: Hashable, now: float, stamp: float, rate_hz: float) -> bool:
        """Whether this camera's frame is taken. A stamp of 0 says nothing, and a rate of 0 admits all."""
        if not rate_hz:
            return True
        is_together = now - self._last[0] < _TOGETHER_S or (stamp and abs(stamp - self._last[1]) < _TOGETHER_S)
        if camera in self._burst or not is_together:
            self._burst.clear()
            self._round += self._rounds.admits(now, rate_hz)
        self._burst.add(camera)
        self._last = now, stamp
        served, heard_at = self._cameras.get(camera, (0, -math.inf))
        # A camera that runs at just the cap has two frames in some rounds, by jitter, and may borrow from the next.
        is_admitted = served < self._round + (now - heard_at > 0.75 / rate_hz)
        self._cameras[camera] = max(self._round, served + 1) if is_admitted else served, now
        return is_admitted
