"""The verbs for a first look, with no robot: `demo` and `drive`."""

import argparse
import math
import signal
import sys
import time
from collections.abc import Generator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tkdnn_ros.cli.arguments import add_cameras, add_model, add_options, given_options
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import NodeOptions, Options, declared
from tkdnn_ros.options.kinds import is_source
from tkdnn_ros.system.files import photographs_dir
from tkdnn_ros.system.processes import interruptible
from tkdnn_ros.system.terminal import print_boxes, print_json, print_table

if TYPE_CHECKING:
    from tkdnn_ros.playback.demo import DriveLog, Received

_MODEL = "detr_r50"
_CAMERA_S = 10


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, optional=True)
    add = parser.add_argument
    add(
        "inputs",
        metavar="INPUT",
        nargs="*",
        help="An image, a video, a folder, a list, a bag, or a camera such as /dev/video0.",
    )
    add_cameras(parser)
    add(
        "--frames",
        metavar="N",
        type=int,
        help=f"Stop after this many frames. Without it, a camera runs for {_CAMERA_S} s.",
    )
    add("--draw", metavar="DIR", type=Path, default="demo-output", help="For the images (default demo-output).")
    add("--objects", action="store_true", help="Show objects and obstacles on a generated drive, with a planner.")
    add_options(parser)


def run_demo(args: argparse.Namespace) -> int:
    """Run the real node, and show what a subscriber gets.

    It stays on loopback, in a ROS domain of its own. The default is detr_r50 on three photographs.
    With --objects a generated robot drives instead, which needs no download. That shows ids and metres, and how
    the example planner stops for an obstacle that the model has no class for, and for a camera that dies.

    example: tkdnn demo
    example: tkdnn demo --objects
    example: tkdnn demo yolox_s drive.mp4 --frames 100
    example: tkdnn demo yolox_s /dev/video0
    """
    options = {name: declared(Options)[name].parse(value) for name, value in given_options(args).items()}
    with interruptible(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # or the detector would run on
        show = _show_objects if args.objects else _show_boxes
        show(args, options)
    return 0


def _show_objects(args: argparse.Namespace, options: dict[str, Any]) -> None:
    from tkdnn_ros.playback.demo import run_drive
    from tkdnn_ros.system.files import Staging
    from tkdnn_ros.tools.replay_video import refuse_all_but_our_video

    if "model" in options or args.inputs or args.cameras or args.frames is not None:
        raise TkdnnError(
            "--objects has its own model and cameras, so give no MODEL, INPUT, --cameras or --frames. "
            "For a bag of yours, use `tkdnn replay` with --locate and --video."
        )
    video = args.draw / "objects.mp4"
    with Staging() as staging:
        scratch = staging.add(video, refuse_all_but_our_video)
        # An engine for a model that is thrown away would take longer to build than the drive takes to play.
        drive = run_drive({"backend": "cpu"} | options)
        drive.write_video(scratch)
    if args.json:
        for scene in drive.scenes:
            print_json({"stamp_ns": scene.stamp_ns, "frame_id": scene.frame_id, "objects": scene.objects.to_json()})
        return
    _print_objects(drive)
    _print_decisions(drive)
    print(f"Saved both cameras, the planner's decision and the view from above in {video}.")


def _print_objects(drive: "DriveLog") -> None:
    from tkdnn_ros.tools.drive import START_NS

    rows = []
    last_of_each_second = {(scene.stamp_ns - START_NS) // 10**9: scene for scene in drive.scenes}
    for scene in last_of_each_second.values():
        errors = drive.world.distances_from_truth(scene.objects.position, scene.stamp_ns)
        for each, error in zip(scene.objects.to_json(), errors, strict=True):
            figures = *each["position"][:2], math.hypot(*each["velocity"][:2]), error
            shown = [f"{figure:5.2f}" for figure in figures]
            rows.append((_seconds(scene.stamp_ns), each["id"], each["class_name"], *shown))
    print("A robot with two depth cameras drives past two people, and a cart crosses its way.")
    print("The world is generated, and its toy model has no class for the cart. The node is the real one.")
    print_table(("time, s", "id", "class", "x, m", "y, m", "speed, m/s", "off the truth by, m"), rows)


def _print_decisions(drive: "DriveLog") -> None:
    from tkdnn_ros.playback.demo import DEATH_NS, DYING_CAMERA

    events = [(DEATH_NS, f"the {DYING_CAMERA} camera", "dies")]
    events.append((drive.scenes[-1].stamp_ns, "the detector", "publishes its last objects and obstacles"))
    for each in drive.decisions:
        events.append((each.stamp_ns, "the planner", f"says stop: {each.reason}" if each.stop else "says go"))
    print("The robot obeys examples/planner.py, which hears only the detector's obstacles and /tf.")
    print_table(("time, s", "who", "what"), [(_seconds(stamp_ns), *words) for stamp_ns, *words in sorted(events)])


def _seconds(stamp_ns: int) -> str:
    from tkdnn_ros.tools.drive import START_NS

    return f"{(stamp_ns - START_NS) / 1e9:.1f}"


def _show_boxes(args: argparse.Namespace, options: dict[str, Any]) -> None:
    if args.frames is not None and args.frames < 1:
        raise TkdnnError(f"--frames cannot be {args.frames}: give 1 or more.")
    run = _run_camera if any(map(is_source, args.inputs)) else _run_files
    saved = 0
    with closing(run(args, {"model": _MODEL} | options)) as results:
        for received, image in results:
            _print_frame(received, image, args.json)
            sys.stdout.flush()
            saved += 1
    if not args.json:
        print(f"Saved {saved} annotated image{'s' * (saved != 1)} in {args.draw}.")


def _run_files(args: argparse.Namespace, options: dict[str, Any]) -> "Generator[tuple[Received, Path], None, None]":
    from tkdnn_ros.playback.demo import run_demo
    from tkdnn_ros.sources import read_frames
    from tkdnn_ros.tools.detect import Gallery

    inputs = [Path(each).expanduser() for each in args.inputs] or sorted(photographs_dir().glob("*.jpg"))
    frames = islice(read_frames(inputs, args.cameras), args.frames)
    first = next(frames)  # a bad input is refused before any download or build
    gallery = Gallery(args.draw, inputs)
    with closing(run_demo(chain([first], frames), options)) as results:
        for received in results:
            yield received, gallery.save(received.item, received.detections)


def _run_camera(args: argparse.Namespace, options: dict[str, Any]) -> "Generator[tuple[Received, Path], None, None]":
    from tkdnn_ros.detections import Detections
    from tkdnn_ros.playback.demo import run_camera
    from tkdnn_ros.tools.detect import Gallery

    if len(args.inputs) > 1 or args.cameras:
        raise TkdnnError("the demo opens one camera at a time. Give no other INPUT, and no --cameras.")
    source = declared(NodeOptions)["source"].parse(args.inputs[0])
    gallery = Gallery(args.draw)
    deadline = None
    with closing(run_camera(source, options)) as results:
        for received in islice(results, args.frames):
            yield received, gallery.save(received.item, Detections.none(()))  # the node has drawn the boxes
            deadline = deadline or time.monotonic() + _CAMERA_S
            if args.frames is None and time.monotonic() >= deadline:
                return


def _print_frame(received: "Received", image: Path, as_json: bool) -> None:
    item = received.item
    timing = received.timing
    boxes = received.detections.to_json()
    if as_json:
        for box in boxes:
            del box["class_id"]  # the message holds only the name
        origin = {"camera": received.camera, "source": item.source, "frame": item.index}
        print_json({**origin, "detections": boxes, "timing": timing, "picture": image})
        return
    print(
        f"{received.camera}  {image.name}: {len(boxes)} found in {timing['total_ms']:.1f} ms "
        f"(queue {timing['queue_ms']:.1f}, inference {timing['inference_ms']:.1f}, batch of {timing['batch_size']:.0f})"
    )
    print_boxes(boxes)


def add_drive_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="Where to write it.")
    parser.add_argument("--lidar", action="store_true", help="Record a lidar's clouds too, on /lidar/points.")


def run_drive(args: argparse.Namespace) -> int:
    """Generate a short drive past two people, to try tracks and objects without a robot.

    It writes a bag with two cameras, depth and transforms, a model, a parameter file and the true positions.
    The model finds only the drive's red and blue figures, and no real people.

    example: tkdnn drive /tmp/drive
    """
    from tkdnn_ros.tools.drive import write_drive

    write_drive(args.folder, lidar=args.lidar)
    names = {"bag": "bag", "model": "model.yaml", "params_file": "params.yaml", "truth": "truth.json"}
    paths = {key: args.folder / name for key, name in names.items()}
    if args.json:
        print_json(paths)
    else:
        print("\n".join(f"Wrote {path}" for path in paths.values()))
    return 0
