"""Replay's speed against its two limits: reading the bag, and the detector as `tkdnn bench` times it.

    python benchmarks/replay_speed.py MODEL VIDEO [--frames 1200] [--batch 2,4] [detector flags...]

But for bench's, each figure is the median of three runs, on two-camera bags that the page cache holds.
Replay's share is of the fastest reader's rate, or of bench's where that is lower.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import cv2
from rosbags.rosbag2 import Reader

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support import bags
from tkdnn_ros.bags.frames import ReaderProcess
from tkdnn_ros.bags.reader import WHOLE, Bag
from tkdnn_ros.sources import read_frames

RUNS = 3
BAGS = {"raw + JPEG": (bags.FRONT, bags.REAR), "raw + raw": (bags.FRONT, "/rear/image_raw")}


def messages_with_rosbags(path):
    """No picture is decoded."""
    with Reader(path) as reader:
        for connection, _, data in reader.messages():
            yield bags.ROS2.deserialize_cdr(memoryview(data), connection.msgtype)


def rate(items):
    start = time.perf_counter()
    return sum(1 for _ in items) / (time.perf_counter() - start)


def reader_process_rate(path):
    """From its first frame on, as replay's clock leaves out start-up."""
    bag, no_pinning = Bag(path), SimpleNamespace(pin=lambda _: None, unpin=lambda _: None)
    with closing(ReaderProcess(bag, list(bag.topics), WHOLE, held=9, keep_data=False)) as reader:
        decoded = reader.decoded(no_pinning)
        next(decoded)
        return rate(decoded)


READERS = {
    "rosbags, undecoded": lambda path: rate(messages_with_rosbags(path)),
    "with a copy, as for `detect`": lambda path: rate(read_frames([path])),
    "replay's reader": reader_process_rate,
}


def tkdnn(*arguments):
    """The command's JSON, and its time from start to exit."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "tkdnn_ros.cli", *map(str, arguments), "--json"])
    return json.loads(output), time.perf_counter() - start


def bench_fps(model, video, batch, flags):
    height, width = cv2.VideoCapture(str(video)).read()[1].shape[:2]
    report, _ = tkdnn("bench", model, video, "--batch", batch, f"--frame-size={width}x{height}", "--seconds=1", *flags)
    return report["rows"][0]["sustained"]["fps"]


def replay_fps_and_seconds(model, bag, batch, flags):
    command = ("replay", model, bag, "-o", bag.with_name("out"), "--overwrite", "--max-batch", batch, *flags)
    summaries, seconds = zip(*(tkdnn(*command) for _ in range(RUNS)), strict=True)
    return statistics.median(summary["fps"] for summary in summaries), statistics.median(seconds)


def print_row(*cells):
    print("|", " | ".join(f"{cell:.0f}" if isinstance(cell, float) else cell for cell in cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=1200, help="for each camera")
    parser.add_argument("--batch", default="2,4")
    args, flags = parser.parse_known_args()
    benches = {batch: bench_fps(args.model, args.video, batch, flags) for batch in args.batch.split(",")}
    columns = ("bag", "batch", *READERS, "`tkdnn bench`", "replay", "share", "whole command")
    print_row(*columns)
    print_row(*["---"] * len(columns))
    with tempfile.TemporaryDirectory() as folder:
        for kind, topics in BAGS.items():
            bag = bags.write_bag(Path(folder, "drive"), bags.looped_drive(args.video, args.frames, topics))
            os.sync()  # or replay would wait for this bag to reach the disk, along with its own
            reading = [statistics.median(read(bag) for _ in range(RUNS)) for read in READERS.values()]
            for batch, bench in benches.items():
                fps, seconds = replay_fps_and_seconds(args.model, bag, batch, flags)
                print_row(
                    kind, batch, *reading, bench, fps, f"{fps / min(max(reading), bench):.0%}", f"{seconds:.1f} s"
                )
            shutil.rmtree(bag)


if __name__ == "__main__":
    main()
