"""The time after the engine for one 1080p frame with 20 objects, beside the usual numpy and OpenCV code.

python benchmarks/task_time.py MODEL IMAGE [detector flags...]
"""

import argparse
import statistics
import timeit
from pathlib import Path

import cv2
from gpu_only import parse_on_gpu

from tkdnn_ros import Detector, Frame
from tkdnn_ros.backends.cpu import preprocess_frame
from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.sources import read_image
from tkdnn_ros.tools.bench.run import baseline_result

SIZE, OBJECTS = (1920, 1080), 20


def median_ms(work, repeat):
    return 1e3 * statistics.median(timeit.repeat(work, number=1, repeat=repeat))


def admit_the_best(detector, frame):
    """Sets the threshold that gives OBJECTS boxes, so that NMS has as many candidates as it would in use."""
    detector.update(threshold=0.001, max_detections=OBJECTS)
    (found,) = detector.detect([frame])
    if len(found) < OBJECTS:
        raise SystemExit(f"This picture has only {len(found)} objects. Take a more crowded one.")
    detector.update(threshold=float(found.score[-1]))


def after_the_engine(detector, frame):
    """The ms that the kernels take, and the ms from their end until the caller has `Detections`."""
    pending = detector.submit([frame])
    while not pending.ready():
        pass
    start = timeit.default_timer()
    (found,) = pending.result()
    return found.timing.postprocess_ms, 1e3 * (timeit.default_timer() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    parser.add_argument("image", type=Path)
    parser.add_argument("--repeat", type=int, default=100)
    add_options(parser)
    args = parse_on_gpu(parser)
    frame = Frame.from_array(cv2.resize(read_image(args.image).to_bgr(), SIZE))
    with Detector(**given_options(args)) as detector:
        model = detector.model
        print(detector.identity)
        if not model.head.is_dense:
            admit_the_best(detector, frame)
        runs = [after_the_engine(detector, frame) for _ in range(args.repeat)]
        kernels, collecting = map(statistics.median, zip(*runs, strict=True))
        timings = []
        whole = median_ms(lambda: timings.append(detector.detect([frame])[0].timing), args.repeat)
        host = whole - statistics.median(each.upload_ms + each.device_ms for each in timings)
        outputs = detector.backend.runner.run({model.input_name: preprocess_frame(frame, model.preprocess)[None]})
        outputs = {name: values[0] for name, values in outputs.items()}
        usual = median_ms(lambda: baseline_result(outputs, model, detector.nms_config, SIZE), args.repeat)
        print(f"{model.head.task}: {kernels:.3f} ms in the kernels, and {host:.3f} ms more for the whole call.")
        print(f"Of the latter, {collecting:.3f} ms come after the GPU has finished.")
        print(f"The usual code takes {usual:.3f} ms, which is {usual / (kernels + host):.1f} times both.")


if __name__ == "__main__":
    main()
