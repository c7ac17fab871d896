"""The rate of a Detector on 1080p frames in ordinary memory, in its pinned buffers and on the GPU.

    python benchmarks/frame_sources.py yolov8n.onnx images/ --max-batch 4

It passes if frames on the GPU reach 85% of the bare engine's rate, and pinned ones 85% of the lower of the engine's and
the bus's. It needs CuPy.
"""

import argparse
import statistics
import sys
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter, process_time

import cv2
import numpy as np
from gpu_only import parse_on_gpu

from tkdnn_ros import Detector
from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.sources import read_frames
from tkdnn_ros.tools.random_weights import with_random_weights

TARGET = 0.85
FRAMES = 32  # so many take turns that none is in a cache


def rate(detector, pictures, seconds, ahead):
    """Frames a second, and ms of CPU for each."""
    frames, began, cpu_began = 0, perf_counter(), process_time()
    for frames, _ in enumerate(detector.stream(cycle(pictures), lambda picture: picture, ahead), 1):
        if frames % FRAMES == 0 and perf_counter() - began > seconds:
            break
    return frames / (perf_counter() - began), (process_time() - cpu_began) / frames * 1e3


def bus_rate(cupy, pinned, on_gpu):
    with cupy.cuda.Stream() as stream:
        began = perf_counter()
        for source, target in list(zip(pinned, on_gpu, strict=True)) * 8:
            target.data.copy_from_host_async(source.ctypes.data, source.nbytes, stream)
        stream.synchronize()
    return 8 * FRAMES / (perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model(parser)
    parser.add_argument("pictures", type=Path, help="A video, or a folder of images.")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--seconds", type=float, default=1, help="The length of each of three runs.")
    parser.add_argument("--ahead", type=int, default=2, help="As for Detector.stream.")
    add_options(parser)
    args = parse_on_gpu(parser)
    try:
        import cupy
    except ImportError as error:
        sys.exit(f"The frames on the GPU need CuPy ({error}). Install the one for your CUDA, such as cupy-cuda12x.")
    given = given_options(args)
    sources = islice(cycle(islice(read_frames([args.pictures]), FRAMES)), FRAMES)
    ordinary = [cv2.resize(source.frame.to_bgr(), (1920, 1080)) for source in sources]
    with Detector(**(with_random_weights(given) if args.random_weights else given)) as detector:
        pinned = detector.pinned_buffer(FRAMES, 1080, 1920, 3)
        np.stack(ordinary, out=pinned)
        kinds = {"ordinary": ordinary, "pinned": list(pinned), "on the GPU": list(map(cupy.asarray, ordinary))}
        boxes = [[each.xyxy.tolist() for each in detector.detect(pictures)] for pictures in kinds.values()]
        batch = detector.options.max_batch
        engine = batch / detector.backend.runner.time_engine(batch) * 1e3
        bus = bus_rate(cupy, pinned, kinds["on the GPU"])
        print(f"{detector.identity}\nbatch {batch}, {np.mean(list(map(len, boxes[0]))):.0f} boxes a frame")
        print(f"engine alone: {engine:.0f} frames a second; bus alone: {bus:.0f}")
        rates = {}
        for kind, pictures in kinds.items():
            runs = [rate(detector, pictures, args.seconds, args.ahead) for _ in range(3)]
            rates[kind], cpu_ms = map(statistics.median, zip(*runs, strict=True))
            print(f"{kind}: {rates[kind]:.0f} frames a second, {cpu_ms:.2f} ms of CPU a frame")
        print(detector.detect(kinds["on the GPU"][:batch])[0].timing)
    shares = {"on the GPU": rates["on the GPU"] / engine, "pinned": rates["pinned"] / min(engine, bus)}
    checks = [(share >= TARGET, f"{kind}: {share:.0%}") for kind, share in shares.items()]
    checks.append((boxes[0] == boxes[1] == boxes[2], "all three give the same boxes"))
    for holds, text in checks:
        print(f"{'PASS' if holds else 'FAIL'}  {text}")
    return int(not all(holds for holds, _ in checks))


if __name__ == "__main__":
    sys.exit(main())
