"""Each JPEG decoder's time and CPU for a 1080p picture, and the AP that a model reaches behind it.

    python benchmarks/jpeg_decoders.py yolov8n.onnx

The labelled pictures of the test data are scaled to a width of 1920 for the AP, and to 1920x1080 for the times.
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import perf_counter, process_time

import cv2

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support.data import coco_ap, coco_images
from tkdnn_ros import Detector
from tkdnn_ros.backends.choose import JpegDecoder
from tkdnn_ros.backends.tensorrt.gpu_jpeg import DECODERS, GpuJpeg, nvjpeg_library
from tkdnn_ros.cli.arguments import add_model, add_options, given_options


def packed(picture, size):
    scaled = cv2.resize(picture, size, interpolation=cv2.INTER_CUBIC)
    return memoryview(cv2.imencode(".jpg", scaled, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())


def decoders(detector):
    options = detector.options
    for name in ("cpu", "cpu_scaled"):
        yield (
            name,
            JpegDecoder(replace(options, jpeg_decoder=name), detector.model.preprocess, detector.inference_config),
        )
    if detector.identity["backend"] == "tensorrt" and nvjpeg_library():
        yield "gpu, CUDA kernels", GpuJpeg(options.device, use_hardware=False)
        if (decoder := GpuJpeg(options.device)).has_hardware:
            yield "gpu, JPEG hardware", decoder


def speed(decode, pictures):
    """The median ms, the ms of CPU, and the pictures a second on several threads."""

    def timed(data):
        start = perf_counter()
        decode(data)
        return perf_counter() - start

    with ThreadPoolExecutor(DECODERS) as threads:
        list(threads.map(timed, pictures[:16]))
        began = perf_counter()
        rate = len(list(threads.map(timed, pictures))) / (perf_counter() - began)
    used = process_time()
    median = statistics.median(map(timed, pictures))
    return median * 1e3, (process_time() - used) / len(pictures) * 1e3, rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model(parser)
    add_options(parser)
    originals = [cv2.imread(str(path)) for path in coco_images()]
    timed = [packed(each, (1920, 1080)) for each in originals]
    scored = [packed(each, (1920, round(1920 * len(each) / each.shape[1]))) for each in originals]
    with Detector(**{"threshold": 0.001, **given_options(parser.parse_args())}) as detector:
        print(f"{detector.identity}\n{statistics.fmean(map(len, timed)) / 1e3:.0f} kB a picture")
        print(f"{'':20}{'ms':>8}{'CPU ms':>8}{f'a second on {DECODERS} threads':>24}{'AP':>8}")
        for name, decode in decoders(detector):
            ms, cpu_ms, rate = speed(decode, timed)
            results = [found for _, found in detector.stream(scored, decode)]
            for found, original in zip(results, originals, strict=True):
                found.xyxy[:] *= original.shape[1] / 1920
            print(f"{name:20}{ms:8.2f}{cpu_ms:8.2f}{rate:24.0f}{coco_ap(results):8.4f}")
            decode.close()


if __name__ == "__main__":
    main()
