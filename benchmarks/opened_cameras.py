"""Cameras that the node opens itself, with default settings: the age of the boxes, CPU time and loss.

    python benchmarks/opened_cameras.py yolov8n.onnx video.avi
    python benchmarks/opened_cameras.py yolov8n.onnx video.avi --case 8:YUY2 32:NV12 --json opened.json

Each camera is a GStreamer pipeline that plays raw 1080p frames of the video from files, at its own pace and phase.
Reading those files stands for a camera's own work, and is left out of the node's CPU time. The exit status is 1 if a
target is missed. The targets are for a desktop GPU with 16 cores.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import cv2
import node_rig as rig
import node_scene as scene
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from node_cameras import Child, take_and_drop
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from tf2_msgs.msg import TFMessage

from tkdnn_ros.messages.topics import CLOUD, DETECTIONS, IMAGE, TIMING

_SIZE = (1920, 1080)
_READER_THREADS = "multifilesrc"
_OBSTACLES = "/detector/obstacles"
_LAST_RESULTS_S = 0.2


def as_nv12(image):
    luma, chroma = np.split(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).ravel(), [image[..., 0].size])
    return np.concatenate([luma, chroma.reshape(2, -1).T.ravel()])


FORMATS = {"BGR": np.asarray, "NV12": as_nv12, "YUY2": lambda image: cv2.cvtColor(image, cv2.COLOR_BGR2YUV_YUY2)}


def write_source(folder, images, name, rate_hz):
    """Writes the frames in one format, and gives the `source` that loops them."""
    for number, image in enumerate(images):
        FORMATS[name](image).tofile(folder / f"{number}.raw")
    caps = f"video/x-raw,format={name},width={_SIZE[0]},height={_SIZE[1]},framerate={rate_hz}/1"
    if name != "BGR":
        caps += ",colorimetry=bt601"
    return f"gst:multifilesrc location={folder}/%d.raw loop=true caps={caps} ! rawvideoparse use-sink-caps=true"


def write_calibration(folder, cameras):
    """Writes a calibration with a view of 90 degrees, and gives the parameters that locate boxes on the ground."""
    width, height = _SIZE
    matrix = [width / 2, 0, width / 2, 0, width / 2, height / 2, 0, 0, 1]
    lens = {"camera_matrix": {"data": matrix}, "distortion_coefficients": {"data": [0] * 5}}
    (folder / "camera.yaml").write_text(json.dumps({"image_width": width, "image_height": height, **lens}))
    frames = {f"camera.cam{number}.frame_id": scene.frame_of(number) for number in range(cameras)}
    return {"locate": "ground", "target_frame": "base_link", "camera_info_url": folder / "camera.yaml", **frames}


def publish_mounts(link, cameras):
    with rig.Probe(large_images=False) as probe:
        latched = QoSProfile(depth=cameras, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        publisher = probe.publisher(TFMessage, "/tf_static", latched)
        for number in range(cameras):
            publisher.publish(scene.mount_message(number))
        link.recv()


def ages_ms(name, arrivals):
    median, p99 = np.percentile([(each.at_ns - each.stamp_ns) / 1e6 for each in arrivals], [50, 99])
    return {f"{name}_age_ms": median, f"{name}_age_p99_ms": p99}


def measure(args, cameras, parameters):
    locates = "locate" in parameters
    clouds = [(_OBSTACLES, CLOUD)] if locates else []
    boxes = [(f"/detector/cam{number}/detections", DETECTIONS) for number in range(cameras)]
    images = [(f"/cam{number}/image_raw", IMAGE) for number in range(cameras) if args.record]
    with (
        Child(take_and_drop, [boxes + clouds, [("/diagnostics", TIMING), *images]], args.record, 100) as subscriber,
        Child(publish_mounts, cameras) if locates else nullcontext(),
        rig.start_node(parameters | rig.node_parameters(args), cameras) as node,
    ):
        subscriber.link.send("start")
        subscriber.link.recv()
        node.wait_for_log("Active.", args.start_limit)
        time.sleep(args.warm_up)
        start_ns = time.time_ns()
        used = rig.cpu_ms_by_thread(node.popen.pid)
        time.sleep(args.seconds)
        used = rig.cpu_ms_by_thread(node.popen.pid) - used
        end_ns = time.time_ns()
        time.sleep(_LAST_RESULTS_S)
        subscriber.link.send("stop")
        arrivals, last = subscriber.link.recv()
    # DDS can take seconds to connect the subscriber, and what it misses until then is no loss of the node's.
    connected_ns = max((arrivals[topic][0].stamp_ns for topic, _ in boxes if arrivals[topic]), default=start_ns)
    measured = range(max(start_ns, connected_ns), end_ns)
    by_camera = [[each for each in arrivals[topic] if each.stamp_ns in measured] for topic, _ in boxes]
    results = [each for camera in by_camera for each in camera]
    if not results:
        sys.exit("The node gave no boxes.")
    frames_timed = len(results) * (end_ns - start_ns) / len(measured)
    # A camera has this many frames in the time, or one more.
    due = int(len(measured) / 1e9 * args.rate)
    obstacles = [each for each in arrivals.get(_OBSTACLES, []) if each.stamp_ns in measured]
    if locates and not obstacles:
        sys.exit("The node gave no obstacles.")
    statuses = deserialize_message(last["/diagnostics"], DiagnosticArray).status
    return {
        "seconds": len(measured) / 1e9,
        "frames_with_result": sum(min(due, len(camera)) for camera in by_camera) / (due * cameras),
        **ages_ms("boxes", results),
        **({"obstacle_clouds": len(obstacles), **ages_ms("obstacles", obstacles)} if locates else {}),
        "cpu_ms": (used.total() - used[_READER_THREADS]) / frames_timed,
        "cpu_ms_by_thread": {thread: round(ms / frames_timed, 3) for thread, ms in used.most_common(6)},
        "boxes_in_a_frame": sum(each.length for each in results) / len(results),
        "recorded": sum(each.stamp_ns in measured for topic, _ in images for each in arrivals[topic]) / len(results),
        "first_camera": rig.values_of(statuses[1]),
    }


def verdicts(name, cameras, figures):
    share = figures["frames_with_result"]
    yield share == 1, f"{name}: {share:.2%} of the frames have a result, with {figures['boxes_in_a_frame']:.1f} boxes"
    if "obstacles_age_ms" in figures:  # the other targets are for boxes alone
        return
    yield figures["cpu_ms"] <= 2.5, f"{name}: {figures['cpu_ms']:.2f} ms of CPU a frame, at most 2.5"
    if cameras == 1:
        yield figures["boxes_age_ms"] <= 3, f"{name}: boxes are {figures['boxes_age_ms']:.2f} ms old, at most 3"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    rig.add_node_arguments(parser)
    add = parser.add_argument
    form = f"CAMERAS:FORMAT, of {', '.join(FORMATS)}. A last :ground also times ~/obstacles."
    add("--case", nargs="+", default=["1:NV12", "24:NV12", "1:NV12:ground"], help=form)
    add("--rate", type=int, default=30)
    add("--seconds", type=float, default=3.0)
    add("--warm-up", type=float, default=1.5)
    add("--record", action="store_true", help="Also subscribe to the images.")
    add("--start-limit", type=float, default=900.0, help="Seconds for the node to start, with its engine's build.")
    add("--json", type=Path)
    args = parser.parse_args()
    images = scene.there_and_back(scene.read_images(args.pictures, _SIZE)[::4])
    figures = {}
    checks = []
    for case in args.case:
        cameras, name, *locate = case.split(":")
        with tempfile.TemporaryDirectory() as folder:
            parameters = {"source": write_source(Path(folder), images, name, args.rate)}
            if locate:
                parameters |= write_calibration(Path(folder), int(cameras))
            figures[case] = measure(args, int(cameras), parameters)
        print(case, json.dumps(figures[case]), flush=True)
        checks += verdicts(case, int(cameras), figures[case])
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))
    return rig.print_verdicts(checks)


if __name__ == "__main__":
    sys.exit(main())
