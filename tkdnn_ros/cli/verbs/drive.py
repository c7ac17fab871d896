"""Generate a short drive past two people, to try tracks and objects without a robot.

It writes a bag with two cameras, depth and transforms, a model, a parameter file and the true positions.
The model finds only the drive's red and blue figures, and no real people.

example: tkdnn drive /tmp/drive
"""

import argparse
from pathlib import Path

from tkdnn_ros.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="Where to write it.")
    parser.add_argument("--lidar", action="store_true", help="Record a lidar's clouds too, on /lidar/points.")


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.tools.drive import write_drive

    write_drive(args.folder, lidar=args.lidar)
    names = {"bag": "bag", "model": "model.yaml", "params_file": "params.yaml", "truth": "truth.json"}
    paths = {key: args.folder / name for key, name in names.items()}
    if args.json:
        print_json(paths)
    else:
        print("\n".join(f"Wrote {path}" for path in paths.values()))
    return 0
