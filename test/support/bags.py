"""Bags for tests and benchmarks. Camera recordings are written by rosbags itself, and not by the product."""

from itertools import islice

import cv2
import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from support import toy
from tkdnn_ros import Detections
from tkdnn_ros.bags.results_writer import writing_bag
from tkdnn_ros.messages.results import Header, encode_detections, encode_label_info, encode_timing
from tkdnn_ros.messages.topics import DETECTIONS, LABEL_INFO, TIMING

ROS1, ROS2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
EPOCH_NS = 1_700_000_000 * 10**9
PERIOD_NS = 100_000_000
FRONT, REAR = "/front/image_raw", "/rear/image_raw/compressed"


def image_message(topic, picture, stamp_ns, store=ROS2, encoding="bgr8", suffix=".png"):
    """A CompressedImage for a topic that has /compressed in it, and else an Image."""
    stamp = store.types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
    header = store.types["std_msgs/msg/Header"](*([0] if store is ROS1 else []), stamp, topic.strip("/").split("/")[0])
    if "/compressed" in topic:
        data = cv2.imencode(suffix, picture)[1].ravel()
        return store.types["sensor_msgs/msg/CompressedImage"](header, f"{encoding}; {suffix[1:]}", data)
    height, width = picture.shape[:2]
    data = np.frombuffer(picture.tobytes(), np.uint8)
    return store.types["sensor_msgs/msg/Image"](header, height, width, encoding, 0, data.size // height, data)


def write_bag(path, entries, storage="MCAP", compression=None):
    """`entries` are (topic, time, message). A path that ends in .bag gets a ROS 1 bag."""
    if path.suffix == ".bag":
        writer, store, serialize = rosbag1.Writer(path), ROS1, ROS1.serialize_ros1
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
        store, serialize = ROS2, ROS2.serialize_cdr
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, time_ns, message in entries:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
            writer.write(connections[topic], time_ns, serialize(message, message.__msgtype__))
    return path


def toy_square(topic, index):
    """What `toy_drive` shows: (colour, column, row)."""
    return ("red", index % 8, 1) if topic == FRONT else ("blue", 7 - index % 8, 5)


def toy_drive(indices, topics=(FRONT, REAR), store=ROS2, stamp_of=lambda index: EPOCH_NS + index * PERIOD_NS):
    """A square that moves through each camera's picture at 10 Hz, recorded 5 ms after its stamp."""
    for index in indices:
        for topic in topics:
            message = image_message(topic, toy.picture(toy_square(topic, index)), stamp_of(index), store)
            yield topic, EPOCH_NS + index * PERIOD_NS + 5_000_000, message


def video_drive(video, count, topics=(FRONT, REAR), step=1):
    """`count` frames a camera, looping. The second camera is mirrored, and JPEG if its topic says so."""
    for index, picture in enumerate(islice(_looped(video), 0, count * step, step)):
        time_ns = EPOCH_NS + index * PERIOD_NS
        for number, topic in enumerate(topics):
            seen = cv2.flip(picture, 1) if number % 2 else picture
            yield topic, time_ns, image_message(topic, seen, time_ns, suffix=".jpg")


def looped_drive(video, frames, topics=(FRONT, REAR)):
    """A hundred frames of each camera over and over, which is quicker to make."""
    entries = list(video_drive(video, min(frames, 100), topics, step=2))
    for number in range(frames * len(topics)):
        topic, _, message = entries[number % len(entries)]
        yield topic, EPOCH_NS + number // len(topics) * PERIOD_NS, message


def _looped(video):
    while True:
        capture = cv2.VideoCapture(str(video))
        assert capture.isOpened(), f"cannot read {video}"
        while (picture := capture.read()[1]) is not None:
            yield picture


def decode_with_mcap(path):
    """Each topic's (time, message), by a reader that knows only the definitions that the file holds."""
    reader = pytest.importorskip("mcap.reader")
    decoder = pytest.importorskip("mcap_ros2.decoder")
    topics = {}
    with (next(path.glob("*.mcap")) if path.is_dir() else path).open("rb") as file:
        decoded = reader.make_reader(file, decoder_factories=[decoder.DecoderFactory()]).iter_decoded_messages()
        for _, channel, record, message in decoded:
            topics.setdefault(channel.topic, []).append((record.log_time, message))
    return topics


def write_results(path, cameras, node="/detector", threshold=0.3, total_ms=None):
    """A recording of a node. `cameras` gives each name's frames: (stamp, boxes), with boxes of (class, score, xyxy)."""
    header = Header(0, 0, "")
    with writing_bag(path) as writer:
        if threshold is not None:
            writer.add_topic(f"{node}/label_info", LABEL_INFO)
            writer.write(f"{node}/label_info", EPOCH_NS, encode_label_info(header, [], threshold))
        for name, frames in cameras.items():
            writer.add_topic(f"{node}/{name}/detections", DETECTIONS)
            writer.add_topic(f"{node}/{name}/timing", TIMING)
            for index, (stamp, boxes) in enumerate(frames):
                time_ns, header, found = EPOCH_NS + index * PERIOD_NS, Header(stamp, 0, ""), detections_of(boxes)
                writer.write(f"{node}/{name}/detections", time_ns, encode_detections(header, found))
                if total_ms:
                    times = {"queue_ms": 0, "total_ms": total_ms[index], "age_ms": float("nan"), "dropped": 0}
                    writer.write(f"{node}/{name}/timing", time_ns, encode_timing(header, name, found, **times))
    return path


def detections_of(boxes):
    names, scores, corners = zip(*boxes, strict=True) if boxes else ((), (), ())
    xyxy = np.array(corners, np.float32).reshape(-1, 4)
    return Detections(xyxy, np.array(scores, np.float32), np.arange(len(names), dtype=np.int32), names)
