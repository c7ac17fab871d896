"""Measure accuracy on labelled images: COCO AP, or the mean IoU of a class map.

example: tkdnn eval yolo4tiny val2017/ instances_val2017.json --plot curves.png

The threshold is 0.001 unless you give one, since AP covers the whole precision-recall curve.
For oriented boxes, max_detections is 1000 unless you give it.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.cli.output import print_json, print_table, progress
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import MAX_DETECTIONS

_THRESHOLD = 0.001


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "images", metavar="IMAGES", type=Path, help="A folder of images, or a text file that lists them."
    )
    parser.add_argument(
        "annotations",
        metavar="ANNOTATIONS",
        type=Path,
        help="COCO JSON, CVAT XML, a data.yaml, or a folder of YOLO labels, DOTA labels or class maps.",
    )
    parser.add_argument(
        "--names",
        metavar="FILE",
        type=Path,
        help="The class list of a folder of labels (default: the data set's own, else the model's).",
    )
    parser.add_argument("--plot", metavar="FILE", type=Path, help="Draw the precision-recall curves: PNG, SVG or PDF.")
    add_options(parser)


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.detector import Detector
    from tkdnn_ros.models.load import load_model
    from tkdnn_ros.tools.evaluate.ground_truth import read_ground_truth
    from tkdnn_ros.tools.evaluate.scoring import evaluate, write_plot

    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TkdnnError(f"{args.plot}: the plot cannot take this format. End its name in .png, .svg or .pdf.")
    given = given_options(args)
    model, options = load_model({"threshold": _THRESHOLD, **given})
    if model.head.task == "obb" and "max_detections" not in given:
        options = replace(options, max_detections=MAX_DETECTIONS)
    truth = read_ground_truth(args.images, args.annotations, args.names, model)
    if args.plot and model.head.is_dense:
        raise TkdnnError(f"--plot: {model.name} is a semantic model, with no precision-recall curve. Leave it out.")
    total = len(truth.images)
    with Detector.from_model(model, options) as detector, progress() as report:
        result = evaluate(detector, truth, lambda done: report("Detecting", done, total))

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
        summary = {name: value for figures in result.summaries for name, value in figures.items()}
        conditions = {
            "task": model.head.task,
            "images": total,
            "threshold": options.threshold,
            "identity": detector.identity,
        }
        print_json({**summary, **conditions, "classes": classes, "unmatched": unmatched, "notes": notes})
    else:
        rows = [(each.name, each.count, *_shown(each.figures, 3)) for each in result.classes]
        print_table(("class", result.counted, *result.classes[0].figures), rows)
        for figures, heading in zip(result.summaries, (title, ""), strict=False):
            print_table(list(figures), [_shown(figures, 4)], heading)
        for note in notes:
            print(note)
    if args.plot:
        write_plot(args.plot, title, result.classes)
    return 0


def _shown(figures: dict[str, float], digits: int) -> list[str]:
    return ["-" if math.isnan(value) else f"{value:.{digits}f}" for value in figures.values()]
