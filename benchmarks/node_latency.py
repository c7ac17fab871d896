"""The node's CPU time, latency and drops, with several cameras that each publish from a process of their own.

    python benchmarks/node_latency.py yolo4tiny video.avi --cameras 16 --jpeg -p precision:=fp16

The cameras run three times: with a subscriber to the boxes alone, with one to the timing too, and for the floor, a
process that only takes each message and drops it. It passes if the cameras held their rate, no frame is dropped, and
the p99 of total_ms is at most 5 ms beyond batch_timeout_ms.
"""

import argparse
import multiprocessing
import sys
import time

import node_rig as rig
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from node_cameras import WARM_UP_S, Cameras, take_and_drop
from rclpy.serialization import deserialize_message
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.messages.cameras import header_of
from tkdnn_ros.options.kinds import SIZE
from tkdnn_ros.tools.shared.random_weights import with_random_weights

ALLOWANCE_MS = 5.0
LEAST_SHARE_OF_RATE = 0.99
STAGES = ("queue_ms", "upload_ms", "preprocess_ms", "inference_ms", "postprocess_ms", "total_ms", "age_ms")


def run_cameras(cameras, pid):
    """What each camera sent, and the ms of CPU that this process's threads spent while they did."""
    start = cameras.start()
    rig.sleep_until(start + WARM_UP_S)
    used = rig.cpu_ms_by_thread(pid)
    sent = cameras.finish()
    return sent, rig.cpu_ms_by_thread(pid) - used


def measure_node(args, parameters, cameras):
    with rig.Probe() as probe, rig.start_node(parameters, args.cameras, cameras.topic, cameras.large_images) as node:
        node.wait_for_log("Active.", timeout=3600)
        names = [f"/detector/cam{number}" for number in range(args.cameras)]
        results = [probe.listen(Detection2DArray, f"{name}/detections", raw=True) for name in names]
        timeout_ms, costs = probe.get_parameter("batch_timeout_ms"), {}
        if not args.once:
            sent, cpu_ms = run_cameras(cameras, node.popen.pid)
            time.sleep(0.3)
            stamps = ({rig.stamp_of(data) for data in messages} for messages in results)
            frames = sum(len(done & camera.publish_ms.keys()) for done, camera in zip(stamps, sent, strict=True))
            costs["boxes"] = per_frame(cpu_ms, frames)
        timings = [probe.listen(DiagnosticArray, f"{name}/timing", raw=True) for name in names]
        sent, cpu_ms = run_cameras(cameras, node.popen.pid)
        time.sleep(0.3)
    rows = []
    for camera, messages in zip(sent, timings, strict=True):
        for message in (deserialize_message(data, DiagnosticArray) for data in messages):
            if (publisher_ms := camera.publish_ms.get(header_of(message).stamp_ns)) is not None:
                rows.append({**rig.values_of(message.status[0]), "publisher_ms": publisher_ms})
    boxes = [len(deserialize_message(data, Detection2DArray).detections) for data in results[0][:32]]
    return sent, rows, boxes, timeout_ms, {**costs, "boxes and timing": per_frame(cpu_ms, len(rows))}


def measure_floor(cameras):
    """The ms of CPU, and each frame's age when it was taken."""
    context = multiprocessing.get_context("spawn")
    link, far_end = context.Pipe()
    floor = context.Process(target=take_and_drop, args=(cameras.topics, cameras.large_images, far_end), daemon=True)
    floor.start()
    far_end.close()
    sent, cpu_ms = run_cameras(cameras, floor.pid)
    link.send("stop")
    stamps = {stamp for camera in sent for stamp in camera.publish_ms}
    ages = [age for stamp, age in link.recv() if stamp in stamps]
    floor.join()
    return (cpu_ms, ages) if ages else None


def per_frame(cpu_ms, frames):
    if not frames:
        return "no frame came through"
    threads = (f"{name} {ms / frames:.2f}" for name, ms in cpu_ms.most_common() if ms / frames >= 0.005)
    return f"{cpu_ms.total() / frames:.2f} ms of CPU a frame ({', '.join(threads)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    rig.add_node_arguments(parser)
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--size", type=SIZE.parse, default=(1920, 1080), metavar="WxH")
    parser.add_argument("--jpeg", type=int, nargs="?", const=90, metavar="QUALITY", help="Publish JPEG, not bgr8.")
    parser.add_argument("--rate", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--staggered", action="store_true", help="Spread the cameras over the period.")
    parser.add_argument("--default-transport", action="store_true", help="Leave out the Fast DDS profile.")
    parser.add_argument("--once", action="store_true", help="Only the run with timing.")
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()
    parameters = rig.node_parameters(args)
    parameters = with_random_weights(parameters) if args.random_weights else parameters
    with Cameras(args) as cameras:
        sent, rows, boxes, timeout_ms, costs = measure_node(args, parameters, cameras)
        floor = None if args.once else measure_floor(cameras)
    if not rows:
        return rig.print_verdicts([(False, "the node gave no result")])

    columns = {key: np.array([float(row[key]) for row in rows]) for key in ("batch_size", *STAGES, "publisher_ms")}
    before_node = columns["age_ms"] - columns["total_ms"]
    # A frame can reach the node before the call that publishes it has returned.
    columns["publisher_ms"] = np.minimum(columns["publisher_ms"], before_node)
    columns["middleware_ms"] = before_node - columns["publisher_ms"]
    kind = f"{'JPEG' if args.jpeg else 'bgr8'} ({cameras.message_bytes / 1e3:.0f} kB)"
    pace = "staggered" if args.staggered else "triggered together"
    print(f"{args.cameras} cameras of {args.size[0]}x{args.size[1]} {kind} at {args.rate:g} Hz, {pace}")
    print(f"{args.seconds:g} s, {np.mean(boxes):.0f} boxes a frame")
    for topics, cost in costs.items():
        print(f"{topics}: {cost}")
    if floor:
        print(f"floor: {per_frame(floor[0], len(floor[1]))}; age_ms p50 {np.median(floor[1]):.2f}")
    print(f"{'':16}{'p50':>8}{'p90':>8}{'p99':>8}{'max':>8}")
    for key, values in columns.items():
        print(f"{key:16}" + "".join(f"{value:8.2f}" for value in np.percentile(values, [50, 90, 99, 100])))
    count, p99 = sum(len(camera.publish_ms) for camera in sent), np.percentile(columns["total_ms"], 99)
    floor_count = len(floor[1]) if floor else 0
    floor_checks = [] if args.once else [(floor_count == count, f"the floor took {floor_count} frames")]
    slowest = min(camera.rate for camera in sent)
    return rig.print_verdicts(
        [
            (slowest >= LEAST_SHARE_OF_RATE * args.rate, f"the slowest camera held {slowest:.2f} Hz"),
            (len(rows) == count, f"{len(rows)} results for {count} frames"),
            *floor_checks,
            (p99 <= timeout_ms + ALLOWANCE_MS, f"total_ms p99 is {p99:.2f}; batch_timeout_ms is {timeout_ms:g}"),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
