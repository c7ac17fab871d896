"""Replay's peak memory on a two-camera bag, and on one ten times as long.

python benchmarks/replay_memory.py MODEL VIDEO [--frames 150] [replay's flags...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support import bags

# The process reports its own peak: the one that the kernel gives a parent includes the parent's, from before exec.
MEASURED = """
import sys
from tkdnn_ros.cli.main import main
status = main(sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=150, help="for each camera, in the shorter bag")
    args, flags = parser.parse_known_args()
    print("| frames | bag, MiB | peak resident memory, MiB |\n|---|---|---|")
    for frames in (args.frames, 10 * args.frames):
        with tempfile.TemporaryDirectory() as folder:
            bag = bags.write_bag(Path(folder, "drive"), bags.video_drive(args.video, frames))
            command = [sys.executable, "-c", MEASURED, "replay", args.model, bag, "-o", Path(folder, "out"), *flags]
            peak_kib = int(subprocess.check_output(command, text=True).split()[-1])
            size = sum(file.stat().st_size for file in bag.iterdir())
            print(f"| {2 * frames} | {size / 2**20:.0f} | {peak_kib / 1024:.0f} |", flush=True)


if __name__ == "__main__":
    main()
