"""What a 1080p frame costs with each model and feature, in Python, `detect`, `replay` and `compare`.

    python benchmarks/features.py vtest.avi yolov8n.onnx yolo11n-seg.onnx -- --max-batch 1

Each frame is a mosaic of the video, in a raw bag. Each model gives its best 20 objects, and the first also runs with
tiles, tracks and 300 boxes, and replays the test data's real recordings with depth and with a lidar.
`compare` gets the results of these frames and of slightly brighter ones, since equal results are quicker to compare.
Flags after `--` go to every run.
The figures are ms a frame. They leave out the loading of the model, which is in the last lines. But `replay` and
`compare` include their other start-up, so give many `--frames`.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import redirect_stderr, redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support import bags
from support.recordings import Recording
from tkdnn_ros import Detector, Frame, StreamTracker, draw, read_frames
from tkdnn_ros.cli import main as cli
from tkdnn_ros.cli.arguments import given_options

FEATURES = {
    "tiles 3x2": ["--tiles=3x2"],
    "tracks": ["--track"],
    "300 boxes": ["--threshold=0.001", "--max-detections=300"],
}
BEST_FEW = ["--threshold=0.001", "--max-detections=20"]
RECORDINGS = {"depth": "depth_kitchen", "a lidar": "lidar_queue"}
DISTINCT_FRAMES = 4
COLUMNS = ("boxes", "backend", "Python", "draw", "detect", "--json", "replay", "compare")


class Sink(io.TextIOBase):
    """Stands for a pipe. It notes when the first text came, and keeps the last."""

    def __init__(self):
        self.began = None
        self.last = ""

    def write(self, text):
        self.began = self.began or perf_counter()
        self.last = text.strip() or self.last
        return len(text)


def tkdnn(*words, statuses=(0,)):
    """Runs a verb in this process, and gives its output."""
    with redirect_stdout(Sink()) as output, redirect_stderr(io.StringIO()) as errors:
        if cli.main(list(map(str, words))) not in statuses:
            sys.exit(f"tkdnn {words[0]} failed: {errors.getvalue()}")
    return output


def in_python(model, flags, frames):
    """The boxes in a frame, and the seconds of the backend's own stages, of streaming, and of `draw`."""
    args = cli.make_parser().parse_args(["detect", model, "unused", *flags])
    options = given_options(args)
    is_tracked = options.pop("track", False)
    with Detector(**options) as detector:
        tracker = StreamTracker(detector) if is_tracked else None
        detector.detect(frames[:1])
        began = perf_counter()
        if tracker:
            results = (tracker.update([frame], number / 30)[0] for number, frame in enumerate(frames))
        else:
            results = (found for _, found in detector.stream(frames, lambda frame: frame))
        (found,) = deque(results, maxlen=1)
        streaming_s = perf_counter() - began
        views = len(detector.inference_config.views(frames[0]))
    began = perf_counter()
    for frame in frames[:DISTINCT_FRAMES]:
        draw(frame, found)
    drawing_s = (perf_counter() - began) * len(frames) / DISTINCT_FRAMES
    backend_s = found.timing.device_ms / 1e3 / found.timing.batch_size * views * len(frames)
    return len(found), [backend_s, streaming_s, drawing_s]


def write_drive(path, images):
    times = range(bags.EPOCH_NS, bags.EPOCH_NS + len(images) * bags.PERIOD_NS, bags.PERIOD_NS)
    pairs = zip(times, images, strict=True)
    return bags.write_bag(path, ((bags.FRONT, at, bags.image_message(bags.FRONT, image, at)) for at, image in pairs))


def replay_s(model, flags, bag, output):
    return json.loads(tkdnn("replay", model, bag, "-o", output, "--overwrite", "--json", *flags).last)["seconds"]


def measure(model, flags, frames, bag, brighter_bag):
    boxes, seconds = in_python(model, flags, frames)
    for form in ([], ["--json"]):
        began = tkdnn("detect", model, bag, *flags, *form).began
        seconds.append(perf_counter() - began)
    reference = bag.with_name("reference")
    candidate = bag.with_name("candidate")
    seconds.append(replay_s(model, flags, bag, reference))
    replay_s(model, flags, brighter_bag, candidate)
    began = perf_counter()
    verdict = json.loads(tkdnn("compare", reference, candidate, "--json", statuses=(0, 1)).last)
    seconds.append(perf_counter() - began)
    assert verdict["cameras"]["front"]["frames"]["compared"] == len(frames)
    return [str(boxes), *(f"{each / len(frames) * 1e3:.2f}" for each in seconds)]


def time_recording(model, flags, recording, folder):
    """The ms that `replay` takes for a frame with its objects and obstacles, and its seconds of start-up and ending."""
    bag = bags.write_bag(folder / recording.locate, recording.entries())
    sensor = f"--{recording.locate}={recording.options(folder)[recording.locate]}"
    words = ["replay", model, bag, "-o", folder / "objects", "--overwrite", f"--locate={recording.locate}", sensor]
    began = perf_counter()
    summary = json.loads(new_process(*words, "--json", *flags))
    return 1e3 / summary["fps"], perf_counter() - began - summary["seconds"]


def new_process(*words):
    command = [sys.executable, "-m", "tkdnn_ros.cli", *map(str, words)]
    return subprocess.run(command, capture_output=True, check=True).stdout


def cold_start_s(model, flags, image):
    began = perf_counter()
    new_process("detect", model, image, *flags)
    return perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--frames", type=int, default=64)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    flags = sys.argv[split + 1 :]
    scenes = islice(read_frames([args.video]), 0, 2 * DISTINCT_FRAMES, 2)
    images = [np.tile(cv2.resize(each.frame.to_bgr(), (960, 540)), (2, 2, 1)) for each in scenes]
    brighter = list(islice(cycle(cv2.convertScaleAbs(image, beta=2) for image in images), args.frames))
    images = list(islice(cycle(images), args.frames))
    cases = {Path(model).stem: (model, flags + BEST_FEW) for model in args.models}
    cases |= {f"with {name}": (args.models[0], flags + own) for name, own in FEATURES.items()}
    with tempfile.TemporaryDirectory() as folder:
        drives = write_drive(Path(folder, "drive"), images), write_drive(Path(folder, "brighter"), brighter)
        frames = list(map(Frame.from_array, images))
        print(f"{'':22}", *(f"{name:>8}" for name in COLUMNS))
        for name, case in cases.items():
            print(f"{name:22}", *(f"{cell:>8}" for cell in measure(*case, frames, *drives)), flush=True)
        for name, recording in RECORDINGS.items():
            ms, rest_s = time_recording(args.models[0], flags, Recording(recording), Path(folder))
            print(f"`replay` with {name} takes {ms:.2f} ms a frame, and {rest_s:.2f} s to start and to end.")
        cv2.imwrite(f"{folder}/one.jpg", images[0])
        print(f"`detect` on one image takes {cold_start_s(args.models[0], flags, f'{folder}/one.jpg'):.2f} s in all.")


if __name__ == "__main__":
    main()
