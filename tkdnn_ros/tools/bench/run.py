"""Benchmarks each combination of input size, precision and batch size.

Times are in ms for a whole batch, and rates in frames a second.
"""

import os
import platform
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice, product
from pathlib import Path
from time import perf_counter, process_time, sleep
from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.choose import backend_name
from tkdnn_ros.backends.cpu import Candidates, decode, preprocess_frame, read_extras, to_source
from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.head import Head, Meaning, Nms, Tensor, read_map
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options, format_value, parse_options
from tkdnn_ros.sources import read_frames
from tkdnn_ros.system.files import photographs_dir
from tkdnn_ros.system.jetson import BoardRun, BoardSampler
from tkdnn_ros.tools.random_weights import with_random_weights

if TYPE_CHECKING:
    from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner

# A camera's frame is new memory. So many of them do not fit into a CPU's cache either.
_IMAGES = 32

_Detect = Callable[[Sequence[Pixels]], list[Detections]]

_WARM_UP_BATCHES = 3

_Size = tuple[int, int]


@dataclass(frozen=True)
class LatencyStats:
    p50_ms: float
    p99_ms: float
    max_ms: float
    batches: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "LatencyStats":
        p50, p99, longest = (np.percentile(seconds, (50, 99, 100)) * 1e3).tolist()
        return cls(p50, p99, longest, len(seconds))


@dataclass(frozen=True)
class EndToEnd:
    """One batch at a time, from frames in ordinary host memory to `Detections`."""

    latency: LatencyStats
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
    """The usual Python pipeline on the same engine."""

    latency: LatencyStats
    fps: float
    boxes_per_frame: float
    stages_ms: dict[str, float]
    """The median of each stage. The copies to and from the GPU are part of `inference`."""


@dataclass(frozen=True)
class BenchRow:
    """The figures of one input size, precision and batch size."""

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
class BenchReport:
    conditions: dict[str, str]
    rows: list[BenchRow]
    warnings: list[str]


@dataclass(frozen=True)
class Plan:
    """What `bench` measures: each combination of input size, precision and batch size.

    Args:
        inputs: Images, videos or bags to take frames from. With none, the package's photographs.
        precisions: Such as "fp32" and "fp16". With none, the one that the model and the options say.
        input_sizes: The network's input, as (width, height). With none, the one that the model and the options say.
        batch_sizes: How many frames run at once.
        frame_size: The width and height to which the frames are scaled beforehand.
        seconds: How long each figure is measured.
        rate_hz: A camera rate at which to measure too. With 0, only flat out.
        baseline: Whether to measure the usual numpy and OpenCV pipeline on the same engine too. It needs TensorRT.
        random_weights: Whether to use seeded weights, for a cfg that has none.

    Example:
        plan = Plan(precisions=["fp32", "fp16"], batch_sizes=[1, 4], rate_hz=30)
    """

    inputs: Sequence[Path] = ()
    precisions: Sequence[str] = ()
    input_sizes: Sequence[tuple[int, int]] = ()
    batch_sizes: Sequence[int] = (1,)
    frame_size: tuple[int, int] = (1920, 1080)
    seconds: float = 2.0
    rate_hz: float = 0.0
    baseline: bool = False
    random_weights: bool = False


def bench(given: Mapping[str, Any], plan: Plan, announce: Callable[[str], None] = lambda step: None) -> BenchReport:
    """Measures the engine alone, and the whole pipeline from frames to results.

    Args:
        given: Fields of `Options`, as for `load_model`.
        plan: What to measure.
        announce: Gets the name of each row before it is measured.

    Returns:
        The conditions, a row for each combination in the plan, and warnings about a Jetson's power mode and clocks.

    Example:
        report = bench({"model": "yolox_s"}, Plan(batch_sizes=[1, 4]))
        for row in report.rows:
            print(row.batch, row.flat_out.latency.p99_ms, row.sustained.fps)
    """
    if plan.baseline and backend_name(parse_options(Options, given)) == "cpu":
        raise TkdnnError("--baseline compares two pipelines around a TensorRT engine. Leave it out on the CPU.")
    images = _images(plan)
    rows = []
    sizes: list[dict[str, Any]] = [{"input_size": size} for size in plan.input_sizes] or [{}]
    precisions = [{"precision": name} for name in plan.precisions] or [{}]
    for size, precision in product(sizes, precisions):
        chosen = {"max_batch": max(plan.batch_sizes), **given, **size, **precision}
        model, options = load_model(with_random_weights(chosen) if plan.random_weights else chosen)
        if options.max_batch < max(plan.batch_sizes):
            raise TkdnnError(f"max_batch is {options.max_batch}, less than the largest batch. Leave it out.")
        with Detector.from_model(model, options) as detector:
            for batch in plan.batch_sizes:
                announce(f"{model.preprocess.width}x{model.preprocess.height} {options.precision}, batch {batch}")
                rows.append(_measure(detector, images, batch, plan))
            conditions = _conditions(detector, plan)
    runs = [run.board for row in rows for run in (row.flat_out, row.sustained, row.at_rate) if run and run.board]
    if runs:
        conditions |= {"board": f"{runs[-1].model}, L4T {runs[-1].release}", "power_mode": str(runs[-1].power_mode)}
    warnings = {warning.kind: str(warning) for run in runs for warning in run.warnings}
    return BenchReport(conditions, rows, list(warnings.values()))


def _images(plan: Plan) -> list[Pixels]:
    frames = islice(read_frames(plan.inputs or [photographs_dir()]), _IMAGES)
    scaled = [cv2.resize(item.frame.to_bgr(), plan.frame_size) for item in frames]
    return [image.copy() for image in islice(cycle(scaled), _IMAGES)]


def _measure(detector: Detector, images: list[Pixels], batch: int, plan: Plan) -> BenchRow:
    model = detector.model
    runner = detector.backend.runner
    feed = _batches(images, batch)
    at_once = min(batch, runner.max_batch)
    tensor = np.stack([preprocess_frame(Frame.from_array(image), model.preprocess) for image in next(feed)])
    inputs = {model.input_name: tensor[:at_once]}
    engine_ms = runner.time_engine(at_once, inputs, plan.seconds / 2) * batch / at_once
    copy_floor = None
    baseline = None
    if detector.identity["backend"] == "tensorrt":
        from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner, copy_floor_ms

        engine = cast(TensorRtRunner, runner)
        copy_floor = copy_floor_ms(engine, images)
        if plan.baseline:
            usual = BaselinePipeline(model, engine, NmsConfig.of(model, detector.options))
            run = _one_at_a_time(usual.detect, feed, plan.seconds)
            baseline = Baseline(run.latency, batch / run.latency.p50_ms * 1e3, run.boxes_per_frame, run.stages_ms)
    return BenchRow(
        input_size=f"{model.preprocess.width}x{model.preprocess.height}",
        precision=detector.identity["precision"],
        batch=batch,
        engine_ms=engine_ms,
        engine_fps=batch / engine_ms * 1e3,
        copy_floor_ms=copy_floor,
        flat_out=_one_at_a_time(detector.detect, feed, plan.seconds),
        sustained=_overlapped(detector, feed, plan.seconds),
        at_rate=_one_at_a_time(detector.detect, feed, plan.seconds, plan.rate_hz) if plan.rate_hz else None,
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


def _batches(images: Sequence[Pixels], size: int) -> Iterator[list[Pixels]]:
    endless = cycle(images)
    while True:
        yield list(islice(endless, size))


def _one_at_a_time(detect: _Detect, feed: Iterator[list[Pixels]], seconds: float, rate_hz: float = 0) -> EndToEnd:
    """Flat out, or with a batch starting `rate_hz` times a second."""
    for batch in islice(feed, _WARM_UP_BATCHES):
        detect(batch)
    times: list[float] = []
    timings = []
    box_counts = []
    with BoardSampler() as sampler:
        began = perf_counter()
        cpu_began = process_time()
        while not times or perf_counter() - began < seconds:
            batch = next(feed)
            start = perf_counter()
            results = detect(batch)
            times.append(perf_counter() - start)
            timings.append(results[0].timing)
            box_counts.append(sum(map(len, results)) / len(results))
            if rate_hz:
                next_start = began + min(len(times) / rate_hz, seconds)
                sleep(max(0, next_start - perf_counter()))
        cpu_share = (process_time() - cpu_began) / (perf_counter() - began)
    stages = {
        name.removesuffix("_ms"): statistics.median(getattr(timing, name) for timing in timings)
        for name in asdict(timings[0])
        if name.endswith("_ms")
    }
    return EndToEnd(LatencyStats.of(times), stages, statistics.fmean(box_counts), 100 * cpu_share, sampler.summary())


def _overlapped(detector: Detector, feed: Iterator[list[Pixels]], seconds: float) -> Sustained:
    frames = 0
    with BoardSampler() as sampler:
        began = perf_counter()
        pending = detector.submit(next(feed))
        while perf_counter() - began < seconds:
            following = detector.submit(next(feed))
            frames += len(pending.result())
            pending = following
        frames += len(pending.result())
        fps = frames / (perf_counter() - began)
    board = sampler.summary()
    joules_per_frame = board.mean_power_w / fps if board and board.mean_power_w else None
    return Sustained(fps, board, joules_per_frame)


def write_chart(report: BenchReport, path: Path) -> None:
    """Draws the throughput as a bar chart."""
    from matplotlib.figure import Figure

    from tkdnn_ros.tools.reports import literal, save

    rows = report.rows
    series = {
        "engine alone": ("#9aa5b1", [row.engine_fps for row in rows]),
        "tkdnn_ros, end to end": ("#1f77b4", [row.sustained.fps for row in rows]),
        "usual Python pipeline": ("#e08a1e", [row.baseline.fps for row in rows if row.baseline]),
    }
    series = {name: bars for name, bars in series.items() if bars[1]}
    figure = Figure(figsize=(9, 2 + 0.28 * len(rows) * len(series)), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(rows))
    thickness = 0.8 / len(series)
    for number, (name, (colour, rates)) in enumerate(series.items()):
        bars = axes.barh(places + number * thickness, rates, thickness, color=colour, label=name)
        axes.bar_label(bars, fmt="%.0f", padding=3)
    names = [f"{row.input_size} {row.precision}, batch {row.batch}" for row in rows]
    axes.set_yticks(places + 0.4 - thickness / 2, names)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(f"frames a second ({report.conditions['frames'].partition(',')[0]})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=len(series), frameon=False)
    stated = [report.conditions.get(key) for key in ("model", "device", "runtime", "power_mode")]
    if level := report.conditions.get("optimization_level"):
        stated.append(f"optimization level {level}")
    figure.suptitle(literal(", ".join(filter(None, stated))))
    save(figure, path)


class BaselinePipeline:
    """The usual Python pipeline on the same engine: OpenCV before it, numpy and OpenCV after it.

    It is meant to be a fair comparison. It writes straight into pinned memory in the engine's own type, replays the
    engine as a CUDA graph, and tests objectness before it reads anything else.
    """

    def __init__(self, model: Model, runner: "TensorRtRunner", nms_config: NmsConfig) -> None:
        if not hasattr(cv2.dnn, "NMSBoxesBatched"):
            raise TkdnnError(f"--baseline needs OpenCV 4.7 or later, not {cv2.__version__}. Leave it out.")
        self._model = model
        self._runner = runner
        self._nms_config = nms_config

    def detect(self, images: Sequence[Pixels]) -> list[Detections]:
        size = self._runner.max_batch
        frames = [Frame.from_array(image) for image in images]
        return [boxes for at in range(0, len(frames), size) for boxes in self._run(frames[at : at + size])]

    def _run(self, frames: list[Frame]) -> list[Detections]:
        model = self._model
        started = perf_counter()
        for frame, target in zip(frames, self._runner.host_tensor(model.input_name), strict=False):
            preprocess_frame(frame, model.preprocess, out=target)
        preprocessed = perf_counter()
        outputs = self._runner.run_host_tensors(len(frames))
        inferred = perf_counter()
        results = []
        for slot, frame in enumerate(frames):
            own = {name: values[slot] for name, values in outputs.items()}
            results.append(baseline_result(own, model, self._nms_config, (frame.width, frame.height)))
        finished = perf_counter()
        before_ms = (preprocessed - started) * 1e3
        engine_ms = (inferred - preprocessed) * 1e3
        after_ms = (finished - inferred) * 1e3
        results[0] = replace(results[0], timing=Timing(0.0, before_ms, engine_ms, after_ms, len(frames)))
        return results


def baseline_result(outputs: Tensors, model: Model, nms_config: NmsConfig, size: _Size) -> Detections:
    """One frame's result from its raw outputs. Masks are a plain array of the frame's size, as such code has them."""
    head = model.head
    place = model.preprocess.place(*size)
    if head.is_dense:
        return _dense(outputs, model, size)
    candidates = decode(outputs, head, nms_config)
    kept = _best(candidates, outputs, head, nms_config)[: nms_config.max_detections]
    boxes = candidates.xyxy[kept]
    rows = candidates.row[kept]
    found = Detections(to_source(boxes, place, *size), candidates.score[kept], candidates.class_id[kept], model.labels)
    if head.task == "detect":
        return found
    extras = read_extras(outputs, head, rows)
    origin = (place.left, place.top)
    scale = (place.scale_x, place.scale_y)
    if head.task == "pose":
        points = extras.reshape(len(rows), head.extra_count // head.point_size, head.point_size)
        in_input = points[..., :2] * head.levels[0].priors[0, 2:4]
        points[..., :2] = ((in_input - origin) * scale).clip(0, size)
        return replace(found, keypoints=points)
    if head.task == "obb":
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        sides = boxes[:, 2:] - boxes[:, :2]
        return replace(found, xywhr=np.hstack([(centres - origin) * scale, sides * scale, extras]))
    planes = _unpadded(outputs, model, size)
    masks: Any = np.zeros((len(rows), size[1], size[0]), bool)
    logits = np.tensordot(extras, planes, 1) if head.extras else planes[rows]
    for mask, plane, (x1, y1, x2, y2) in zip(masks, logits, np.ceil(found.xyxy).astype(int), strict=True):
        box = np.s_[y1:y2, x1:x2] if head.extras else np.s_[:, :]
        mask[box] = cv2.resize(plane, size)[box] > 0
    return replace(found, mask=masks)


def _best(found: Candidates, outputs: Tensors, head: Head, nms_config: NmsConfig) -> NDArray[np.intp]:
    if head.nms is Nms.NONE or not len(found.score):
        return np.argsort(-found.score)
    # OpenCV keeps classes apart by an offset, which works only for boxes with no negative corner.
    xywh = np.hstack([found.xyxy[:, :2] - found.xyxy.min(), found.xyxy[:, 2:] - found.xyxy[:, :2]])
    if head.task == "obb":
        centres = xywh[:, :2] + xywh[:, 2:] / 2 + found.class_id[:, None] * 2 * np.ptp(found.xyxy)
        degrees = np.degrees(read_extras(outputs, head, found.row)[:, 0])
        rectangles = list(zip(centres.tolist(), xywh[:, 2:].tolist(), degrees.tolist(), strict=True))
        kept = cv2.dnn.NMSBoxesRotated(rectangles, found.score, 0.0, nms_config.nms_iou)
    else:
        kept = cv2.dnn.NMSBoxesBatched(xywh, found.score, found.class_id, 0.0, nms_config.nms_iou)
    return np.asarray(kept, np.intp).reshape(-1)


def _dense(outputs: Tensors, model: Model, size: _Size) -> Detections:
    layout = model.head.map
    planes = _unpadded(outputs, model, size)
    found = Detections.none(model.labels)
    assert layout is not None
    if model.head.task == "depth":
        values = planes[0] if (layout.scale, layout.offset) == (1, 0) else planes[0] * layout.scale + layout.offset
        depth = 1 / values.clip(1e-6) if layout.is_inverse else values
        return replace(found, depth=cv2.resize(depth, size))
    if layout.meaning is Meaning.CLASSES:
        numbers = planes[0]
    elif layout.channels == 1:
        numbers = planes[0] > (0 if layout.meaning is Meaning.LOGITS else 0.5)
    else:
        numbers = planes.argmax(axis=0)  # before the resize, which is far cheaper and gives coarser edges
    return replace(found, class_map=cv2.resize(numbers.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST))


def _unpadded(outputs: Tensors, model: Model, size: _Size) -> Tensor:
    """The map's planes without the cells of the letterbox's border."""
    layout = model.head.map
    preprocess = model.preprocess
    place = model.preprocess.place(*size)
    assert layout is not None
    across = layout.width / preprocess.width
    down = layout.height / preprocess.height
    left = int(place.left * across)
    top = int(place.top * down)
    width = max(1, round(place.width * across))
    height = max(1, round(place.height * down))
    return read_map(outputs, layout)[:, top : top + height, left : left + width]
