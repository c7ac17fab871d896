"""Check each precision and batch size against the FP32 graph on the CPU.

example: tkdnn verify yolox_s --images frames/ --precision fp16,int8 --calibration yolox_s.int8.json
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.cli.arguments import add_cameras, add_options, given_options, listed
from tkdnn_ros.cli.output import print_json, print_table
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import VIEW_OPTIONS, Options, parse_options

if TYPE_CHECKING:
    from tkdnn_ros.tools.verify.checks import VerifyResult

_MAX_FRAMES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="Any model, or an ONNX network with no head.")
    parser.add_argument(
        "--precision", metavar="LIST", default="fp32,fp16,int8", help="The precisions to check (default %(default)s)."
    )
    parser.add_argument("--batch", metavar="LIST", default="1,4", help="The batch sizes (default %(default)s).")
    parser.add_argument(
        "--images",
        metavar="INPUT",
        type=Path,
        action="append",
        default=[],
        help="An image, a video, a folder, a list or a bag; can be repeated. Without it, a few photographs are used.",
    )
    parser.add_argument(
        "--frames", metavar="N", type=int, default=16, help="How many frames to sample from them (default %(default)s)."
    )
    add_cameras(parser)
    parser.add_argument("--random-weights", action="store_true", help="Use seeded weights, for a cfg that has none.")
    parser.add_argument("--junit", metavar="FILE", type=Path, help="Write the matrix here too, as JUnit XML.")
    add_options(parser, without=("precision", "max_batch", *VIEW_OPTIONS))


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.backends.choose import backend_name
    from tkdnn_ros.frame import Frame
    from tkdnn_ros.sources import read_frames
    from tkdnn_ros.system.files import photographs_dir
    from tkdnn_ros.tools.shared.reports import write_junit
    from tkdnn_ros.tools.shared.samples import Reservoir
    from tkdnn_ros.tools.verify.matrix import Request, verify

    precisions = listed(args.precision, "precision", "precision")
    batches = listed(args.batch, "max_batch", "batch")
    if not 1 <= args.frames <= _MAX_FRAMES:
        raise TkdnnError(f"--frames cannot be {args.frames}: give a whole number from 1 to {_MAX_FRAMES}.")
    given = given_options(args)
    given["backend"] = backend_name(parse_options(Options, given))
    sample: Reservoir[Frame] = Reservoir(args.frames)
    for item in read_frames(args.images or [photographs_dir()], args.cameras):
        sample.offer(item.frame)

    request = Request(given, precisions, batches, sample.items, args.random_weights)
    results = verify(args.models, request, lambda step: print(f"Verifying {step}", file=sys.stderr))
    counts = Counter(result.status for result in results)
    if args.json:
        print_json({"passed": not counts["fail"], "cells": [result.to_json() for result in results]})
    else:
        _print_matrix(results)
        print(f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped")
    if args.junit:
        write_junit(args.junit, "tkdnn verify", [result.to_junit() for result in results])
    return 1 if counts["fail"] else 0


def _print_matrix(results: "list[VerifyResult]") -> None:
    from tkdnn_ros.tools.shared.agreement import spoken

    def shown(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    header = ("model", "precision", "batch", "result", "tensor error", "batch error")
    box_header = ("boxes", "recall", "box precision", "IoU", "score drift")
    measures = sorted({result.agreement.measure for result in results if result.agreement} - {""})
    rows = []
    remarks: dict[tuple[str, str, str], list[str]] = {}
    for result in results:
        errors = (shown(result.tensor_error, ".1e"), shown(result.batch_error, ".1e"))
        boxes = result.agreement.to_json() if result.agreement else {}
        specs = {"expected": "d", "recall": ".3f", "precision": ".3f", "iou": ".3f", "score_drift": ".4f"}
        specs |= dict.fromkeys(measures, ".3f")
        figures = (*(shown(boxes.get(name), spec) for name, spec in specs.items()), shown(result.engine_ms, ".3f"))
        rows.append((Path(result.model).name, result.precision, result.batch, result.status, *errors, *figures))
        for remark in filter(None, (result.reason and f"{result.status}: {result.reason}", *result.notes)):
            remarks.setdefault((result.model, result.precision, remark), []).append(str(result.batch))
    runs = sorted(
        {f"{result.identity['runtime']} on {result.identity['device']}" for result in results if result.identity}
    )
    print_table((*header, *box_header, *map(spoken, measures), "engine ms"), rows, ", ".join(runs))
    for (model, precision, remark), sizes in remarks.items():
        print(f"{Path(model).name} {precision} batch {','.join(sizes)}: {remark}")
