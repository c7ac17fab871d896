"""GPU time of preprocess + decode + NMS for one 1080p frame, by the number of candidates that pass the threshold.

python benchmarks/kernel_time.py MODEL IMAGE [--random-weights] [detector flags...]
"""

import argparse
import statistics
from pathlib import Path

import cv2
import numpy as np
from gpu_only import parse_on_gpu

from tkdnn_ros import Detector, Frame
from tkdnn_ros.backends.cpu import decode, preprocess_frame
from tkdnn_ros.backends.interface import NmsConfig
from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.options import Options
from tkdnn_ros.sources import read_image
from tkdnn_ros.tools.random_weights import with_random_weights


def all_scores(detector, frame):
    """The score of every box and class, best first."""
    model = detector.model
    outputs = detector.backend.runner.run({model.input_name: preprocess_frame(frame, model.preprocess)[None]})
    return -np.sort(-decode(outputs, model.head, NmsConfig.of(model, Options(threshold=0))).score)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    parser.add_argument("image", type=Path)
    parser.add_argument("--random-weights", action="store_true")
    add_options(parser)
    args = parse_on_gpu(parser)
    given = given_options(args)
    frame = Frame.from_array(cv2.resize(read_image(args.image).to_bgr(), (1920, 1080)))
    with Detector(**(with_random_weights(given) if args.random_weights else given)) as detector:
        print(detector.identity)
        scores = all_scores(detector, frame)
        for threshold in (float(scores[99]), float(scores[4999]), 0.001):
            detector.update(threshold=threshold)
            runs = [detector.detect([frame])[0] for _ in range(200)]
            ms = statistics.median(run.timing.preprocess_ms + run.timing.postprocess_ms for run in runs)
            candidates = (scores >= threshold).sum()
            print(f"threshold {threshold:.4f}: {candidates} candidates, {len(runs[0])} boxes, {ms:.3f} ms")


if __name__ == "__main__":
    main()
