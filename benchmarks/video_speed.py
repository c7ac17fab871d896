"""`tkdnn detect` and `replay` on 1080p H.264, and what a frame costs the node's decoder.

    python benchmarks/video_speed.py yolov8n.onnx video.avi --max-batch 8

The video's first two seconds are scaled, encoded as a camera would, and repeated. Further flags go to both verbs.
The exit status is 1 if the file and the bag give different boxes.
"""

import argparse
import json
import subprocess
import sys
from contextlib import closing
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import av
import cv2
import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.images.video import TopicDecoder
from tkdnn_ros.messages.cdr import make_message, typestore
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE
from tkdnn_ros.sources import read_frames
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu

_SIZE = (1920, 1080)
_RATE_HZ = 30


def encode(video, count):
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height = _SIZE
    encoder.pix_fmt = "yuv420p"
    encoder.colorspace = 1  # BT.709
    encoder.time_base = Fraction(1, _RATE_HZ)
    encoder.framerate = Fraction(_RATE_HZ)
    encoder.bit_rate = 8_000_000
    encoder.thread_type = "FRAME"
    encoder.options = {"preset": "veryfast", "bf": "0"}
    packets = []
    for item in islice(read_frames([video]), count):
        frame = av.VideoFrame.from_ndarray(cv2.resize(item.frame.to_bgr(), _SIZE), "bgr24")
        packets += encoder.encode(frame.reformat(format="yuv420p", dst_colorspace=1))
    return [bytes(packet) for packet in packets + encoder.encode(None)]


def write_bag(path, packets):
    with Writer(path, version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        topic = writer.add_connection("/front/image_raw/compressed", COMPRESSED_IMAGE, typestore=typestore())
        for number, packet in enumerate(packets, _RATE_HZ):
            time_ns = number * 10**9 // _RATE_HZ
            stamp = make_message("builtin_interfaces/msg/Time", sec=time_ns // 10**9, nanosec=time_ns % 10**9)
            header = make_message("std_msgs/msg/Header", stamp=stamp, frame_id="front")
            message = make_message(COMPRESSED_IMAGE, header=header, format="h264", data=np.frombuffer(packet, np.uint8))
            writer.write(topic, time_ns, typestore().serialize_cdr(message, COMPRESSED_IMAGE))


def tkdnn(*words):
    """Each line of JSON, the seconds from the first line to the last, and the seconds in all."""
    began = perf_counter()
    command = [sys.executable, "-m", "tkdnn_ros.cli", *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        lines = [(perf_counter(), line) for line in child.stdout]
    seconds = perf_counter() - began
    if child.returncode:
        sys.exit(f"tkdnn {words[0]} failed.")
    return [json.loads(line) for _, line in lines], lines[-1][0] - lines[0][0], seconds


def time_live(packets, device):
    decoder = TopicDecoder(is_live=True, device=device)
    decoder.decode("h264", memoryview(packets[0]), None, 0)
    began = perf_counter()
    used = process_time()
    for packet in packets[1:]:
        ((_, frame),) = decoder.decode("h264", memoryview(packet), None, 0)
    ms = (perf_counter() - began) / (len(packets) - 1) * 1e3
    cpu_ms = (process_time() - used) / (len(packets) - 1) * 1e3
    print(f"the node's decoder, to a {type(frame).__name__}: {ms:.2f} ms, {cpu_ms:.2f} ms of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("video")
    parser.add_argument("--frames", type=int, default=3000)
    args, flags = parser.parse_known_args()
    count = args.frames
    packets = list(islice(cycle(encode(args.video, min(count, 2 * _RATE_HZ))), count))
    print(f"{count} frames, {sum(map(len, packets)) * 8 * _RATE_HZ / count / 1e6:.1f} Mbit/s", flush=True)
    for device in [None, 0] if has_nvidia_gpu() else [None]:
        time_live(packets[:120], device)
    with TemporaryDirectory() as scratch:
        file, bag, output = (Path(scratch, name) for name in ("video.h264", "bag", "output"))
        file.write_bytes(b"".join(packets))
        write_bag(bag, packets)
        lines, running_s, total_s = tkdnn("detect", args.model, file, *flags)
        print(f"detect: {count / running_s:.0f} a second, {count / total_s:.0f} with its start-up", flush=True)
        (summary,), _, total_s = tkdnn("replay", args.model, bag, "-o", output, *flags)
        print(f"replay: {summary['fps']:.0f} a second, {count / total_s:.0f} with its start-up")
        with closing(Bag(output)) as results:
            replayed = [message.decode().detections for message in results.messages(["/detector/front/detections"])]
    from_bag = [box.results[0].hypothesis.score for frame in replayed for box in frame]
    from_file = [box["score"] for line in lines for box in line["detections"]]
    are_same = len(replayed) == len(lines) == count and len(from_bag) == len(from_file)
    are_same = are_same and np.allclose(from_bag, from_file, atol=1e-4)
    print(f"{len(from_file)} boxes from the file and {len(from_bag)} from the bag, {'' if are_same else 'NOT '}alike")
    return int(not are_same)


if __name__ == "__main__":
    sys.exit(main())
