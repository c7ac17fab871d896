"""Measure COCO AP on labelled images.

example: tkdnn eval yolo4tiny val2017/ instances_val2017.json --plot curves.png

The threshold is 0.001 unless you give one, since AP covers the whole precision-recall curve.
"""

import argparse
import math
from pathlib import Path

from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.cli.output import print_json, print_table, progress
from tkdnn_ros.errors import TkdnnError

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
        help="COCO JSON, CVAT XML, a data.yaml, or a folder with a Darknet/YOLO text file for each image.",
    )
    parser.add_argument(
        "--names",
        metavar="FILE",
        type=Path,
        help="The class list of text labels (default: the data set's own, else the model's).",
    )
    parser.add_argument("--plot", metavar="FILE", type=Path, help="Draw the precision-recall curves: PNG, SVG or PDF.")
    add_options(parser)


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.detector import Detector
    from tkdnn_ros.models.load import load_model
    from tkdnn_ros.tools.evaluate.ground_truth import read_ground_truth
    from tkdnn_ros.tools.evaluate.scoring import evaluate

    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TkdnnError(f"{args.plot}: the plot cannot take this format. End its name in .png, .svg or .pdf.")
    model, options = load_model({"threshold": _THRESHOLD, **given_options(args)})
    truth = read_ground_truth(args.images, args.annotations, args.names, model.labels)
    total = len(truth.images)
    with Detector.from_model(model, options) as detector, progress() as report:
        result = evaluate(detector, truth, lambda done: report("Detecting", done, total))

    notes = list(truth.notes)
    if result.unmatched_annotated:
        notes.append(
            f"Labelled, but not among the model's classes, so left out: {', '.join(result.unmatched_annotated)}"
        )
    if result.unmatched_model:
        notes.append(f"The model's classes that the annotations do not have: {', '.join(result.unmatched_model)}")
    title = "{model}, {precision}, {runtime}".format(**detector.identity) + f", {total} images"
    if args.json:
        classes = [{"name": c.name, "boxes": c.boxes, "AP": c.ap, "AP50": c.ap50} for c in result.classes]
        unmatched = {"annotations": result.unmatched_annotated, "model": result.unmatched_model}
        conditions = {"images": total, "threshold": options.threshold, "identity": detector.identity}
        print_json({**result.summary, **conditions, "classes": classes, "unmatched": unmatched, "notes": notes})
    else:
        rows = [(c.name, c.boxes, f"{c.ap:.3f}", f"{c.ap50:.3f}") for c in result.classes]
        print_table(("class", "boxes", "AP", "AP50"), rows)
        summary = ["-" if math.isnan(value) else f"{value:.4f}" for value in result.summary.values()]
        print_table(list(result.summary), [summary], title)
        for note in notes:
            print(note)
    if args.plot:
        from tkdnn_ros.tools.evaluate.plot import write_plot

        write_plot(args.plot, title, result.classes)
    return 0
