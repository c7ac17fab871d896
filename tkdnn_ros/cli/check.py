"""The verbs that hold results to a reference, and pass or fail: `verify` and `compare`."""

import argparse
import sys
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.cli.arguments import add_cameras, add_options, given_options, listed
from tkdnn_ros.cli.models import add_detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import VIEW_OPTIONS, Options, parse_options
from tkdnn_ros.options.kinds import NAMES
from tkdnn_ros.system.terminal import print_json, print_table, progress
from tkdnn_ros.tools.compare.tolerances import Tolerances

if TYPE_CHECKING:
    from tkdnn_ros.tools.verify.checks import VerifyResult

_MAX_FRAMES = 256


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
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
    add_detector(parser)
    add_cameras(parser)
    parser.add_argument("--random-weights", action="store_true", help="Use seeded weights, for a cfg that has none.")
    parser.add_argument("--junit", metavar="FILE", type=Path, help="Write the matrix here too, as JUnit XML.")
    add_options(parser, without=("precision", "max_batch", *VIEW_OPTIONS))


def run_verify(args: argparse.Namespace) -> int:
    """Check each precision and batch size against the FP32 graph on the CPU.

    example: tkdnn verify yolox_s --images frames/ --precision fp16,int8 --calibration yolox_s.int8.json
    """
    from tkdnn_ros.backends.choose import backend_name
    from tkdnn_ros.frame import Frame
    from tkdnn_ros.sources import read_frames
    from tkdnn_ros.system.files import photographs_dir
    from tkdnn_ros.tools.reports import write_junit
    from tkdnn_ros.tools.samples import Reservoir, cut_boxes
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
    if args.detector:
        boxes = cut_boxes(sample.items, args.detector, given)
        sample = Reservoir(args.frames)
        for box in boxes:
            sample.offer(box)
        if not sample.items:
            raise TkdnnError(f"{args.detector} finds no boxes. Give --images that show some, or a lower --threshold.")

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
    from tkdnn_ros.tools.agreement import spoken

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


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="BAG_A", type=Path, help="The reference: from `tkdnn replay`, or recorded from the node.")
    add("candidate", metavar="BAG_B", type=Path, help="The candidate, likewise.")
    add("--junit", metavar="FILE", type=Path, help="Write the checks as JUnit XML.")
    add("--html", metavar="FILE", type=Path, help="Write a report with a timeline and the worst frames.")
    add("--images", metavar="BAG", type=Path, help="The recording, for the images in the report.")
    add("--threshold", metavar="SCORE", type=float, help="The detector's threshold, for a bag that does not record it.")
    add("--classes", metavar="NAMES", type=NAMES.parse, default=(), help="Compare only these, and no obstacles.")
    add("--reference-node", metavar="NAME", help="Which detector, where BAG_A holds several.")
    add("--candidate-node", metavar="NAME", help="Which detector, where BAG_B holds several.")
    add("--allow-partial", action="store_true", help="Take a bag that is damaged, or made from a damaged recording.")
    group = parser.add_argument_group("tolerances, for each camera or topic")
    for each in fields(Tolerances):
        text = each.metadata["help"] + ("" if each.default is None else f" (default {each.default:g})")
        group.add_argument("--" + each.name.replace("_", "-"), metavar="X", type=float, default=each.default, help=text)


def run_compare(args: argparse.Namespace) -> int:
    """Compare the results in two bags, from boxes and masks to objects and obstacles, and exit 1 on a regression.

    example: tkdnn compare baseline/ candidate/ --html report.html --images drive/
    """
    from tkdnn_ros.tools.compare.comparison import compare
    from tkdnn_ros.tools.compare.report import write_report
    from tkdnn_ros.tools.compare.tables import headline, tables, to_json
    from tkdnn_ros.tools.compare.verdict import checks, failures
    from tkdnn_ros.tools.reports import write_junit

    _check_paths(args)
    tolerances = Tolerances(**{each.name: getattr(args, each.name) for each in fields(Tolerances)})
    with progress() as report:
        result = compare(
            args.reference,
            args.candidate,
            tolerances,
            classes=args.classes,
            threshold=args.threshold,
            reference_node=args.reference_node,
            candidate_node=args.candidate_node,
            progress=report,
            allow_partial=args.allow_partial,
        )
    if args.junit:
        write_junit(args.junit, "tkdnn compare", checks(result))
    if args.html:
        write_report(args.html, result, args.images)
    failed = failures(result)
    if args.json:
        print_json(to_json(result))
    else:
        for table in tables(result):
            print_table(*table)
        verdict = "REGRESSION" if failed else "PASSED"
        print(*result.notes, *failed, f"{verdict}: {headline(result)}", sep="\n")
    return 1 if failed else 0


def _check_paths(args: argparse.Namespace) -> None:
    from tkdnn_ros.bags.storage import METADATA, is_storage

    for path in filter(None, (args.junit, args.html)):
        if path.is_dir() or is_storage(path) or path.name == METADATA:
            raise TkdnnError(f"{path} is a folder or a bag's file, which a report must not replace. Name another file.")
    if args.images and not args.html:
        raise TkdnnError("--images gives the images for the report. Add --html FILE.")
    if args.images and not args.images.exists():
        raise TkdnnError(f"{args.images}: no such bag. Check the path.")
