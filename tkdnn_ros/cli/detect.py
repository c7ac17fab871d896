"""The verbs that run a model over files and recordings: `detect` and `replay`."""

import argparse
import signal
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from tkdnn_ros.cli.arguments import (
    add_cameras,
    add_model,
    add_options,
    add_params_file,
    add_pipeline_options,
    add_source_options,
    given_parameters,
)
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options.kinds import FORMS, NAMES, is_source
from tkdnn_ros.system.terminal import print_boxes, print_json, print_table, progress


def add_detect_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help=f"An image, a video, a folder, a list or a bag. Or one camera, until Ctrl-C: {FORMS}.",
    )
    add_cameras(parser)
    parser.add_argument("--draw", metavar="DIR", type=Path, help="Save each frame here, with its results drawn on it.")
    add_params_file(parser, "Take the options from a node's parameter file.")
    add_options(parser)
    add_pipeline_options(parser)
    add_source_options(parser)


def run_detect(args: argparse.Namespace) -> int:
    """Detect objects in images, folders, videos and bags, or in what a camera sees.

    example: tkdnn detect yolox_s street.jpg drive.mp4 --draw boxes/
    example: tkdnn detect yolox_s v4l2:///dev/video0 --source-size 1280x720
    """
    from tkdnn_ros.sources import SourceFrame, input_files
    from tkdnn_ros.system.processes import reuse_freed_pages
    from tkdnn_ros.tools.detect import Gallery, detect, detect_camera, headline, remarks, to_json

    reuse_freed_pages()
    is_camera = any(map(is_source, args.inputs))
    if is_camera and len(args.inputs) > 1:
        raise TkdnnError("a camera does not end, so it must be the only input. Put a pipeline in quotes.")
    files = [] if is_camera else input_files(args.inputs)
    gallery = Gallery(args.draw, files) if args.draw else None
    if is_camera:
        frames = detect_camera(args.inputs[0], given_parameters(args), args.node)
    else:
        frames = detect(files, given_parameters(args), args.cameras, args.node, borrows=True)
    with closing(frames):
        for outputs in frames:
            frame = outputs.result.frame
            detections = outputs.result.detections
            if args.json:
                print_json(to_json(outputs))
            else:
                where = frame.origin if frame.is_still else f"{frame.origin} frame {frame.index}"
                print(f"{where}: {headline(detections)}")
                print_boxes(replace(detections, mask=None).to_json(), remarks(detections))
            if is_camera:
                sys.stdout.flush()
            if gallery:
                drawn = SourceFrame.of(frame)
                gallery.save(replace(drawn, camera=frame.camera.name) if is_camera else drawn, detections)
    return 0


def add_replay_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_replay(args: argparse.Namespace) -> int:
    """Run every frame of a bag through a model, and write the node's topics to a new bag.

    example: tkdnn replay yolox_s drive/ -o baseline/ --precision fp32
    """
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
