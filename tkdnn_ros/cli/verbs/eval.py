"""Measure accuracy on labelled images: COCO AP, the mean IoU of a class map, or depth errors.

example: tkdnn eval yolox_s val2017/ instances_val2017.json --plot curves.png

The threshold is 0.001 unless you give one, since AP covers the whole precision-recall curve.
Precision and recall are those at the node's threshold: the one you give, else the model file's, else 0.3.
For oriented boxes, max_detections is 1000 unless you give it.
"""

import argparse
import math
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.cli.output import print_json, print_table, progress
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import MAX_DETECTIONS

if TYPE_CHECKING:
    from tkdnn_ros.tools.evaluate.scoring import Counts, OperatingPoint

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


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.detector import Detector
    from tkdnn_ros.models.load import load_model
    from tkdnn_ros.tools.evaluate.ground_truth import read_ground_truth
    from tkdnn_ros.tools.evaluate.scoring import evaluate, write_plot

    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TkdnnError(f"{args.plot}: the plot cannot take this format. End its name in .png, .svg or .pdf.")
    if not 0 < args.depth_unit < math.inf:
        raise TkdnnError(f"--depth-unit cannot be {args.depth_unit}. Give the metres of one step, such as 0.001.")
    given = given_options(args)
    model, options = load_model({"threshold": _THRESHOLD, **given})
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
        rows = [(each.name, each.count, *_shown(each.figures, 3)) for each in result.classes]
        if rows:
            print_table(("class", result.counted, *result.classes[0].figures), rows)
        for figures, heading in zip(result.summaries, (title, ""), strict=False):
            print_table(list(figures), [_shown(figures, 4)], heading)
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
        (name, *astuple(counts), *_shown({"precision": counts.precision, "recall": counts.recall}, 3))
        for name, counts in (*point.by_class.items(), ("all classes", point.total))
    ]
    header = ("right", "missed", "false")
    print_table(("class", *header, "precision", "recall"), rows, f"At threshold {point.threshold:g}")
    if point.most_missed:
        print_table(("image", *header), [(path, *astuple(counts)) for path, counts in point.most_missed], "Most misses")


def _shown(figures: dict[str, float], digits: int) -> list[str]:
    return ["-" if math.isnan(value) else f"{value:.{digits}f}" for value in figures.values()]
