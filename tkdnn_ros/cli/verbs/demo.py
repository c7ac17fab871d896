"""Run the real node on two cameras, and show what a subscriber gets.

It stays on loopback, in a ROS domain of its own. The default is detr_r50 on three photographs.

example: tkdnn demo
example: tkdnn demo yolo4tiny drive.mp4 --frames 100
"""

import argparse
import signal
import sys
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.cli.arguments import add_cameras, add_model, add_options, given_options
from tkdnn_ros.cli.output import print_boxes, print_json
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import Options, declared
from tkdnn_ros.system.resources import photographs_dir

if TYPE_CHECKING:
    from tkdnn_ros.playback.demo.run import Received

_MODEL = "detr_r50"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, optional=True)
    add = parser.add_argument
    add("inputs", metavar="INPUT", type=Path, nargs="*", help="An image, a video, a folder, a list or a bag.")
    add_cameras(parser)
    add("--frames", metavar="N", type=int, help="Stop after this many frames.")
    add("--draw", metavar="DIR", type=Path, default="demo-output", help="For the pictures (default demo-output).")
    add_options(parser)


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.playback.demo.run import run_demo
    from tkdnn_ros.sources import read_frames
    from tkdnn_ros.tools.shared.gallery import Gallery

    if args.frames is not None and args.frames < 1:
        raise TkdnnError(f"--frames cannot be {args.frames}: give 1 or more.")
    given = {"model": _MODEL} | given_options(args)
    options = {name: declared(Options)[name].parse(value) for name, value in given.items()}
    inputs = [path.expanduser() for path in args.inputs] or [photographs_dir()]
    frames = islice(read_frames(inputs, args.cameras), args.frames)
    first = next(frames)  # a bad input is refused before any download or build
    gallery = Gallery(args.draw, inputs)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # or the detector would run on
    saved = 0
    with closing(run_demo(chain([first], frames), options)) as results:
        for received in results:
            _show(received, gallery.save(received.item, received.detections), args.json)
            sys.stdout.flush()
            saved += 1
    if not args.json:
        print(f"Saved {saved} annotated picture{'s' * (saved != 1)} in {args.draw}.")
    return 0


def _show(received: "Received", picture: Path, as_json: bool) -> None:
    item, timing, boxes = received.item, received.timing, received.detections.to_json()
    if as_json:
        for box in boxes:
            del box["class_id"]  # the message holds only the name
        origin = {"camera": received.camera, "source": item.source, "frame": item.index}
        print_json({**origin, "detections": boxes, "timing": timing, "picture": picture})
        return
    print(
        f"{received.camera}  {picture.name}: {len(boxes)} found in {timing['total_ms']:.1f} ms "
        f"(queue {timing['queue_ms']:.1f}, inference {timing['inference_ms']:.1f}, batch of {timing['batch_size']:.0f})"
    )
    print_boxes(boxes)
