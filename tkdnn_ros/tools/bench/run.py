"""Benchmarks each combination of input size, precision and batch size."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from tkdnn_ros.backends.choose import backend_name
from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.load import load_model
from tkdnn_ros.options import Options, format_value, parse_options
from tkdnn_ros.sources import read_frames
from tkdnn_ros.system.resources import photographs_dir
from tkdnn_ros.tools.bench.baseline import UsualPipeline
from tkdnn_ros.tools.bench.measure import batches, one_at_a_time, overlapped
from tkdnn_ros.tools.bench.results import Baseline, Report, Row
from tkdnn_ros.tools.shared.random_weights import with_random_weights

# A camera's frame is new memory. So many of them do not fit into a CPU's cache either.
_PICTURES = 32


@dataclass(frozen=True)
class Plan:
    """An empty list stands for what the model and the options say."""

    inputs: Sequence[Path] = ()
    precisions: Sequence[str] = ()
    input_sizes: Sequence[tuple[int, int]] = ()
    batch_sizes: Sequence[int] = (1,)
    frame_size: tuple[int, int] = (1920, 1080)
    seconds: float = 2.0
    rate_hz: float = 0.0
    baseline: bool = False
    random_weights: bool = False


def bench(given: Mapping[str, Any], plan: Plan, announce: Callable[[str], None] = lambda step: None) -> Report:
    """`given` holds detector options. `announce` hears of each row before it is measured."""
    if plan.baseline and backend_name(parse_options(Options, given)) == "cpu":
        raise TkdnnError("--baseline compares two pipelines around a TensorRT engine. Leave it out on the CPU.")
    pictures = _pictures(plan)
    rows = []
    sizes: list[dict[str, Any]] = [{"input_size": size} for size in plan.input_sizes] or [{}]
    for size, precision in product(sizes, [{"precision": name} for name in plan.precisions] or [{}]):
        chosen = {"max_batch": max(plan.batch_sizes), **given, **size, **precision}
        model, options = load_model(with_random_weights(chosen) if plan.random_weights else chosen)
        if options.max_batch < max(plan.batch_sizes):
            raise TkdnnError(f"max_batch is {options.max_batch}, less than the largest batch. Leave it out.")
        with Detector.from_model(model, options) as detector:
            for batch in plan.batch_sizes:
                announce(f"{model.preprocess.width}x{model.preprocess.height} {options.precision}, batch {batch}")
                rows.append(_measure(detector, pictures, batch, plan))
            conditions = _conditions(detector, plan)
    runs = [run.board for row in rows for run in (row.flat_out, row.sustained, row.at_rate) if run and run.board]
    if runs:
        conditions |= {"board": f"{runs[-1].model}, L4T {runs[-1].release}", "power_mode": str(runs[-1].power_mode)}
    warnings = {warning.kind: str(warning) for run in runs for warning in run.warnings}
    return Report(conditions, rows, list(warnings.values()))


def _pictures(plan: Plan) -> list[Pixels]:
    frames = islice(read_frames(plan.inputs or [photographs_dir()]), _PICTURES)
    scaled = [cv2.resize(item.frame.to_bgr(), plan.frame_size) for item in frames]
    return [picture.copy() for picture in islice(cycle(scaled), _PICTURES)]


def _measure(detector: Detector, pictures: list[Pixels], batch: int, plan: Plan) -> Row:
    model, runner, feed = detector.model, detector.backend.runner, batches(pictures, batch)
    at_once = min(batch, runner.max_batch)
    tensor = np.stack([preprocess_frame(Frame.from_array(picture), model.preprocess) for picture in next(feed)])
    engine_ms = runner.time_engine(at_once, {model.input_name: tensor[:at_once]}, plan.seconds / 2) * batch / at_once
    copy_floor = baseline = None
    if detector.identity["backend"] == "tensorrt":
        from tkdnn_ros.backends.tensorrt.copy_floor import copy_floor_ms
        from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner

        engine = cast(TensorRtRunner, runner)
        copy_floor = copy_floor_ms(engine, pictures)
        if plan.baseline:
            usual = UsualPipeline(model, engine, Selection.of(model, detector.options))
            run = one_at_a_time(usual.detect, feed, plan.seconds)
            baseline = Baseline(run.latency, batch / run.latency.p50_ms * 1e3, run.boxes_per_frame, run.stages_ms)
    return Row(
        input_size=f"{model.preprocess.width}x{model.preprocess.height}",
        precision=detector.identity["precision"],
        batch=batch,
        engine_ms=engine_ms,
        engine_fps=batch / engine_ms * 1e3,
        copy_floor_ms=copy_floor,
        flat_out=one_at_a_time(detector.detect, feed, plan.seconds),
        sustained=overlapped(detector, feed, plan.seconds),
        at_rate=one_at_a_time(detector.detect, feed, plan.seconds, plan.rate_hz) if plan.rate_hz else None,
        baseline=baseline,
    )


def _conditions(detector: Detector, plan: Plan) -> dict[str, str]:
    options = detector.options
    return {
        **{key: value for key, value in detector.identity.items() if key not in ("precision", "engine")},
        "weights": "random" if plan.random_weights else "the model's own",
        "max_batch": str(options.max_batch),
        "threshold": f"{options.threshold:g}",
        "frames": f"{format_value(plan.frame_size)} bgr8, from {', '.join(map(str, plan.inputs)) or 'photographs'}",
        "timed": f"{plan.seconds:g} s for each figure" + (f"; camera rate {plan.rate_hz:g} Hz" if plan.rate_hz else ""),
        "host": f"{len(os.sched_getaffinity(0))} {platform.machine()} cores",
        "libraries": f"Python {platform.python_version()}, numpy {np.__version__}, OpenCV {cv2.__version__}",
    }
