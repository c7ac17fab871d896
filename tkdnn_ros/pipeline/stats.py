"""What became of one camera's frames."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from threading import Lock

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.pipeline.batch import FrameResult

DROPS = ("dropped_busy", "dropped_rate", "dropped_age", "dropped_inactive")
"""Why a good frame gave no result: a newer one came first, the rate cap, its age, or the runner's end."""

_REPORTS_IN_WINDOW = 5


@dataclass(frozen=True)
class StatsReport:
    """A camera's counts and latencies at one moment."""

    totals: Counter[str]
    recent: Counter[str]
    """The counts within the window, which spans the last few reports."""
    window_s: float
    total_ms: list[float]
    """Sorted, within the window; and so is `age_ms`."""
    age_ms: list[float]

    def rate_hz(self, event: str) -> float:
        """How often an event happened in the window, per second."""
        return self.recent[event] / self.window_s if self.window_s else 0.0


@dataclass(frozen=True)
class _Period:
    start: float
    totals_at_start: Counter[str]
    # Bounded, in case nobody asks for a report.
    total_ms: deque[float]
    age_ms: deque[float]


class CameraStats:
    """Counts events from any thread. Each frame is `received`, then `processed`, `rejected` or one of `DROPS`."""

    def __init__(self, now: float) -> None:
        self._lock = Lock()
        self._totals: Counter[str] = Counter()
        self._periods: deque[_Period] = deque(maxlen=_REPORTS_IN_WINDOW)
        self._begin_period(now)
        self.heard_at = now
        """When the last frame came, or when listening began."""
        self.image_format = ""
        """The size and encoding of the last good frame."""
        self.rejection = ""
        """What was wrong with the last bad frame."""
        self.near_miss = ("", 0.0)
        """The class and score of the best box under its threshold, in the last frame that was searched for one."""
        self.geometry_problem: GeometryError | None = None
        """What was wrong with the last frame that is counted as `ill_located`."""

    def count(self, event: str, times: int = 1) -> None:
        with self._lock:
            self._totals[event] += times

    def count_processed(self, total_ms: float, age_ms: float, boxes: int = 0) -> None:
        """Counts a frame that gave a result, and notes its latencies."""
        with self._lock:
            self._totals["processed"] += 1
            self._totals["boxes"] += boxes
            self._periods[-1].total_ms.append(total_ms)
            if not math.isnan(age_ms):
                self._periods[-1].age_ms.append(age_ms)

    def count_result(self, result: FrameResult) -> None:
        """Counts a result whose boxes are out."""
        boxes = result.detections
        latency = result.latency
        assert latency is not None
        self.count_processed(latency.total_ms, latency.age_ms, len(boxes))
        self.near_miss = boxes.near_miss or self.near_miss
        if boxes.non_finite:
            self.count("non_finite", boxes.non_finite)
        if latency.condition:
            self.count(latency.condition)

    def count_located(self, result: FrameResult) -> None:
        """Counts what the late stages made of a result."""
        if result.located:
            self.count("located")
        if result.problem:
            self.geometry_problem = result.problem
            self.count("ill_located")

    def __getitem__(self, event: str) -> int:
        return self._totals[event]

    @property
    def dropped(self) -> int:
        """How many good frames have given no result, for any reason."""
        return sum(self._totals[reason] for reason in DROPS)

    def report(self, now: float) -> StatsReport:
        """The counts so far and of late. Call it at a steady pace, since each call moves the window on."""
        with self._lock:
            periods = list(self._periods)
            totals = self._begin_period(now)
        return StatsReport(
            totals,
            totals - periods[0].totals_at_start,
            now - periods[0].start,
            sorted(value for period in periods for value in period.total_ms),
            sorted(value for period in periods for value in period.age_ms),
        )

    def _begin_period(self, now: float) -> Counter[str]:
        totals = self._totals.copy()
        self._periods.append(_Period(now, totals, deque(maxlen=1000), deque(maxlen=1000)))
        return totals


def percentile(ordered: list[float], percent: float) -> float:
    """A percentile by nearest rank, so that it is a value that was measured. NaN if there is none."""
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)] if ordered else math.nan
