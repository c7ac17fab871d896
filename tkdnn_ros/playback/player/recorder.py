"""Records a live detector's results as a bag that `tkdnn compare` takes."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from vision_msgs.msg import Detection2DArray, LabelInfo

from tkdnn_ros.bags.results.writer import BagWriter
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import detections_topic, label_info_topic, timing_topic
from tkdnn_ros.tools.replay.run import add_result_topics

_DEPTH = 1000


class Recorder:
    """Writes while `node` is spun, under the wall clock's time, as `ros2 bag record` does."""

    def __init__(self, node: Node, detector: str, cameras: Sequence[Camera], writer: BagWriter) -> None:
        self._writer = writer
        self._counts: Counter[str] = Counter()
        self._pairs = [(detections_topic(detector, each.name), timing_topic(detector, each.name)) for each in cameras]
        self._label_info = label_info_topic(detector)
        add_result_topics(writer, detector, cameras)
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        topics: list[tuple[Any, str, Any]] = [(LabelInfo, self._label_info, latched)]
        for detections, timing in self._pairs:
            topics += [(Detection2DArray, detections, _DEPTH), (DiagnosticArray, timing, _DEPTH)]
        for message_type, topic, qos in topics:
            node.create_subscription(message_type, topic, self._saver(topic), qos, raw=True)

    def is_connected(self) -> bool:
        """The labels are the last thing that a detector advertises."""
        return self._counts[self._label_info] > 0

    def has_all(self, results: int) -> bool:
        """Whether this many results are written, each with its timing."""
        return all(sum(self._counts[topic] for topic in topics) >= results for topics in zip(*self._pairs, strict=True))

    def _saver(self, topic: str) -> Callable[[bytes], None]:
        def save(data: bytes) -> None:
            self._writer.write(topic, time.time_ns(), data)
            self._counts[topic] += 1

        return save
