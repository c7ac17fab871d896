"""Measure the engine alone, and the whole pipeline from frames to results.

example: tkdnn bench yolox_s --batch 1,4 --rate 30 --baseline
example: tkdnn bench yolo4 --input-size 320,416,512,608 --precision fp32,fp16 --batch 1,4 --plot yolo4.png
"""

import argparse
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.cli.arguments import add_model, add_options, given_options, listed
from tkdnn_ros.cli.output import print_json, print_table
from tkdnn_ros.errors import TkdnnError

if TYPE_CHECKING:
    from tkdnn_ros.tools.bench.run import BenchReport, BenchRow, EndToEnd, LatencyStats

_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_KEY_COLUMNS = ("input", "precision", "batch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("inputs", metavar="INPUT", type=Path, nargs="*", help="Images, videos or bags; else the package's photographs.")
    add("--precision", metavar="LIST", help="The precisions to measure, such as fp32,fp16.")
    add("--batch", metavar="LIST", default="1", help="The batch sizes (default %(default)s).")
    add("--input-size", metavar="LIST", help="The network's input sizes, such as 416,608x320.")
    add("--frame-size", metavar="WxH", default="1920x1080", help="Pictures are scaled to this (default %(default)s).")
    add("--seconds", type=float, default=2.0, help="How long each figure is measured (default %(default)s).")
    add("--rate", metavar="HZ", type=float, default=0.0, help="Measure at this camera rate too, not only flat out.")
    add("--baseline", action="store_true", help="Measure the usual Python pipeline on the same engine too.")
    add("--random-weights", action="store_true", help="Use seeded weights, for a cfg that has none.")
    add("--plot", metavar="FILE", type=Path, help=f"Draw the throughput too: {', '.join(_PLOT_SUFFIXES)}.")
    add_options(parser, without=("precision", "input_size"))


def run(args: argparse.Namespace) -> int:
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
        _print_report(report)
    if args.plot:
        write_chart(report, args.plot)
    return 0


def _print_report(report: "BenchReport") -> None:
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
        floors = (_shown(row.engine_ms), _shown(row.copy_floor_ms))
        for pace, run in (("flat out", row.flat_out), ("camera rate", row.at_rate)):
            if run:
                lines.append((*_key(row), pace, *floors, *_percentiles(run.latency), *_details(run)))
        if row.baseline:
            _, *own_stages = map(_shown, row.baseline.stages_ms.values())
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
                lines.append((*_key(row), pace, *(_shown(value, 1) for value in readings), _shown(joules)))
    if lines:
        print_table((*_KEY_COLUMNS, "run", "lowest MHz", "mean MHz", "highest C", "W", "J a frame"), lines, "Board")


def _key(row: "BenchRow") -> tuple[str, str, int]:
    return row.input_size, row.precision, row.batch


def _shown(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _percentiles(latency: "LatencyStats") -> list[str]:
    return [_shown(value) for value in (latency.p50_ms, latency.p99_ms, latency.max_ms)]


def _details(run: "EndToEnd") -> list[str]:
    return [*map(_shown, run.stages_ms.values()), f"{run.boxes_per_frame:.0f}", f"{run.cpu_percent:.0f}%"]
