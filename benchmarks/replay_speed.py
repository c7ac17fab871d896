"""Replay's speed against its two limits: reading the bag, and the detector as `tkdnn bench` times it.

    python benchmarks/replay_speed.py MODEL VIDEO [--frames 1200] [--batch 4] [detector flags...]

But for bench's, each figure is the median of three runs, on two-camera bags that the page cache holds.
The last two columns give replay as a share of that reader's rate, or of bench's where that is lower.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cv2
from rosbags.rosbag2 import Reader

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support import bags
from tkdnn_ros.cli.main import main as tkdnn
from tkdnn_ros.sources import read_frames

RUNS = 3
BAGS = {"raw + raw": (bags.FRONT, "/rear/image_raw"), "raw + JPEG": (bags.FRONT, bags.REAR)}


def looped_drive(video, frames, topics):
    """A hundred frames of each camera over and over, which is quicker to make."""
    entries = list(bags.video_drive(video, min(frames, 100), topics, step=2))
    for number in range(frames * len(topics)):
        topic, _, message = entries[number % len(entries)]
        yield topic, bags.EPOCH_NS + number // len(topics) * bags.PERIOD_NS, message


def messages_with_rosbags(path):
    """No picture is decoded."""
    with Reader(path) as reader:
        for connection, _, data in reader.messages():
            yield bags.ROS2.deserialize_cdr(memoryview(data), connection.msgtype)


def median_fps(read):
    rates = []
    for _ in range(RUNS):
        start = time.perf_counter()
        rates.append(sum(1 for _ in read()) / (time.perf_counter() - start))
    return statistics.median(rates)


def run_json(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := tkdnn([*map(str, arguments), "--json"]):
            sys.exit(status)
    return json.loads(output.getvalue())


def bench_fps(model, video, batch, flags):
    height, width = cv2.VideoCapture(str(video)).read()[1].shape[:2]
    report = run_json("bench", model, video, "--batch", batch, f"--frame-size={width}x{height}", "--seconds=1", *flags)
    return report["rows"][0]["sustained"]["fps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=1200, help="for each camera")
    parser.add_argument("--batch", type=int, default=4)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rates = Path(name), {}
        for kind, topics in BAGS.items():
            bag = bags.write_bag(folder / "drive", looped_drive(args.video, args.frames, topics))
            replay = ("replay", args.model, bag, "-o", folder / "out", "--overwrite", "--max-batch", args.batch, *flags)
            rates[kind] = {
                "messages": median_fps(lambda bag=bag: messages_with_rosbags(bag)),
                "frames": median_fps(lambda bag=bag: read_frames([bag])),
                "replay": statistics.median(run_json(*replay)["fps"] for _ in range(RUNS)),
            }
            print(kind, {key: round(value) for key, value in rates[kind].items()}, file=sys.stderr)
            shutil.rmtree(bag)
    bench = bench_fps(args.model, args.video, args.batch, flags)
    print("| bag | rosbags, messages only | our reader, to pixels | bench | replay | of rosbags | of our reader |")
    print("|---|---|---|---|---|---|---|")
    for kind, fps in rates.items():
        figures = [f"{value:.0f}" for value in (fps["messages"], fps["frames"], bench, fps["replay"])]
        shares = [f"{fps['replay'] / min(fps[reader], bench):.0%}" for reader in ("messages", "frames")]
        print("|", " | ".join([kind, *figures, *shares]), "|")


if __name__ == "__main__":
    main()
