"""What a second model adds to the time until boxes go out, and to the CPU time, with a crowd in each camera.

Each camera shows a video four times over at 1080p, and 30 frames a second. The pipeline is run as the node's GPU thread
runs it, without ROS.

    python benchmarks/second_model.py yolov8n.onnx vtest.avi --reid-model osnet.yaml [--classifier vest.onnx]
"""

import argparse
import math
import time

import cv2
import numpy as np

from tkdnn_ros import Detector, Frame
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header, encode_detections
from tkdnn_ros.pipeline.batch import Batch
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings

COLUMNS = ("submitted", "detected", "boxes out", "their p99", "CPU a frame", "people")
"""The first three are the median ms from a batch's start."""
PERIOD_S = 1 / 30
WARM_UP_FRAMES = 10
FILM_FRAMES = 30
FIRST_FRAME = 540  # where vtest.avi has most people


def film(video):
    capture = cv2.VideoCapture(video)
    capture.set(cv2.CAP_PROP_POS_FRAMES, FIRST_FRAME)
    return [np.tile(cv2.resize(capture.read()[1], (960, 540)), (2, 2, 1)) for _ in range(FILM_FRAMES)]


def pinned(detector, image):
    buffer = detector.pinned_buffer(*image.shape)
    buffer[:] = image
    return buffer


def measure(detector, images, camera_count, frame_count):
    """The figures of `COLUMNS`."""
    cameras = [Camera(f"/camera{number}/image", f"camera{number}") for number in range(camera_count)]
    pipeline = Pipeline(detector, Settings({"track": True}).resolve(detector.model, detector.options, cameras))
    there_and_back = images + images[::-1]
    rows = []
    for index in range(WARM_UP_FRAMES + frame_count):
        header = Header.at(round((1 + index * PERIOD_S) * 1e9))
        frames = [
            InputFrame(camera, header, Frame.from_array(there_and_back[(index + 7 * number) % len(there_and_back)]))
            for number, camera in enumerate(cameras)
        ]
        started = time.perf_counter()
        cpu_started = time.process_time()
        pending = pipeline.submit(frames)
        submitted_s = time.perf_counter() - started
        batch = Batch(pending.result(), time.monotonic)
        detected_s = time.perf_counter() - started
        pipeline.run_early_stages(batch)
        for result in batch.results:
            encode_detections(header, result.detections)
        boxes_s = time.perf_counter() - started
        pipeline.after_boxes(batch)
        while (pause_s := pipeline.work_ahead()) < math.inf:
            if pause_s:
                time.sleep(pause_s)
        time.sleep(max(0, started + PERIOD_S - time.perf_counter()))
        cpu_s = (time.process_time() - cpu_started) / camera_count
        rows.append((submitted_s, detected_s, boxes_s, cpu_s))
    *steps_ms, cpu_ms = np.transpose(rows[WARM_UP_FRAMES:]) * 1e3
    return *np.median(steps_ms, axis=1), np.percentile(steps_ms[-1], 99), cpu_ms.mean(), len(result.detections)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("video")
    parser.add_argument("--reid-model")
    parser.add_argument("--classifier")
    parser.add_argument("--cameras", type=int, default=4)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="for the detector")
    args = parser.parse_args()
    options = {"max_batch": args.cameras, "classes": "person"} | dict(each.split("=", 1) for each in args.option)
    images = film(args.video)
    print("second model  memory  ", *(f"{name:>12}" for name in COLUMNS))
    for name in ("none", "reid_model", "classifier"):
        second = {} if name == "none" else {name: getattr(args, name)}
        if None in second.values():
            continue
        with Detector(args.model, **options, **second) as detector:
            for memory, given in (("pinned", [pinned(detector, image) for image in images]), ("ordinary", images)):
                figures = measure(detector, given, args.cameras, args.frames)
                print(f"{name:12}  {memory:8}", *(f"{each:12.2f}" for each in figures), flush=True)


if __name__ == "__main__":
    main()
