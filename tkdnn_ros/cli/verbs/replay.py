"""Run every frame of a bag through a model, and write the node's topics to a new bag.

example: tkdnn replay yolox_s drive/ -o baseline/ --precision fp32
"""

import argparse
import signal
from dataclasses import asdict
from pathlib import Path

from tkdnn_ros.cli.arguments import (
    add_cameras,
    add_model,
    add_options,
    add_params_file,
    add_pipeline_options,
    given_parameters,
)
from tkdnn_ros.cli.output import print_json, print_table, progress
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options.kinds import NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("bag", metavar="BAG", type=Path, help="A ROS 2 bag's folder, or a .mcap, .db3 or ROS 1 .bag file.")
    add("-o", "--output", metavar="OUT_BAG", type=Path, required=True, help="A new folder, or a new .mcap file.")
    add_cameras(parser)
    add("--camera-names", metavar="NAMES", type=NAMES.parse, default=(), help="A name for each camera's results.")
    add("--start", metavar="SECONDS", type=float, default=0.0, help="Begin this far into the bag.")
    add("--duration", metavar="SECONDS", type=float, help="Stop after this much of the bag.")
    add("--with-images", action="store_true", help="Copy the frames into the output too.")
    add("--video", metavar="FILE", type=Path, help="Also draw the boxes into this .mp4 or .avi file.")
    add("--overwrite", action="store_true", help="Replace earlier outputs, once the run has succeeded.")
    add_params_file(parser, "Take the options from a node's parameter file.")
    add("--as-node", action="store_true", help="Also take that file's cameras and their names, and the node's name.")
    add_options(parser)
    add_pipeline_options(parser)


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.bags.reader import Window
    from tkdnn_ros.system.processes import reuse_freed_pages
    from tkdnn_ros.tools.replay import Job, replay

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job leaves no scratch files
    reuse_freed_pages()
    window = Window(args.start, args.duration)
    if args.as_node and not args.params_file:
        raise TkdnnError("--as-node needs the node's parameter file. Give --params-file.")
    outputs = (args.with_images, args.video, args.overwrite)
    job = Job(args.bag, args.output, args.cameras, args.camera_names, window, *outputs, args.node, args.as_node)
    parameters = given_parameters(args)
    with progress() as report:
        summary = replay(job, parameters, report)
    if args.json:
        print_json(asdict(summary))
        return 0
    rows = [(name, each.topic, each.frames, each.boxes, each.skipped) for name, each in summary.cameras.items()]
    print_table(("camera", "topic", "frames", "boxes", "bad frames"), rows)
    ran = "{model} at {precision} on {device}".format_map(summary.identity)
    print(f"Wrote {summary.output}: {summary.frames} frames in {summary.seconds:.1f} s ({summary.fps:.0f} fps), {ran}.")
    if summary.damage:
        print("It is PARTIAL, since the recording is damaged. `tkdnn compare` takes it only with --allow-partial.")
    return 0
