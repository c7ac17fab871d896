"""Replay's peak memory on a two-camera bag, and on one ten times as long.

python benchmarks/replay_memory.py MODEL VIDEO [--frames 150] [replay's flags...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support import bags


def peak_memory(command):
    """The summed PSS of the command and its reader, in which what they share counts once. Sampled 50 times a second."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children())))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=150, help="for each camera, in the shorter bag")
    args, flags = parser.parse_known_args()
    print("| frames | bag, MiB | peak memory, MiB |\n|---|---|---|")
    for frames in (args.frames, 10 * args.frames):
        with tempfile.TemporaryDirectory() as folder:
            bag = bags.write_bag(Path(folder, "drive"), bags.looped_drive(args.video, frames))
            command = [sys.executable, "-m", "tkdnn_ros.cli", "replay", args.model, bag, "-o", Path(folder, "out")]
            peak = peak_memory([*command, *flags])
            size = sum(file.stat().st_size for file in bag.iterdir())
            print(f"| {2 * frames} | {size / 2**20:.0f} | {peak / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
