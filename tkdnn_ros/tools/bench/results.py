"""What a benchmark reports. Times are in ms for a whole batch, and rates in frames a second."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tkdnn_ros.system.jetson import BoardRun


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p99_ms: float
    max_ms: float
    batches: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        p50, p99, longest = (np.percentile(seconds, (50, 99, 100)) * 1e3).tolist()
        return cls(p50, p99, longest, len(seconds))


@dataclass(frozen=True)
class EndToEnd:
    """One batch at a time, from frames in ordinary host memory to `Detections`."""

    latency: Latency
    stages_ms: dict[str, float]
    """The median of each stage."""
    boxes_per_frame: float
    cpu_percent: float
    """Of one core, for the whole process."""
    board: BoardRun | None


@dataclass(frozen=True)
class Sustained:
    """Each batch uploads while the one before it runs."""

    fps: float
    board: BoardRun | None
    joules_per_frame: float | None


@dataclass(frozen=True)
class Baseline:
    latency: Latency
    fps: float
    boxes_per_frame: float
    stages_ms: dict[str, float]
    """The median of each stage. The copies to and from the GPU are part of `inference`."""


@dataclass(frozen=True)
class Row:
    input_size: str
    precision: str
    batch: int
    engine_ms: float
    engine_fps: float
    copy_floor_ms: float | None
    """For one frame. None on the CPU."""
    flat_out: EndToEnd
    sustained: Sustained
    at_rate: EndToEnd | None
    baseline: Baseline | None


@dataclass(frozen=True)
class Report:
    conditions: dict[str, str]
    rows: list[Row]
    warnings: list[str]
