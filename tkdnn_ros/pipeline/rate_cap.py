"""Thins a camera's frames to a rate."""

import math


class RateCap:
    """Frames may come half a period early, so that jitter costs none and the mean rate reaches the cap."""

    def __init__(self) -> None:
        self._booked = -math.inf

    def admits(self, now: float, rate_hz: float) -> bool:
        """A rate of 0 admits all."""
        if not rate_hz:
            return True
        period = 1 / rate_hz
        booked = min(self._booked, now + period / 2)  # the last frame's slot may date from a lower rate
        if now < booked + period / 2:
            self._booked = booked
            return False
        self._booked = max(booked + period, now)
        return True
