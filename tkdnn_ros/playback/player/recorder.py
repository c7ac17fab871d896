"""Records a live detector's results as a bag that `tkdnn compare` takes."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from rclpy.node import Node

from tkdnn_ros.bags.results.writer import BagWriter
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.node.endpoints import message_class
from tkdnn_ros.node.publishers import LATCHED
from tkdnn_ros.pipeline.outputs import PER_FRAME, Output, When, recorded_topics

_DEPTH = 1000


class Recorder:
    """Writes the detector's outputs while `node` is spun, under the wall clock's time, as `ros2 bag record` does."""

    def __init__(self, node: Node, detector: str, cameras: Sequence[Camera], writer: BagWriter) -> None:
        self._writer = writer
        self._topics = recorded_topics(cameras)
        self._counts: Counter[Output] = Counter()
        for topic in self._topics:
            name, output = topic.name(detector), topic.output
            writer.add_topic(name, output.type, latched=output.when is When.MODEL)
            qos = LATCHED if output.when is When.MODEL else _DEPTH
            node.create_subscription(message_class(output.type), name, self._saver(name, output), qos, raw=True)

    def is_connected(self) -> bool:
        """Whether the latched topics have come, which are the last that a detector advertises."""
        return all(self._counts[topic.output] for topic in self._topics if topic.output.when is When.MODEL)

    def has_all(self, results: int) -> bool:
        """Whether every output of this many frames is written."""
        return all(self._counts[topic.output] >= results for topic in self._topics if topic.output.when in PER_FRAME)

    def _saver(self, name: str, output: Output) -> Callable[[bytes], None]:
        def save(data: bytes) -> None:
            self._writer.write(name, time.time_ns(), data)
            self._counts[output] += 1

        return save
