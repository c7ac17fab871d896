"""The verbs that get a model ready for a robot: `models`, `build` and `calibrate`."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tkdnn_ros.cli.arguments import add_cameras, add_model, add_options, add_params_file, given_options
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import Options, declared, parse_options
from tkdnn_ros.system.terminal import print_json, print_table, progress
from tkdnn_ros.tools.calibrate import DEFAULT_GOAL, Goal

if TYPE_CHECKING:
    from tkdnn_ros.frame import Frame
    from tkdnn_ros.tools.calibrate.workflow import CalibrationResult


_CALIBRATE_OPTIONS = {
    *("weights", "labels", "family", "task", "input_size", "model_dir", "threshold", "nms_iou", "classes"),
    *("rotate", "crop", "tiles", "tile_overlap"),
}
_FEW_BOXES = 30


def add_models_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, without=set(declared(Options)) - {"model_dir"})


def run_models(args: argparse.Namespace) -> int:
    """List the zoo: the models that are known by name.

    example: tkdnn models --model-dir /opt/robot/models
    """
    from tkdnn_ros.models.model_file import list_zoo
    from tkdnn_ros.system.files import resolve_path

    model_dir = resolve_path(parse_options(Options, given_options(args)).model_dir)
    entries = list_zoo(model_dir)
    if args.json:
        print_json({"model_dir": model_dir, "models": [asdict(entry) for entry in entries]})
        return 0
    rows = []
    for entry in entries:
        cached = "yes" if entry.cached else "no"
        if entry.needs_weights:
            cached = "needs --weights"
        rows.append((entry.name, entry.description, entry.input_size, entry.classes, entry.license, cached))
    print_table(("name", "network", "input", "classes", "licence", "cached"), rows)
    print(f"Files are kept in {model_dir}.")
    return 0


def add_build_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, optional=True)
    add_params_file(parser, "Build the engine that a node with these parameters asks for.")
    parser.add_argument(
        "--no-engine",
        action="store_true",
        help="Only fetch that node's model, and compile its code for tracks and objects. Needs no GPU.",
    )
    add_options(parser, without=("allow_build",))


def run_build(args: argparse.Namespace) -> int:
    """Build a TensorRT engine ahead of time.

    example: tkdnn build yolox_s --precision fp16 --max-batch 2
    example: tkdnn build --params-file robot.yaml
    """
    from tkdnn_ros.models.model import CROP_TASKS
    from tkdnn_ros.tools.build import build, compile_loops, resolve

    if args.no_engine and not args.params_file:
        raise TkdnnError("--no-engine needs the node's parameter file, to know what to compile. Give --params-file.")
    model, options = resolve(given_options(args), args.params_file, args.node)
    report: dict[str, Any] = {"model": model.name, "engine": None} if args.no_engine else build(model, options)
    if args.params_file:
        compile_loops(args.params_file, args.node, options)
    if args.json:
        print_json(report)
    elif args.no_engine:
        print(f"{model.name} and the compiled code are ready. No engine was built.")
    else:
        for each in (report, *(report[name] for name in CROP_TASKS.values() if name in report)):
            print(f"{'Built' if each['built'] else 'Already built'}: {each['engine']}")
    return 0


def add_detector(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detector",
        metavar="MODEL",
        help="For a reid_model or a classifier: the model whose boxes it gets. --classes and --threshold choose those. "
        "Without it, each image must be one box.",
    )


def add_calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "inputs", metavar="INPUT", type=Path, nargs="+", help="An image, a video, a folder, a list or a bag."
    )
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, required=True, help="The file to write.")
    parser.add_argument(
        "--max-loss",
        metavar="LOSS",
        type=float,
        help="Keep layers in float until the results differ from FP32's by no more than this. A box costs 1 - IoU, "
        "or 1 without a partner. Masks, keypoints, maps and vectors cost 1 - their likeness. "
        f"The default is {DEFAULT_GOAL.aim}, eased up to {DEFAULT_GOAL.max_loss} where "
        f"that keeps {DEFAULT_GOAL.int8_share:.0%}% of the arithmetic in INT8.",
    )
    parser.add_argument("--every", metavar="N", type=int, default=1, help="Take each Nth frame of videos and bags.")
    add_detector(parser)
    add_cameras(parser)
    add_options(parser, without=set(declared(Options)) - _CALIBRATE_OPTIONS)


def run_calibrate(args: argparse.Namespace) -> int:
    """Make the calibration file that int8 needs, from unlabelled frames. Needs no GPU.

    example: tkdnn calibrate yolox_s drive.mp4 night/ -o yolox_s.int8.json
    example: tkdnn calibrate osnet.yaml drive.mp4 --detector yolox_s --classes person -o osnet.int8.json
    """
    from tkdnn_ros.models.load import load_model
    from tkdnn_ros.models.model import ALL_TASKS
    from tkdnn_ros.precision.lower import write_calibration
    from tkdnn_ros.sources import read_frames
    from tkdnn_ros.tools.calibrate.workflow import calibrate
    from tkdnn_ros.tools.samples import cut_boxes

    goal = DEFAULT_GOAL if args.max_loss is None else Goal(args.max_loss, aim=args.max_loss)
    if not 0 < goal.max_loss <= 1:
        raise TkdnnError(f"--max-loss cannot be {args.max_loss}: give a number above 0, up to 1.")
    if args.every < 1:
        raise TkdnnError(f"--every cannot be {args.every}: give a whole number from 1.")
    _check_output(args.output)
    frames: Iterator[Frame] = (
        item.frame for item in read_frames(args.inputs, args.cameras) if item.index % args.every == 0
    )
    given = given_options(args)
    model, options = load_model(given, tasks=ALL_TASKS)
    if args.detector and not model.head.vector:
        raise TkdnnError(f"{model.name} looks at whole frames. Leave --detector out.")
    if model.head.vector and not args.detector:
        print("Each image is taken for one box. For whole frames, give --detector.", file=sys.stderr)
    if args.detector:
        frames = cut_boxes(frames, args.detector, given)
    with progress() as report:
        result = calibrate(model, options, frames, goal, report)

    calibration = result.calibration
    agreement = result.agreement
    passed = agreement.loss <= goal.max_loss
    if passed:
        _check_output(args.output)
        write_calibration(args.output, calibration)
    if args.json:
        verdict = {"model": model.name, "passed": passed, "output": args.output if passed else None}
        details = {"loss_before": result.loss_before, "float_layers": calibration.float_layers}
        print_json({**verdict, **calibration.measured, **details})
    else:
        _print_calibration(result)
    if agreement.expected < _FEW_BOXES and agreement.is_of_boxes:
        print(f"The loss rests on only {agreement.expected} boxes. Give more frames with objects.", file=sys.stderr)
    if passed:
        print(
            f"Wrote {args.output}. Check the engine with `tkdnn verify`, giving it as --calibration.", file=sys.stderr
        )
    else:
        print(
            f"No choice of layers meets --max-loss {goal.max_loss}, so nothing was written. Raise it, or use fp16.",
            file=sys.stderr,
        )
    return 0 if passed else 1


def _print_calibration(result: "CalibrationResult") -> None:
    from tkdnn_ros.tools.agreement import spoken

    agreement = result.agreement
    basis = f"{agreement.expected} boxes" if agreement.is_of_boxes else f"the {agreement.subject}"
    rows = [
        ("frames", f"{result.calibration_frames} for the scales, {result.held_aside_frames} held aside"),
        ("loss", f"{agreement.loss:.3f} on {basis} ({result.loss_before:.3f} with none kept in float)"),
    ]
    if agreement.is_of_boxes:
        rows.append(("recall, precision", f"{agreement.recall:.3f}, {agreement.precision:.3f}"))
        rows.append(("IoU, score drift", f"{agreement.iou:.3f}, {agreement.score_drift:.3f}"))
    if agreement.measure:
        rows.append((spoken(agreement.measure), f"{agreement.likeness:.3f}"))
    float_count = len(result.calibration.float_layers)
    rows.append(("kept in float", f"{float_count} of the {result.layer_count} layers that can be quantised"))
    rows.append(("arithmetic in INT8", f"{result.int8_share:.1%}"))
    print_table((result.calibration.model, "INT8 against FP32"), rows)


def _check_output(path: Path) -> None:
    """Refuses to replace anything but a calibration: `-o *.jpg` must not cost an image."""
    from tkdnn_ros.precision.lower import CALIBRATION_FORMAT

    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        with path.open("rb") as file:
            start = file.read(256)
        if start and CALIBRATION_FORMAT.encode() not in start:
            raise TkdnnError(f"{path} exists and is no calibration file. Give another name to -o, or remove it.")
