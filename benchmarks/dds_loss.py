"""How many large frames Fast DDS loses between two processes, with and without config/fastdds_large_images.xml.

python benchmarks/dds_loss.py [--frames 300] [--size 1920x1080]
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from array import array

from tkdnn_ros.node.process import tune_for_frames
from tkdnn_ros.options.kinds import SIZE
from tkdnn_ros.system.files import share_dir
from tkdnn_ros.system.terminal import print_table

RATE_HZ = 30
PROFILE = share_dir() / "config" / "fastdds_large_images.xml"


def start_node(name, has_profile, reliable):
    os.environ.pop("FASTRTPS_DEFAULT_PROFILES_FILE", None)
    if has_profile:
        os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"] = str(PROFILE)
    import rclpy
    from rclpy.qos import QoSProfile, ReliabilityPolicy

    tune_for_frames()
    rclpy.init()
    reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
    return rclpy.create_node(name), QoSProfile(depth=5, reliability=reliability)


def publish(has_profile, reliable, frames, size):
    from sensor_msgs.msg import Image

    node, qos = start_node("camera", has_profile, reliable)
    publisher = node.create_publisher(Image, "dds_loss", qos)
    width, height = size
    image = Image(
        width=width, height=height, step=3 * width, encoding="bgr8", data=array("B", bytes(3 * width * height))
    )
    while not publisher.get_subscription_count():
        time.sleep(0.05)
    start = time.monotonic() + 1  # until the subscriber knows of the publisher too
    for number in range(frames):
        time.sleep(max(0, start + number / RATE_HZ - time.monotonic()))
        publisher.publish(image)
    time.sleep(1)
    node.destroy_node()


def subscribe(has_profile, reliable, received, done):
    import rclpy
    from sensor_msgs.msg import Image

    def count(_):
        received.value += 1

    node, qos = start_node("listener", has_profile, reliable)
    node.create_subscription(Image, "dds_loss", count, qos)
    while not done.is_set():
        rclpy.spin_once(node, timeout_sec=0.1)
    node.destroy_node()


def lost_frames(on_publisher, on_subscriber, reliable, frames, size):
    spawn = multiprocessing.get_context("spawn")
    received, done = spawn.Value("i"), spawn.Event()
    subscriber = spawn.Process(target=subscribe, args=(on_subscriber, reliable, received, done))
    publisher = spawn.Process(target=publish, args=(on_publisher, reliable, frames, size))
    subscriber.start()
    publisher.start()
    publisher.join()
    done.set()
    subscriber.join()
    return frames - received.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--size", type=SIZE.parse, default="1920x1080")
    args = parser.parse_args()
    os.environ.update(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_DOMAIN_ID=str(30 + os.getpid() % 70))
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)
    places = dict(
        zip(["neither", "subscriber", "publisher", "both"], itertools.product((False, True), repeat=2), strict=True)
    )
    rows = [
        [place, *(lost_frames(*sides, reliable, args.frames, args.size) for reliable in (False, True))]
        for place, sides in places.items()
    ]
    print_table(["profile on", "best effort", "reliable"], rows, f"Frames lost of {args.frames}, at {RATE_HZ} Hz")


if __name__ == "__main__":
    main()
