"""Detect objects in images, folders, videos and bags.

example: tkdnn detect yolox_s street.jpg drive.mp4 --draw boxes/
"""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tkdnn_ros.cli.arguments import (
    add_cameras,
    add_model,
    add_options,
    add_params_file,
    add_pipeline_options,
    given_parameters,
)
from tkdnn_ros.cli.output import print_boxes, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "inputs", metavar="INPUT", type=Path, nargs="+", help="An image, a video, a folder, a list or a bag."
    )
    add_cameras(parser)
    parser.add_argument("--draw", metavar="DIR", type=Path, help="Save each frame here, with its results drawn on it.")
    add_params_file(parser, "Take the options from a node's parameter file.")
    add_options(parser)
    add_pipeline_options(parser)


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.sources import input_files
    from tkdnn_ros.tools.detect import detect, headline, remarks, to_json
    from tkdnn_ros.tools.shared.gallery import Gallery

    files = input_files(args.inputs)
    gallery = Gallery(args.draw, files) if args.draw else None
    with closing(detect(files, given_parameters(args), args.cameras, args.node)) as frames:
        for outputs in frames:
            frame = outputs.result.frame
            detections = outputs.result.detections
            if args.json:
                print_json(to_json(outputs))
            else:
                where = frame.origin if frame.is_still else f"{frame.origin} frame {frame.index}"
                print(f"{where}: {headline(detections)}")
                print_boxes(replace(detections, mask=None).to_json(), remarks(detections))
            if gallery:
                gallery.save(frame.for_user(), detections)
    return 0
