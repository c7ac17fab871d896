"""The verbs that measure a model: `bench` for its speed, and `eval` for its accuracy."""

import argparse
import math
import re
import sys
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tkdnn_ros.cli.arguments import add_model, add_options, given_options, listed
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.system.terminal import print_json, print_table, progress

if TYPE_CHECKING:
    from tkdnn_ros.tools.bench.run import BenchReport, BenchRow, EndToEnd, LatencyStats
    from tkdnn_ros.tools.evaluate.scoring import Counts, OperatingPoint

_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_KEY_COLUMNS = ("input", "precision", "batch")

_EVAL_THRESHOLD = 0.001


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("inputs", metavar="INPUT", type=Path, nargs="*", help="Images, videos or bags; else the package's photographs.")
    add("--precision", metavar="LIST", help="The precisions to measure, such as fp32,fp16.")
    add("--batch", metavar="LIST", default="1", help="The batch sizes (default %(default)s).")
    add("--input-size", metavar="LIST", help="The network's input sizes, such as 416,608x320.")
    add("--frame-size", metavar="WxH", default="1920x1080", help="Images are scaled to this (default %(default)s).")
    add("--seconds", type=float, default=2.0, help="How long each figure is measured (default %(default)s).")
    add("--rate", metavar="HZ", type=float, default=0.0, help="Measure at this camera rate too, not only flat out.")
    add("--baseline", action="store_true", help="Measure the usual Python pipeline on the same engine too.")
    add("--random-weights", action="store_true", help="Use seeded weights, for a cfg that has none.")
    add("--plot", metavar="FILE", type=Path, help=f"Draw the throughput too: {', '.join(_PLOT_SUFFIXES)}.")
    add_options(parser, without=("precision", "input_size"))


def run_bench(args: argparse.Namespace) -> int:
    """Measure the engine alone, and the whole pipeline from frames to results.

    example: tkdnn bench yolox_s --batch 1,4 --rate 30 --baseline
    example: tkdnn bench yolo4 --input-size 320,416,512,608 --precision fp32,fp16 --batch 1,4 --plot yolo4.png
    """
    from tkdnn_ros.frame import check_size
    from tkdnn_ros.tools.bench.run import Plan, bench, write_chart

    if not 0 < args.seconds <= 3600:
        raise TkdnnError(f"--seconds cannot be {args.seconds:g}: give more than 0, and 3600 at most.")
    if not 0 <= args.rate <= 10_000:
        raise TkdnnError(f"--rate cannot be {args.rate:g}: give 0 to 10000 frames a second.")
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise TkdnnError(f"--plot cannot be {args.plot}: end it in {' or '.join(_PLOT_SUFFIXES)}.")
    if not (size := re.fullmatch(r"(\d+)[xX](\d+)", args.frame_size)):
        raise TkdnnError(f"--frame-size cannot be {args.frame_size!r}: give WxH, such as 1280x720.")
    frame_size = int(size[1]), int(size[2])
    check_size(*frame_size)
    plan = Plan(
        inputs=args.inputs,
        precisions=listed(args.precision, "precision", "precision") if args.precision else (),
        input_sizes=listed(args.input_size, "input_size", "input-size") if args.input_size else (),
        batch_sizes=listed(args.batch, "max_batch", "batch"),
        frame_size=frame_size,
        seconds=args.seconds,
        rate_hz=args.rate,
        baseline=args.baseline,
        random_weights=args.random_weights,
    )
    report = bench(given_options(args), plan, lambda step: print(f"Measuring {step}", file=sys.stderr))
    if args.json:
        print_json(asdict(report))
    else:
        _print_bench_report(report)
    if args.plot:
        write_chart(report, args.plot)
    return 0


def _print_bench_report(report: "BenchReport") -> None:
    for name, value in report.conditions.items():
        print(f"{name.replace('_', ' '):<20}{value}")
    print()
    _print_latency(report.rows)
    _print_throughput(report.rows)
    _print_board(report.rows)
    for warning in report.warnings:
        print(f"Warning: {warning}")


def _print_latency(rows: "list[BenchRow]") -> None:
    lines = []
    for row in rows:
        floors = (_figure(row.engine_ms), _figure(row.copy_floor_ms))
        for pace, run in (("flat out", row.flat_out), ("camera rate", row.at_rate)):
            if run:
                lines.append((*_key(row), pace, *floors, *_percentiles(run.latency), *_details(run)))
        if row.baseline:
            _, *own_stages = map(_figure, row.baseline.stages_ms.values())
            usual = (*_percentiles(row.baseline.latency), "", *own_stages, f"{row.baseline.boxes_per_frame:.0f}", "")
            lines.append((*_key(row), "usual Python", *floors, *usual))
    stages = ("upload", "pre", "inference", "post")
    header = (*_KEY_COLUMNS, "run", "engine", "copy floor", "p50", "p99", "max", *stages, "boxes", "CPU")
    print_table(header, lines, "Latency of a batch, from host memory to results (ms)")


def _print_throughput(rows: "list[BenchRow]") -> None:
    lines = []
    for row in rows:
        fps = row.sustained.fps
        baseline = (f"{row.baseline.fps:.0f}", f"{fps / row.baseline.fps:.1f}x") if row.baseline else ()
        lines.append((*_key(row), f"{row.engine_fps:.0f}", f"{fps:.0f}", f"{fps / row.engine_fps:.0%}", *baseline))
    baseline_columns = ("usual Python", "speed-up") if rows[0].baseline else ()
    header = (*_KEY_COLUMNS, "engine alone", "end to end", "of engine", *baseline_columns)
    print_table(header, lines, "Throughput (frames a second)")


def _print_board(rows: "list[BenchRow]") -> None:
    lines = []
    for row in rows:
        for pace, state, joules in (
            ("sustained", row.sustained.board, row.sustained.joules_per_frame),
            ("camera rate", row.at_rate.board if row.at_rate else None, None),
        ):
            if state:
                readings = (state.lowest_gpu_mhz, state.mean_gpu_mhz, state.highest_temperature_c, state.mean_power_w)
                lines.append((*_key(row), pace, *(_figure(value, 1) for value in readings), _figure(joules)))
    if lines:
        print_table((*_KEY_COLUMNS, "run", "lowest MHz", "mean MHz", "highest C", "W", "J a frame"), lines, "Board")


def _key(row: "BenchRow") -> tuple[str, str, int]:
    return row.input_size, row.precision, row.batch


def _figure(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _percentiles(latency: "LatencyStats") -> list[str]:
    return [_figure(value) for value in (latency.p50_ms, latency.p99_ms, latency.max_ms)]


def _details(run: "EndToEnd") -> list[str]:
    return [*map(_figure, run.stages_ms.values()), f"{run.boxes_per_frame:.0f}", f"{run.cpu_percent:.0f}%"]


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "images", metavar="IMAGES", type=Path, help="A folder of images, or a text file that lists them."
    )
    parser.add_argument(
        "annotations",
        metavar="ANNOTATIONS",
        type=Path,
        help="COCO JSON, CVAT XML, a data.yaml, or a folder of YOLO labels, DOTA labels, class maps or depth maps.",
    )
    parser.add_argument(
        "--names",
        metavar="FILE",
        type=Path,
        help="The class list of a folder of labels (default: the data set's own, else the model's).",
    )
    parser.add_argument("--plot", metavar="FILE", type=Path, help="Draw the precision-recall curves: PNG, SVG or PDF.")
    parser.add_argument(
        "--depth-unit",
        metavar="METRES",
        type=float,
        default=0.001,
        help="One step of a depth map's PNG (default: 0.001; KITTI's is 0.00390625).",
    )
    add_options(parser)


def run_eval(args: argparse.Namespace) -> int:
    """Measure accuracy on labelled images: COCO AP, the mean IoU of a class map, or depth errors.

    example: tkdnn eval yolox_s val2017/ instances_val2017.json --plot curves.png

    The threshold is 0.001 unless you give one, since AP covers the whole precision-recall curve.
    Precision and recall are those at the node's threshold: the one you give, else the model file's, else 0.3.
    For oriented boxes, max_detections is 1000 unless you give it.
    """
    from tkdnn_ros.detector import Detector
    from tkdnn_ros.models.load import load_model
    from tkdnn_ros.tools.evaluate.ground_truth import read_ground_truth
    from tkdnn_ros.tools.evaluate.scoring import evaluate, write_plot

    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TkdnnError(f"{args.plot}: the plot cannot take this format. End its name in .png, .svg or .pdf.")
    if not 0 < args.depth_unit < math.inf:
        raise TkdnnError(f"--depth-unit cannot be {args.depth_unit}. Give the metres of one step, such as 0.001.")
    given = given_options(args)
    model, options = load_model({"threshold": _EVAL_THRESHOLD, **given})
    if model.head.task == "obb" and "max_detections" not in given:
        options = replace(options, max_detections=MAX_DETECTIONS)
    truth = read_ground_truth(args.images, args.annotations, args.names, model)
    if args.plot and model.head.is_dense:
        raise TkdnnError(
            f"--plot: {model.name} is a {model.head.task} model, with no precision-recall curve. Leave it out."
        )
    total = len(truth.images)
    with Detector.from_model(model, options) as detector, progress() as report:
        threshold = options.threshold if "threshold" in given else None
        result = evaluate(detector, truth, lambda done: report("Detecting", done, total), threshold, args.depth_unit)

    notes = [*truth.notes, *result.notes]
    if result.unmatched_annotated:
        notes.append(
            f"Labelled, but not among the model's classes, so left out: {', '.join(result.unmatched_annotated)}"
        )
    if result.unmatched_model:
        notes.append(f"The model's classes that the annotations do not have: {', '.join(result.unmatched_model)}")
    title = "{model}, {precision}, {runtime}".format(**detector.identity) + f", {total} images"
    if args.json:
        classes = [{"name": each.name, result.counted: each.count, **each.figures} for each in result.classes]
        unmatched = {"annotations": result.unmatched_annotated, "model": result.unmatched_model}
        summary: dict[str, Any] = {name: value for figures in result.summaries for name, value in figures.items()}
        conditions = {
            "task": model.head.task,
            "images": total,
            "threshold": options.threshold,
            "identity": {**detector.identity, "model_digest": model.network.digest},
        }
        if result.operating_point:
            summary["operating_point"] = _point_json(result.operating_point)
        print_json({**summary, **conditions, "classes": classes, "unmatched": unmatched, "notes": notes})
    else:
        rows = [(each.name, each.count, *_figures(each.figures, 3)) for each in result.classes]
        if rows:
            print_table(("class", result.counted, *result.classes[0].figures), rows)
        for figures, heading in zip(result.summaries, (title, ""), strict=False):
            print_table(list(figures), [_figures(figures, 4)], heading)
        if result.operating_point:
            _print_point(result.operating_point)
        for note in notes:
            print(note)
    if args.plot:
        write_plot(args.plot, title, result.classes)
    return 0


def _point_json(point: "OperatingPoint") -> dict[str, Any]:
    def figures(counts: "Counts") -> dict[str, float]:
        return {"precision": counts.precision, "recall": counts.recall, **asdict(counts)}

    return {
        "threshold": point.threshold,
        **figures(point.total),
        "classes": [{"name": name, **figures(counts)} for name, counts in point.by_class.items()],
        "most_missed": [{"image": str(path), **asdict(counts)} for path, counts in point.most_missed],
    }


def _print_point(point: "OperatingPoint") -> None:
    rows = [
        (name, *astuple(counts), *_figures({"precision": counts.precision, "recall": counts.recall}, 3))
        for name, counts in (*point.by_class.items(), ("all classes", point.total))
    ]
    header = ("right", "missed", "false")
    print_table(("class", *header, "precision", "recall"), rows, f"At threshold {point.threshold:g}")
    if point.most_missed:
        print_table(("image", *header), [(path, *astuple(counts)) for path, counts in point.most_missed], "Most misses")


def _figures(figures: dict[str, float], digits: int) -> list[str]:
    return ["-" if math.isnan(value) else f"{value:.{digits}f}" for value in figures.values()]
