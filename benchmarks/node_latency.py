"""The node's latency and drops, with several cameras published from another process.

    python benchmarks/node_latency.py yolo4tiny video.avi -p precision:=fp16

It passes if no frame is dropped, and the p99 of total_ms is at most 5 ms beyond batch_timeout_ms.
"""

import argparse
import multiprocessing
import sys
import time

import cv2
import node_rig as rig
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.options import SIZE
from tkdnn_ros.tools.shared.random_weights import with_random_weights

WARM_UP_S = 2.0
ALLOWANCE_MS = 5.0
STAGES = ("queue_ms", "upload_ms", "preprocess_ms", "inference_ms", "postprocess_ms", "total_ms", "age_ms")


def publish(args):
    """Frames of the warm-up have no frame id, and the rest have one."""
    pictures = [cv2.resize(picture, args.size) for picture in rig.read_pictures(args.pictures, 16, step=4)]
    messages = {
        name: [encode_bgr_image(Header(0, 0, name), picture) for picture in pictures] for name in ("", "measured")
    }
    with rig.Probe(large_images=not args.default_transport) as probe:
        publishers = [probe.publisher(Image, f"/cam{number}/image_raw", 5) for number in range(args.cameras)]
        rig.wait_for(lambda: all(publisher.get_subscription_count() for publisher in publishers), "the node")
        start = time.monotonic()
        for tick in range(-round(WARM_UP_S * args.rate), round(args.seconds * args.rate)):
            for number, publisher in enumerate(publishers):
                phase = number / args.cameras if args.staggered else 0
                rig.sleep_until(start + WARM_UP_S + (tick + phase) / args.rate)
                message = messages["measured" if tick >= 0 else ""][(tick + number) % len(pictures)]
                publisher.publish(rig.stamped(message, time.time_ns()))
        time.sleep(1)


def measure(args, parameters):
    with rig.Probe() as probe, rig.start_node(parameters, args.cameras) as node:
        node.wait_for_log("Active.", timeout=3600)
        names = [f"/detector/cam{number}" for number in range(args.cameras)]
        timings = [probe.listen(DiagnosticArray, f"{name}/timing", raw=True) for name in names]
        results = [probe.listen(Detection2DArray, f"{name}/detections", raw=True) for name in names]
        timeout_ms = probe.get_parameter("batch_timeout_ms")
        cameras = multiprocessing.get_context("spawn").Process(target=publish, args=(args,))
        cameras.start()
        rig.wait_for(lambda: timings[0], "the first result")
        started, used = time.monotonic(), rig.cpu_seconds(node.popen.pid)
        time.sleep(args.seconds)
        cores = (rig.cpu_seconds(node.popen.pid) - used) / (time.monotonic() - started)
        cameras.join()
    timing = [deserialize_message(data, DiagnosticArray) for camera in timings for data in camera]
    rows = [rig.values_of(message.status[0]) for message in timing if message.header.frame_id]
    boxes = [len(deserialize_message(data, Detection2DArray).detections) for data in results[0][:32]]
    return rows, boxes, timeout_ms, cores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    rig.add_node_arguments(parser)
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--size", type=SIZE.parse, default=(1280, 720), metavar="WxH")
    parser.add_argument("--rate", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--staggered", action="store_true", help="Spread the cameras over the period.")
    parser.add_argument("--default-transport", action="store_true", help="Leave out the Fast DDS profile.")
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()
    parameters = rig.node_parameters(args)
    rows, boxes, timeout_ms, cores = measure(
        args, with_random_weights(parameters) if args.random_weights else parameters
    )

    columns = {key: np.array([float(row[key]) for row in rows]) for key in (*STAGES, "batch_size")}
    pace = "staggered" if args.staggered else "triggered together"
    print(f"{args.cameras} cameras of {args.size[0]}x{args.size[1]} bgr8 at {args.rate:g} Hz, {pace}")
    print(f"{args.seconds:g} s, {np.mean(boxes):.0f} boxes a frame; the node used {cores:.2f} cores")
    print(f"{'':16}{'p50':>8}{'p90':>8}{'p99':>8}{'max':>8}")
    for key, values in columns.items():
        print(f"{key:16}" + "".join(f"{value:8.2f}" for value in np.percentile(values, [50, 90, 99, 100])))
    sent, p99 = args.cameras * round(args.seconds * args.rate), np.percentile(columns["total_ms"], 99)
    return rig.print_verdicts(
        [
            (len(rows) == sent, f"{len(rows)} results for {sent} frames"),
            (p99 <= timeout_ms + ALLOWANCE_MS, f"total_ms p99 is {p99:.2f}; batch_timeout_ms is {timeout_ms:g}"),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
